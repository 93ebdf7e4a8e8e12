"""Apps written for Flower give, after the rename alone, the results that they gave on Flower."""

import json
import math
import runpy
from pathlib import Path

import pytest

PORTING = Path(__file__).parents[1] / "benchmarks/porting"
compare = runpy.run_path(str(PORTING / "compare.py"))
gap = compare["gap"]


@pytest.mark.parametrize("name", ["quickstart", "subclass", "mods", "query", "stateful"])
def test_a_renamed_app_gives_flowers_results(lab, name):
    app = compare["ported"](PORTING / name, lab.folder)
    lab.run(app=app, nodes=compare["NODES"]).ends()
    ours = json.loads((lab.folder / "result.json").read_text())
    theirs = json.loads((PORTING / name / "expected.json").read_text())
    assert gap(ours, theirs) <= (compare["TOLERANCE"] if name == "quickstart" else 1e-12), ours


def test_the_comparison_overlooks_no_difference():
    found = {"w": [1.0, 2.0], "events": ["in"]}
    assert gap(found, found) == 0
    assert gap(found, found | {"w": [1.0, 2.5]}) == 0.5
    for change in ({"w": [1.0]}, {"w": [1.0, math.nan]}, {"events": ["out"]}, {"more": 1}):
        assert gap(found, found | change) == math.inf
