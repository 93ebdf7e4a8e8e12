"""The views of a run, from folders that are written here."""

import io
import json
import os
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from proxgrid.project.state import locked
from proxgrid.server.daemon import LOCK
from proxgrid.server.run_folder import Run
from proxgrid.server.watch import digest as digests
from proxgrid.server.watch import page, status
from proxgrid.server.watch.digest import Digest, thin
from proxgrid.server.watch.prometheus import RunCollector
from proxgrid.server.watch.readings import flagged, summarise
from proxgrid.server.watch.screen import Screen
from proxgrid.server.watch.standing import find_runs, read_run
from proxgrid.server.watch.tail import last_entry

NASTY = '[red]:smile:\x1b[2J"}\n\\</script>'
NASTY_SHOWN = '[red]:smile:\\x1b[2J"}\\n\\</script>'


def task(name="a", **changes):
    times = {"start": 0, "seconds": 1, "download": 0.1, "work": 0.8, "upload": 0.1}
    nulls = dict.fromkeys(["done", "asked", "drift", "rejected"])
    rest = {"bytes_down": 10, "bytes_up": 5, "metrics": {"loss": 1}}
    return {"name": name, "phase": "train", **times, **nulls, **rest, **changes}


def line(round, nodes=(), metrics=None, **changes):
    entry = {"round": round, "stage": 1, "time": 100 + round, "seconds": 2, "mu": None}
    entry |= {"train/loss": round} if metrics is None else metrics
    entry |= {"bytes_down": 10, "bytes_up": 5, "note": None, "nodes": list(nodes), **changes}
    return json.dumps(entry) + "\n"


def make_run(state, lines=(), number=1, **config):
    folder = state / "runs" / f"{number:04}-x"
    folder.mkdir(parents=True)
    stages = [{"strategy": "FedProx", "rounds": 10}]
    run = Run(folder, "app", "", config, {}, status="finished", stages=stages)
    run.save()
    (folder / "history.jsonl").write_text("".join(lines))
    return run


def digest_of(run):
    digest = Digest(run.folder)
    digest.update()
    return digest


def live(*nodes):
    nodes = [dict(zip(["name", "state", "phase", "fraction"], x, strict=True)) for x in nodes]
    return {"needed": None, "connected": len(nodes), "nodes": nodes}


def test_a_half_written_line_counts_once_it_is_whole(tmp_path):
    run = make_run(tmp_path, [line(0), line(1)[:-1]])
    digest = digest_of(run)
    assert (digest.count, last_entry(run.folder)["round"]) == (1, 0)
    (run.folder / "history.jsonl").write_text(line(0) + line(1))
    assert digest.update() and not digest.update()
    assert digest.curves["train/loss"] == [(0, 0), (1, 1)]


@pytest.mark.parametrize("replayed", [[], [7], [7, 8, 9]])
def test_history_that_was_cut_back_is_forgotten(tmp_path, replayed):
    run = make_run(tmp_path, [line(0), line(1), line(2)])
    digest = digest_of(run)
    again = [line(i, metrics={"train/loss": x}, time=200 + i) for i, x in enumerate(replayed, 1)]
    (run.folder / "history.jsonl").write_text(line(0) + "".join(again))
    digest.update()
    assert [y for _, y in digest.curves["train/loss"]] == [0, *replayed]


def test_stages_run_on_nulls_are_gaps_and_lists_have_no_curve(tmp_path):
    odd = {"train/loss": None, "train/each": [1, None]}
    lines = [line(0), line(1, [task(metrics={"loss": [2]})], odd), line(0, stage=2)]
    view = page.report_data([make_run(tmp_path, lines).folder])["runs"][0]
    assert dict(view["curves"])["train/loss"] == [(0, 0), (1, None), (2, 0)]
    assert "train/each" not in dict(view["curves"]) and view["stageStarts"] == [0, 2]


def test_thinning_keeps_the_ends_and_the_spikes():
    kept = thin([(x, {4321: 9, 7777: -9}.get(x, 0)) for x in range(10_000)])
    assert len(kept) <= 802 and {(0, 0), (4321, 9), (7777, -9), (9999, 0)} <= set(kept)


