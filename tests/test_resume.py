"""A server that is killed goes on from where it was."""

import json
import random
import signal
import time

import pytest

HOLD = "if round == 4 and first_time(f'held-{name}'): time.sleep(200)"

SHUFFLING = """
    count = context.state.setdefault("count", MetricRecord({"n": 0}))
    count["n"] += 1
    w = arrays[0][:4]
    batches = np.random.permutation(np.arange(32.0).reshape(4, 2, 4))
    if name == "a":
        import torch
        batches = torch.utils.data.DataLoader(batches.reshape(8, 4), batch_size=2, shuffle=True)
    for batch in batches:
        w -= 0.1 * (w - np.asarray(batch).mean(0)) / count["n"]
    step = np.random.normal(size=arrays[0].size) / 100
    metrics["loss"] = float(w.sum() + np.random.rand())
    time.sleep(0.02)
"""

STATEFUL = """
    class Decaying(FedProx):
        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] = config.get("rate", 1.0) * 0.9
            self.noise = getattr(self, "noise", 0.0) + config["rate"] * np.random.rand()
            moved = ArrayRecord([arrays["0"].numpy() + self.noise / 100])
            return super().configure_train(server_round, moved, config, grid)

    strategy = Decaying(proximal_mu=0.1, adaptive_mu="loss", **settings)
    model = ArrayRecord([np.random.normal(size=config["size"])])
"""


def comparable(lab):
    lines = [{k: x for k, x in entry.items() if "/" in k or k == "mu"} for entry in lab.history()]
    model = (lab.runs[-1] / "model.safetensors").read_bytes()
    return model, lines, lab.trained(), (lab.folder / "result").read_text()


@pytest.mark.parametrize("options", [[], ["--compress", "int8"]], ids=["lossless", "int8"])
def test_a_run_killed_at_random_moments_ends_with_the_same_bytes(lab, second_lab, options):
    after = "(LAB / 'result').write_text(repr(result.train_metrics_clientapp))"
    shared = {"nodes": 3, "fraction": 0.67, "evaluate": 0.5, "rounds": 60, "size": 50_000}
    for each in (second_lab, lab):
        each.app(train=SHUFFLING, main=STATEFUL, after=f"wait_for('end'); {after}", **shared)
        clients = each.clients("abc")
        moments = random.Random(0)
        for round in (3, 14, 25, 36, 47) if each is lab else ():
            server = each.server(*options)
            each.commits(round)
            time.sleep(moments.uniform(0, 0.1))
            server.kill()
        each.open("end")
        output = each.server(*options).ends()
        for client in clients:
            client.ends()
    assert "Resuming after round" in output
    assert len(lab.runs) == 1 and json.loads((lab.runs[0] / "run.json").read_text())["starts"] == 6
    assert comparable(lab) == comparable(second_lab)
    assert len(lab.events) - len(second_lab.events) <= 5 * 2 * 2, "two rounds a kill at most"
    assert not (lab.runs[0] / "checkpoints").exists()


