"""Prints one device's data from the numpy starter as JSON: `export_data.py APP DEVICE`."""

import json
import runpy
import sys
from pathlib import Path


def main(app: str, device: str) -> None:
    task = runpy.run_path(str(Path(app, "myapp", "task.py")))
    parts = zip(("train", "test"), task["load_data"](int(device)), strict=True)
    print(json.dumps({name: {"x": x.tolist(), "y": y.tolist()} for name, (x, y) in parts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