def test_a_wide_run_keeps_to_its_budget_and_gives_any_round_on_demand(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "NODE_VALUES", 20_000)
    nodes = [task(f"n{i}", metrics={"loss": i}) for i in range(1000)]
    run = make_run(tmp_path, [line(i, nodes) for i in range(24)])
    digest = digest_of(run)
    view = page.dashboard_data(digest, "n777")["runs"][0]
    [(name, curves)] = view["nodeCurves"]
    assert name == "n777"
    assert dict(curves)["train/loss"] == [(x, 777) for x in (0, 4, 8, 12, 16, 20, 23)]
    assert dict(view["spreads"])["train/loss"][-1] == (23, 0, 999)
    assert [x["x"] for x in view["rounds"]] == [23] and len(view["nodes"]) == 50
    assert len(page.round_data(digest, 5)["tasks"]) == 1000
    assert page.round_data(digest, 24) is page.round_data(digest, -1) is None
    assert last_entry(run.folder)["round"] == 23


def test_stragglers_are_judged_within_their_phase():
    nodes = [task(seconds=x) for x in (1, 1, 1, 1.9)] + [task(seconds=2.1, done=1, asked=4)]
    nodes += [task(phase="evaluate", seconds=x) for x in (0.01, 0.01, 0.05)]
    flags = [(x["straggler"], x["partial"]) for x in flagged({"nodes": nodes})]
    assert flags == [(False, False)] * 4 + [(True, True)] + [(False, False)] * 3


def test_runs_are_labelled_by_what_differs(tmp_path):
    runs = [make_run(tmp_path, [], i, mu=mu, lr=1) for i, mu in enumerate([0, 0.1, 0.1], 1)]
    assert page.labels(runs) == ["mu=0", "run 0002 mu=0.1", "run 0003 mu=0.1"]


def test_only_the_run_that_a_server_holds_is_running(tmp_path):
    def standing():
        return [(x.name, read_run(x).status) for x in find_runs(tmp_path)]

    resumed, killed = make_run(tmp_path, number=1), make_run(tmp_path, number=2)
    for run in (resumed, killed):
        run.status = "running"
        run.save()
    os.utime(killed.folder / "run.json", (0, 0))
    with locked(tmp_path / LOCK, wait=0, busy=""):
        assert standing() == [("0002-x", "interrupted"), ("0001-x", "running")]
    assert standing() == [("0001-x", "interrupted"), ("0002-x", "interrupted")]


def test_many_nodes_are_summarised_with_the_furthest_behind_first():
    busy = [(f"b{i}", "working", "train", 1 - i / 10) for i in range(5)]
    idle = [(f"a{i}", "idle", None, None) for i in range(994)]
    summary = summarise(live(*idle, *busy, ("gone", "lost", "train", None)), 2)
    assert summary["waiting"] == "Waiting for gone, b4, b3 and 3 more"
    assert summary["counts"] == {"working": 5, "lost": 1, "idle": 994}
    assert [x["doing"] for x in summary["nodes"]] == ["lost", "training"]


def test_names_stay_text_on_the_screen(tmp_path):
    run = make_run(tmp_path, [line(4, metrics={NASTY: 0.5})])
    (run.folder / "live.json").write_text(json.dumps(live((NASTY, "working", "train", 0.25))))
    console = Console(file=io.StringIO(), width=120, height=40, color_system=None)
    console.print(Screen(run, console).render())
    shown = console.file.getvalue()
    assert "\x1b" not in shown and shown.count(NASTY_SHOWN[:25]) == 3
    assert all(text in shown for text in ("Round 5/10", "12 s left", "training", "25%"))


def test_names_stay_text_in_status_and_prometheus(tmp_path):
    run = make_run(tmp_path, [line(1, [task(NASTY, rejected="\x1b[1mno")], {NASTY: 0.5})])
    text = status.as_text(status.status([run.folder]))
    assert "\x1b" not in text and text.count(NASTY_SHOWN) == 2 and "left out: \\x1b[1mno" in text
    registry = CollectorRegistry()
    registry.register(RunCollector(digest_of(run)))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [(x.name, x.labels, x.value) for family in families for x in family.samples]
    assert ("proxgrid_metric", {"name": NASTY}, 0.5) in samples
    assert ("proxgrid_node_rejected_total", {"node": NASTY}, 1) in samples


def test_without_runs_nothing_is_made(lab):
    assert "There are no runs" in lab.start("status").ends()
    assert json.loads(lab.start("status", "--json").ends())["run"] is None
    assert "has no run 7" in lab.start("report", 7).ends(1)
    assert {path.suffix for path in lab.folder.iterdir()} == {".log"}


def test_the_commands_load_without_the_heavy_libraries():
    code = "import sys, proxgrid.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "numpy", "grpc", "prometheus_client", "tensorboard"} & set(loaded)
