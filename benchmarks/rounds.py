"""Seconds a round and peak memory, beside Flower and bare gRPC. Linux only."""

import argparse
import statistics

from runner import measure
from systems.work import Work

OURS = ["proxgrid", "proxgrid TLS"]
ALL = [
    *OURS,
    "proxgrid watched",
    "Flower tuned",
    "Flower tuned TLS",
    "Flower",
    "gRPC",
    "gRPC tuned",
]
TUNED = ["proxgrid", "Flower tuned"]

WORKLOADS = {
    "small": (Work(4, 10, 0.04, 600), ALL),
    "medium": (Work(4, 60, 45, 10), ALL),
    "wide": (Work(32, 10, 4, 12), ALL),
    "large": (Work(4, 100, 500, 4), [*OURS, "gRPC", "gRPC tuned"]),
    "evaluated": (Work(4, 60, 45, 8, evaluate=True), TUNED),
    "tiny-arrays": (Work(4, 20_000, 4, 4), TUNED),
    "sixteen": (Work(16, 60, 45, 4), [*TUNED, "proxgrid TLS"]),
    "sixteen-12-mb": (Work(16, 60, 12, 8), OURS),
    "state-dict": (Work(4, 60, 45, 10, kind="float32"), ["proxgrid"]),
    "bfloat16": (Work(4, 60, 45, 10, kind="bfloat16", tolerance=0.1), ["proxgrid"]),
    "large-sixteen": (Work(16, 100, 250, 2), ["proxgrid"]),
    "one-array": (Work(1, 1, 2.2 * 2**30 / 1e6, 1), ["proxgrid"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=ALL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-client-memory", action="store_true")
    arguments = parser.parse_args()
    print("| Workload | System | s/round | Range | × proxgrid | Server MB | Client MB |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.workloads:
        work, systems = WORKLOADS[name]
        results = {system: [] for system in arguments.systems or systems}
        for _ in range(arguments.repeats):
            for system, found in results.items():
                found.append(measure(system, work))
        base = None
        for system, found in results.items():
            times = [result["seconds"] for result in found]
            base = base or statistics.median(times)
            client = ""
            if system == "proxgrid" and not arguments.no_client_memory:
                client = f"{measure(system, work, client_memory=True)['client_bytes'] / 1e6:.0f}"
            print(
                f"| {name} | {system} | {statistics.median(times):.3g} "
                f"| {min(times):.3g} to {max(times):.3g} | {statistics.median(times) / base:.2f} "
                f"| {max(result['server_bytes'] for result in found) / 1e6:.0f} | {client} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
