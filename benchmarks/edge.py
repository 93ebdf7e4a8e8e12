"""Rounds with evaluation over a server link of 100 Mbit/s, beside Flower. Needs Linux and root.

The server and the nodes are in two network namespaces, joined by a veth pair that tc tbf shapes in
both directions.
"""

import argparse
import contextlib
import os
import subprocess

from runner import Network, measure
from systems.work import Work

BITS_PER_SECOND = 100_000_000


def run(command):
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def shaped_link():
    spaces = [f"proxgrid-{side}-{os.getpid()}" for side in ("server", "nodes")]
    with contextlib.ExitStack() as stack:
        for space in spaces:
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns del {space}")
        run(f"ip link add wire netns {spaces[0]} type veth peer wire netns {spaces[1]}")
        for host, space in enumerate(spaces, 1):
            run(f"ip -n {space} address add 10.74.70.{host}/24 dev wire")
            for device in ("wire", "lo"):
                run(f"ip -n {space} link set {device} up")
            shape = f"tbf rate {BITS_PER_SECOND}bit burst 64kb latency 50ms"
            run(f"tc -n {space} qdisc add dev wire root {shape}")
        yield Network("10.74.70.1", *(("ip", "netns", "exec", space) for space in spaces))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=4, help="of the model")
    work = Work(4, 10, parser.parse_args().megabytes, rounds=5, evaluate=True, tolerance=0.01)
    # No node can reply before it has the model, nor get the next before all have replied.
    floor = 2 * work.nodes * work.megabytes * 8e6 / BITS_PER_SECOND
    print("| System | s/round | Faster than Flower | × the link's time for two models a node |")
    print("|---|---|---|---|")
    with shaped_link() as network:
        flower = None
        for system, *options in (
            ["Flower tuned"],
            ["proxgrid TLS"],
            ["proxgrid TLS", "--compress", "int8"],
        ):
            seconds = measure(system, work, *options, network=network)["seconds"]
            flower = flower or seconds
            name = " ".join([system, *options])
            print(f"| {name} | {seconds:.2f} | {flower / seconds:.2f} | {seconds / floor:.2f} |")


if __name__ == "__main__":
    main()