def interrupt(lab, *arguments, number=signal.SIGKILL, **app):
    lab.app(**{"train": HOLD, "rounds": 6, "nodes": 1, **app})
    server, client = lab.server(*arguments), lab.client("a")
    lab.sees("a trains 4")
    lab.commits(3)
    server.kill(number)
    server.popen.wait()
    return client


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_the_same_command_resumes_and_a_client_with_once_waits_for_it(lab, number):
    client = interrupt(lab, number=number)
    assert "Resuming after round 3 of 6" in lab.server().ends()
    client.ends()
    assert [entry["round"] for entry in lab.history()] == [1, 2, 3, 4, 5, 6]
    assert lab.model()["0"].tolist() == [6] * 4


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--run-config", "size=5"], HOLD, "its size was 4"),
        (["--seed", 1], HOLD, "its --seed was 0"),
        ([], HOLD + "  # edited", "code has changed"),
        (["--fresh"], HOLD, "Starting run 0002"),
    ],
)
def test_another_app_or_config_starts_another_run_and_says_why(lab, arguments, code, said):
    interrupt(lab)
    before = {path: path.read_bytes() for path in lab.runs[0].rglob("*") if path.is_file()}
    lab.app(train=code, rounds=6, nodes=1)
    assert said in lab.server(*arguments).ends()
    assert len(lab.runs) == 2 and len(lab.history()) == 6
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("damage", ["flip", "truncate", "history"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(lab, damage):
    count = "n = context.state.setdefault('n', MetricRecord({'n': 0})); n['n'] += 1; step = n['n']"
    interrupt(lab, train=f"{HOLD}\n{count}")
    path = max(lab.runs[0].glob("checkpoints/*.checkpoint"))
    path = lab.runs[0] / "history.jsonl" if damage == "history" else path
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content if damage == "flip" else content[:-30])
    output = lab.server().ends()
    assert "Passing over the checkpoint" in output and "Resuming after round 2" in output
    assert [entry["round"] for entry in lab.history()] == [1, 2, 3, 4, 5, 6]
    assert lab.model()["0"].tolist() == [21] * 4


def test_when_every_checkpoint_is_damaged_nothing_is_destroyed(lab):
    interrupt(lab)
    paths = [*lab.runs[0].glob("checkpoints/*.checkpoint")]
    for path in paths:
        path.write_bytes(b"junk")
    history = lab.history()
    assert "--fresh starts a new run" in lab.server().ends(1)
    assert lab.history() == history and all(path.exists() for path in paths)


def test_a_disk_that_fills_up_stops_the_run_clearly_and_it_resumes(lab):
    lab.app(
        main="""
        def fill_the_disk(record, arrays):
            if record.number == 3 and first_time("full"):
                import resource
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        options["on_round"] = fill_the_disk
        """,
        train="round == 3 and time.sleep(0.2)",
        rounds=6,
        nodes=1,
        size=10_000,
    )
    client = lab.client("a")
    output = lab.server().ends(1)
    assert "cannot write to" in output and "File too large" in output
    assert "Traceback" not in output
    assert "Resuming after round" in lab.server().ends()
    client.ends()
    assert (lab.model()["0"] == 6).all() and len(lab.history()) == 6


def test_a_checkpoint_has_none_of_what_the_next_round_does_to_a_list(lab):
    counting = """
        class Counting(FedProx):
            kept = ConfigRecord({"rounds": [0]})

            def configure_train(self, server_round, arrays, config, grid):
                self.kept["rounds"].append(server_round)
                return super().configure_train(server_round, arrays, config, grid)

            def state_dict(self):
                return RecordDict({"kept": self.kept})

            def load_state_dict(self, state):
                self.kept = state["kept"]

        strategy = Counting(**settings)
    """
    interrupt(lab, main=counting, after="mark(strategy.kept['rounds'])")
    lab.server().ends()
    assert lab.events[-1] == "[0, 1, 2, 3, 4, 5, 6]"


def test_a_round_is_committed_although_no_task_follows_it(lab):
    pausing = """
        class Pausing(FedProx):
            def configure_train(self, server_round, arrays, config, grid):
                if server_round == 2:
                    wait_for("go")
                return super().configure_train(server_round, arrays, config, grid)

        strategy = Pausing(**settings)
    """
    lab.app(main=pausing, nodes=1)
    lab.run(nodes=1)
    lab.commits(1)
    assert lab.events == ["0 trains 1"] and len(lab.history()) == 1


def test_a_failed_run_resumes_only_when_asked(lab):
    lab.app(main="options['on_round'] = lambda r, _: r.number == 2 and first_time('x') and 1 / 0")
    lab.run().ends(1)
    assert lab.model()["0"].tolist() == [2] * 4
    assert "Resuming after round 1" in lab.run("--retry").ends()
    assert lab.model()["0"].tolist() == [3] * 4 and len(lab.runs) == 1


def test_each_call_of_start_resumes_on_its_own(lab):
    interrupt(
        lab,
        main="""
        first = FedAvg(**settings).start(grid, model, 2)
        mark(f"first gave {first.arrays['0'].numpy()[0]} {list(first.train_metrics_clientapp)}")
        model = first.arrays
        """,
        train=f"{HOLD}\nmetrics['x'] = 1",
    )
    lab.server().ends()
    assert lab.events.count("first gave 2.0 [1, 2]") == 2
    assert lab.events.count("a trains 1") == 2
    assert [entry["stage"] for entry in lab.history()] == [1] * 2 + [2] * 6
    assert lab.model()["0"].tolist() == [8] * 4


def test_an_app_without_a_strategy_starts_again_and_says_so(lab):
    lab.app(main="mark('main'); wait_for('go'); return")
    server = lab.server()
    lab.sees("main")
    server.kill()
    lab.open("go")
    assert "the app starts again" in lab.server().ends()
    assert lab.events == ["main", "main"]


def test_a_resumed_run_waits_for_the_nodes_that_it_had(lab):
    lab.app(train=HOLD, main="grid.wait_for_nodes(2 * first_time('x') or 0)", rounds=6, nodes=1)
    server, (_, late) = lab.server(), lab.clients()
    lab.sees("a trains 4", "b trains 4")
    late.kill(signal.SIGSTOP)
    server.kill()
    server = lab.server()
    server.says("a joined")
    late.kill(signal.SIGCONT)
    server.ends()
    assert lab.trained() == [["a", "b"]] * 6


def test_a_retry_does_again_the_rounds_that_had_no_reply(lab):
    lab.app(train="assert round < 3 or (LAB / 'mended').exists()", rounds=5)
    lab.run().ends(1)
    lab.open("mended")
    assert "Resuming after round 2" in lab.run("--retry").ends()
    assert lab.model()["0"].tolist() == [5] * 4 and not any(lab.rejected())


def test_a_mistyped_command_in_between_does_not_strand_the_run(lab):
    client = interrupt(lab)
    lab.server("--run-config", "rounds=1").ends()
    client.ends()
    lab.client("a")
    assert "Resuming run 0001" in lab.server().ends()


def test_a_damaged_line_early_in_the_history_costs_only_that_line(lab):
    interrupt(lab)
    path = lab.runs[0] / "history.jsonl"
    path.write_bytes(b"?" + path.read_bytes()[1:])
    output = lab.server().ends()
    assert "Line 1 of history.jsonl is damaged" in output and "Resuming after round 3" in output
    assert lab.model()["0"].tolist() == [6] * 4


def test_no_room_for_a_usual_reply_interrupts_the_run_and_blames_no_node(lab):
    lab.app(
        main="""
        if first_time("full"):
            import resource
            grid._service.spool._free_bytes = 0
            limit = 50_000, resource.RLIM_INFINITY
            options["on_round"] = lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            model["0"] = Array(np.zeros(10_000, "f2"))
        """,
        train="arrays[0] = arrays[0].astype('f8')",
        nodes=1,
    )
    lab.client("a")
    output = lab.server().ends(1)
    assert "cannot write to" in output and "left out" not in output
    assert "Resuming after round 0" in lab.server().ends()


def test_a_node_that_has_lost_its_state_is_named_once(lab):
    interrupt(lab, train=f"{HOLD}\ncontext.state['n'] = MetricRecord({{'n': round}})").kill()
    lab.client("a", "--state", "wiped")
    assert lab.server().ends().count("a had lost its context.state") == 1
