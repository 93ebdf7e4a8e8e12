"""A thousand rounds under a hundred random kills and cuts, on loopback. Linux only.

Each node's update depends on how many of its replies have counted, which it keeps in context.state,
so a reply that is lost or counted twice, or a state that is not rolled back, changes the model.
"""

import collections
import contextlib
import random
import time

import numpy as np
import psutil
from scratch import Relay, scratch_lab, until

ROUNDS, FAULTS, NAMES = 1000, 100, "abcd"
TRAIN = """
    count = context.state.setdefault("count", MetricRecord({"n": 0}))
    count["n"] += 1
    step = count["n"] * ord(name)
    time.sleep(0.03)
"""


def expected(trained):
    counts, value = collections.Counter(), 0.0
    for names in trained:
        counts.update(names)
        value += np.mean([counts[name] * ord(name) for name in names]) if names else 0
    return value


def footprint(lab, process):
    family = process.family()
    files = [*lab.state.glob("runs/*/checkpoints/*"), *lab.folder.glob("state-a/**/states/*/*")]
    disk = 0
    for path in files:
        with contextlib.suppress(FileNotFoundError):
            disk += path.stat().st_size
    return (
        sum(member.memory_info().rss for member in family) / 1e6,
        sum(member.num_fds() for member in family),
        sum(member.num_threads() for member in family),
        disk / 1e6,
    )


def main():
    chance, started, fired = random.Random(0), time.monotonic(), collections.Counter()
    with scratch_lab() as lab:
        gate = "options['on_round'] = lambda r, _: r.number % 500 or wait_for(f'past-{r.number}')"
        lab.app(train=TRAIN, main=gate, rounds=ROUNDS, nodes=4, size=125_000, evaluate=0.5)
        lab.open("past-0")
        relays = {name: Relay(lab.port) for name in NAMES}
        invitation = lab.invite("--uses", len(NAMES))

        def start_client(name):
            return lab.client(name, "--join", invitation, via=relays[name], tls=True)

        server, clients = lab.server(tls=True), {name: start_client(name) for name in NAMES}
        samples = []
        moments = [round for round in range(5, ROUNDS - 5) if not 495 <= round <= 500]
        for round in sorted([*chance.sample(moments, FAULTS), 500, ROUNDS]):
            if round % 500 == 0:
                lab.commits(round - 1)
                time.sleep(2)
                samples.append((round, footprint(lab, server), footprint(lab, clients["a"])))
                lab.open(f"past-{round}")
                continue
            lab.commits(round)
            time.sleep(chance.uniform(0, 0.05))
            # One server lives through the second half, and client a through all of it.
            kinds = ["cut"] * 6 + ["client"] * 3 + ["worker"] * 3 + ["stall"]
            kind = chance.choice(kinds + ["server"] * 10 * (round < 500))
            name = chance.choice(NAMES if kind in ("cut", "stall") else NAMES[1:])
            relay, client = relays[name], clients[name]
            if kind == "server":
                server.kill()
                server = lab.server(tls=True)
            elif kind == "client":
                client.kill()
                clients[name] = start_client(name)
            elif kind == "worker":
                with contextlib.suppress(psutil.NoSuchProcess):
                    until(lambda client=client: client.family()[1:])[0].kill()
            else:
                before = relay.faults
                until(lambda r=relay, k=kind, n=before: getattr(r, k)() or r.faults > n)
            fired[kind] += 1
        server.ends()
        trained, model = lab.trained(), lab.model()["0"]
        assert [entry["round"] for entry in lab.history()] == list(range(1, ROUNDS + 1))
        assert np.allclose(model, expected(trained), rtol=1e-12, atol=0), "a wrong model"
    print(f"{ROUNDS} rounds in {time.monotonic() - started:.0f} s; the model is right")
    print(f"Faults: {dict(fired)}; replies counted: {sum(map(len, trained))} of {4 * ROUNDS}")
    print("| Round | Process | RSS, MB | Descriptors | Threads | Checkpoints and states, MB |")
    for round, *footprints in samples:
        for who, (rss, fds, threads, disk) in zip(("server", "client"), footprints, strict=True):
            print(f"| {round} | {who} | {rss:.0f} | {fds} | {threads} | {disk:.1f} |")
    for early, late in zip(samples[0][1:], samples[1][1:], strict=True):
        assert all(b - a < most for a, b, most in zip(early, late, (20, 6, 6, 2), strict=True))


if __name__ == "__main__":
    main()
