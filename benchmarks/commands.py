"""What a person waits for: starting, joining, coming back, and a thousand nodes. Linux only."""

import signal
import statistics
import time

from runner import family_pss
from scratch import scratch_lab


def seconds_of(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def help_text(lab):
    return seconds_of(lambda: lab.start("--help").popen.wait())


def first_round(lab):
    return seconds_of(lambda: lab.start("demo").says("Round 1/"))


def joining(lab):
    lab.app(main="wait_for('never')")
    invitation = lab.invite()
    lab.server(tls=True).says("Starting run")
    return seconds_of(lambda: lab.client("a", "--join", invitation, tls=True).says("Connected"))


def idle_client(lab):
    """The server has gone, so that no other process shares the client's libraries."""
    joining(lab)
    lab.processes[-2].kill()
    time.sleep(2)
    return family_pss(lab.processes[-1].popen.pid) / 1e6


def coming_back(lab):
    lab.app(main="wait_for('never')")
    server, client = lab.server(), lab.client("a")
    client.says("Connected")
    server.kill()
    time.sleep(5)
    lab.server().says("Listening")
    return seconds_of(lambda: client.says("Connected", times=2))


def held_by(number):
    def measure(lab):
        lab.app(train="name == 'b' and time.sleep(100)", rounds=1)
        server, (_, victim) = lab.server(), lab.clients()
        lab.sees("b trains 1")
        victim.kill(number)
        return seconds_of(lambda: server.says("left out b"))

    return measure


def thousand_nodes():
    with scratch_lab() as lab:
        lab.app(train="step = name", size=5000, rounds=12)
        run, peak = lab.run(nodes=1000), 0
        while run.running:
            peak = max(peak, family_pss(run.popen.pid))
            time.sleep(0.5)
        run.ends()
        assert (lab.model()["0"] == 12 * 499.5).all()
        seconds = statistics.mean(entry["seconds"] for entry in lab.history())
        print(
            f"| `run --nodes 1000`, 40 KB | {seconds:.2f} s a round, {peak / 1e6:.0f} MB in all |"
        )


MEASURES = [
    ("`proxgrid --help`", help_text, "s", 5),
    ("`proxgrid demo` to the end of round 1", first_round, "s", 5),
    ("A new client, from its start to enrolled over TLS", joining, "s", 5),
    ("An idle client without torch, PSS of its processes", idle_client, "MB", 1),
    ("A waiting client, from a restarted server's listening to connected", coming_back, "s", 3),
    ("A round held by a killed node", held_by(signal.SIGKILL), "s", 1),
    ("A round held by a silent node", held_by(signal.SIGSTOP), "s", 1),
]


def main():
    print("| What | Median |\n|---|---|")
    for title, measure, unit, repeats in MEASURES:
        found = []
        for _ in range(repeats):
            with scratch_lab() as lab:
                found.append(measure(lab))
        print(f"| {title} | {statistics.median(found):.3g} {unit} |", flush=True)
    thousand_nodes()


if __name__ == "__main__":
    main()
