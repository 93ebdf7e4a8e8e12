"""What `proxgrid status` says."""

from pathlib import Path
from typing import Any

from proxgrid.app.process import printable
from proxgrid.server.run_folder import Run
from proxgrid.server.watch.page import labels
from proxgrid.server.watch.readings import doing, duration, flagged, number, scalars, summarise
from proxgrid.server.watch.standing import read_live, read_run
from proxgrid.server.watch.tail import last_entry

MOST_NODES = 20
MOST_RUNS = 10


def status(folders: list[Path]) -> dict[str, Any]:
    """The last run, its nodes, and the earlier runs, newest first."""
    if not folders:
        return {"run": None, "live": None, "nodes": [], "earlier": []}
    runs = [read_run(folder) for folder in reversed(folders)]
    described = [_describe(run, label) for run, label in zip(runs, labels(runs), strict=True)]
    entry = last_entry(runs[0].folder)
    return {
        "run": described[0],
        "live": read_live(runs[0]),
        "nodes": flagged(entry) if entry else [],
        "earlier": described[1:],
    }


def as_text(found: dict[str, Any]) -> str:
    run, live, earlier = found["run"], found["live"], found["earlier"]
    lines = [f"Run {run['name']} of {run['app']}: {run['status']}, {_progress(run)}"]
    lines += [f"  {line}" for line in (run["failure"] or "").splitlines()]
    facts = [[key, number(value)] for key, value in run["metrics"].items()]
    facts.append(["config", " ".join(f"{key}={x}" for key, x in run["config"].items())])
    facts.append(["model", run["model"]] if run["model"] else ["folder", run["folder"]])
    lines += _table(facts)
    if live:
        live = summarise(live, MOST_NODES)
        counts = ", ".join(f"{count:,} {state}" for state, count in live["counts"].items())
        lines += ["", f"Nodes: {counts or 'none yet'}. {live['waiting']}"]
        lines += _table([[x["name"], doing(x), _percent(x["fraction"])] for x in live["nodes"]])
    elif tasks := found["nodes"]:
        if len(tasks) > MOST_NODES:
            tasks = sorted(tasks, key=lambda x: (not x["rejected"], -x["seconds"]))
        lines += ["", "Nodes in the last round", *_table(list(map(_task, tasks)), MOST_NODES)]
    if earlier:
        rows = [[x["name"], x["status"], _progress(x), _result(x), x["label"]] for x in earlier]
        lines += ["", "Earlier runs", *_table(rows, MOST_RUNS)]
    return "\n".join(printable(line).rstrip() for line in lines)


def _describe(run: Run, label: str) -> dict[str, Any]:
    entry, model = last_entry(run.folder) or {}, run.folder.absolute() / "model.safetensors"
    stage = len(run.stages)
    return {
        "name": run.folder.name,
        "label": label,
        "app": run.app,
        "status": run.status,
        "failure": run.failure,
        "created": run.created,
        "config": run.config,
        "stage": stage,
        "round": entry["round"] if entry.get("stage") == stage else 0,
        "rounds": run.stages[-1]["rounds"] if stage else None,
        "metrics": scalars(entry),
        "folder": str(model.parent),
        "model": str(model) if model.exists() else None,
    }


def _progress(run: dict[str, Any]) -> str:
    if not run["stage"]:
        return "no rounds"
    stage = f" of stage {run['stage']}" if run["stage"] > 1 else ""
    return f"{run['round']}/{run['rounds']} rounds{stage}"


def _result(run: dict[str, Any]) -> str:
    keys = sorted(run["metrics"], key=lambda key: key.startswith("train/"))
    return "  ".join(f"{key} {number(run['metrics'][key])}" for key in keys[:2])


def _task(task: dict[str, Any]) -> list[str]:
    notes = ["straggler"] * task["straggler"]
    if task["partial"]:
        notes.append(f"did {_percent((task['done'] or 0) / task['asked'])} of the work")
    if task["rejected"]:
        notes.append("left out: " + task["rejected"].partition("\n")[0][:100])
    return [task["name"], task["phase"], duration(task["seconds"]), ", ".join(notes)]


def _percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"


def _table(rows: list[list[str]], most: int | None = None) -> list[str]:
    shown = [list(map(printable, row)) for row in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)) for row in shown]
    return lines + [f"  and {len(rows) - len(shown):,} more"] * (len(rows) > len(shown))
