"""The page that is both the dashboard and the report, and the data that it draws."""

import base64
import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import Any

from proxgrid.server.run_folder import Run
from proxgrid.server.watch.digest import Digest, thin
from proxgrid.server.watch.readings import flagged, summarise
from proxgrid.server.watch.standing import read_live, read_run

STATIC = Path(__file__).parent / "static"

FEW_NODES = 12
"""So many nodes all have their curves drawn. More are a band, and the one that is picked."""
LISTED_NODES = 50
REPORT_TASKS = 20_000
"""A report holds the timelines of as many rounds as have about so many tasks, evenly spaced."""


def html(data: dict[str, Any] | None = None) -> str:
    """Without `data`, the page asks the address that served it."""

    def read(*names: str) -> str:
        return "\n".join((STATIC / name).read_text("utf-8") for name in names)

    script = f"/*\n{read('uplot/LICENSE')}*/\n" + read(
        "uplot/uPlot.iife.min.js", "text.js", "charts.js", "timeline.js", "page.js"
    )
    return Template(read("page.html")).substitute(
        style=read("uplot/uPlot.min.css", "page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no text can end its script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def dashboard_data(digest: Digest, picked: str | None) -> dict[str, Any]:
    run = read_run(digest.folder)
    digest.update(20)  # After the status is read, so that an ended run has its last rounds.
    names = list(digest.tallies) if len(digest.tallies) <= FEW_NODES else []
    live = read_live(run)
    view = _view(run, digest, names + ([picked] if picked else []), [digest.count - 1])
    return {"runs": [{**view, "label": run.app}], "live": live and summarise(live, 24)}


def report_data(folders: list[Path]) -> dict[str, Any]:
    runs, views = [read_run(folder) for folder in folders], []
    for run, label in zip(runs, labels(runs), strict=True):
        digest = Digest(run.folder)
        digest.update()
        tasks = sum(tally.tasks for tally in digest.tallies.values())
        rounds = range(digest.count - 1, -1, -1 - tasks * len(runs) // REPORT_TASKS)
        names = [tally["name"] for tally in _listed(digest)]
        views.append({**_view(run, digest, names, rounds), "label": label})
    return {"runs": views, "live": None}


def round_data(digest: Digest, x: int) -> dict[str, Any] | None:
    if not (entry := digest.tail.entry(x)):
        return None
    tasks = [{k: value for k, value in task.items() if k != "metrics"} for task in flagged(entry)]
    return {"x": x, "seconds": entry["seconds"], "note": entry["note"], "tasks": tasks}


def labels(runs: list[Run]) -> list[str]:
    """What tells each run from the others: the settings that differ, or else its number."""
    settings = [{"app": run.app, **_settings(run)} for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if len({own.get(key) for own in settings}) > 1]
    texts = [" ".join(f"{key}={own[key]}" for key in differing if key in own) for own in settings]
    return [
        text if text and texts.count(text) == 1 else f"run {run.folder.name[:4]} {text}".strip()
        for run, text in zip(runs, texts, strict=True)
    ]


def _settings(run: Run) -> dict[str, str]:
    options = {f"--{key}": x for key, x in run.settings.items() if x not in (None, {})}
    return {key: str(value) for key, value in {**run.config, **options}.items()}


def _listed(digest: Digest) -> list[dict[str, Any]]:
    """The nodes that gave the most trouble."""
    tallies = sorted(
        digest.tallies.values(), key=lambda x: (-x.rejected - x.straggler - x.partial, x.name)
    )
    return [dataclasses.asdict(tally) for tally in tallies[:LISTED_NODES]]


def _view(run: Run, digest: Digest, names: list[str], rounds: Iterable[int]) -> dict[str, Any]:
    tallies = digest.tallies.values()
    return {
        "name": run.folder.name,
        "app": run.app,
        "status": run.status,
        "failure": run.failure,
        "settings": _settings(run),
        "stages": run.stages,
        "stageStarts": list(digest.stage_starts.values()),
        "count": digest.count,
        "pace": digest.pace(),
        "totals": {
            **digest.totals,
            "nodes": len(tallies),
            "rejected": sum(tally.rejected for tally in tallies),
            "partial": sum(tally.partial for tally in tallies),
        },
        # Pairs, because a script's objects give some keys a meaning and reorder others.
        "curves": [(key, thin(points)) for key, points in digest.curves.items()],
        "spreads": [(key, digest.spread(key)) for key in digest.curves],
        "nodeCurves": [(name, list(digest.node_curves(name).items())) for name in names],
        "nodes": _listed(digest),
        "rejections": list(digest.rejections)[::-1],
        "rounds": list(filter(None, (round_data(digest, x) for x in rounds)))[::-1],
    }
