"""The torch starter on real images: what to do about a straggler, and what int8 costs in accuracy.

A sleep in each step stands for a device's speed. Each node of four is in turn 20 times slower.
"""

import argparse
import statistics

from scratch import scratch_lab

TARGET, STEP_SECONDS, SLOWDOWN = 0.97, 0.02, 20

PACED = f"""
# Imports and data are loaded before the node joins, so that round 1 is timed like the others.
load_partition(0, 4), torch.optim.SGD(Net().parameters())

def paced(message, context, call_next):
    import time
    slow = context.node_config["partition-id"] == context.run_config["slow"]
    report, finished = context.report_progress, [False]

    def after_step(done, asked):
        time.sleep({STEP_SECONDS} * ({SLOWDOWN} if slow else 1))
        finished[0] = done == asked
        report(done, asked)

    context.report_progress = after_step
    reply = call_next(message, context)
    if context.run_config["drop"] and not finished[0]:
        reply.content["metrics"]["num-examples"] = 0
    return reply

@app.train(mods=[paced])"""

UNTIL_TARGET = f"""
def test(server_round, arrays, measure=test):
    metrics = measure(server_round, arrays)
    metrics["reached"] = int(metrics["accuracy"] >= {TARGET})
    return metrics

def stop(record, arrays, reached=[]):
    if any(reached):
        raise SystemExit
    reached.append(record.metrics["central/reached"])

@app.main()"""

POLICIES = {
    "waited for": "wrap-up-at=1",
    "dropped": "wrap-up-at=0.75 drop=true",
    "wrapped up": "wrap-up-at=0.75",
}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def stragglers(lab):
    app = lab.folder / "app"
    edit(app / "pyproject.toml", "rounds = 12", "rounds = 30\nslow = 0\ndrop = false")
    edit(app / "myapp/client_app.py", "@app.train()", PACED)
    edit(app / "myapp/server_app.py", "@app.main()", UNTIL_TARGET)
    edit(app / "myapp/server_app.py", "evaluate_fn=test", "evaluate_fn=test, on_round=stop")
    print(f"| The straggler is | Seconds (rounds) to {TARGET:.0%}, by slow node | Round / bound |")
    print("|---|---|---|")
    for policy, config in POLICIES.items():
        cells, ratios = [], []
        for slow in range(4):
            lab.run("--run-config", f"{config} slow={slow}", nodes=4).ends()
            history = lab.history()
            seconds = sum(entry["seconds"] for entry in history)
            cells.append(
                f"{'over ' * (not history[-1]['central/reached'])}{seconds:.1f} ({len(history)})"
            )
            for entry in history:
                trained = [node for node in entry["nodes"] if node["phase"] == "train"]
                fast = max(node["seconds"] for i, node in enumerate(trained) if i != slow)
                ratios.append(entry["seconds"] / (1.3 * fast + STEP_SECONDS * SLOWDOWN))
        print(f"| {policy} | {', '.join(cells)} | {max(ratios):.2f} at most |", flush=True)


def compression(lab):
    print("| Encoding | Final accuracy, by seed | Mean | Model sizes per node and round |")
    print("|---|---|---|---|")
    for options in ([], ["--compress", "int8"]):
        accuracies = []
        for seed in range(3):
            lab.run(
                "--seed", seed, "--workers", 1, "--run-config", "rounds=20", *options, nodes=4
            ).ends()
            accuracies.append(lab.history()[-1]["central/accuracy"])
        moved = sum(entry["bytes_down"] + entry["bytes_up"] for entry in lab.history())
        sizes = moved / sum(array.nbytes for array in lab.model().values()) / 4 / 20
        listed = ", ".join(f"{accuracy:.1%}" for accuracy in accuracies)
        name = "int8" if options else "lossless"
        print(
            f"| {name} | {listed} | {statistics.mean(accuracies):.1%} | {sizes:.2f} |", flush=True
        )


def main():
    parts = {part.__name__: part for part in (stragglers, compression)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with scratch_lab() as lab:
        lab.start("new", "app", "--template", "torch").ends()
        parts[parser.parse_args().part](lab)


if __name__ == "__main__":
    main()
