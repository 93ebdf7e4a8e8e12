"""Prints each round's bytes per node and accuracy: `traffic.py RUN/history.jsonl`."""

import json
import sys
from pathlib import Path


def main(history: str) -> None:
    print("| Round | Bytes down, per node | Bytes up, per node | Accuracy |\n|---|---|---|---|")
    for entry in map(json.loads, Path(history).read_text().splitlines()):
        if nodes := len({node["name"] for node in entry["nodes"]}):
            down, up = entry["bytes_down"] // nodes, entry["bytes_up"] // nodes
            print(f"| {entry['round']} | {down:,} | {up:,} | {entry['evaluate/accuracy']:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
