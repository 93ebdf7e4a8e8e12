"""examples/finetune, on the real pretrained weights."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.numpy import load_file

APP = Path(__file__).parents[1] / "examples/finetune"


def test_the_frozen_backbone_crosses_the_network_once(lab):
    try:
        pretrained = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"cannot download the model: {error}")
    lab.run("--run-config", "rounds=2 pixels=32", app=APP).ends()

    model = lab.model()
    head = model.pop("head.weight").nbytes + model.pop("head.bias").nbytes
    assert len(model) == len(pretrained) - 2
    for name, array in model.items():
        assert np.array_equal(array, pretrained[name.removeprefix("backbone.")]), name

    backbone, header = sum(array.nbytes for array in model.values()), 10_000
    assert lab.rejected() == [{}, {}]
    for entry in lab.history():
        assert len(entry["nodes"]) == 4
        for task in entry["nodes"]:
            if task["phase"] == "train":
                down, up = (backbone + head) * (entry["round"] == 1), head
            else:
                down, up = head, 0
            assert down < task["bytes_down"] < down + header
            assert up < task["bytes_up"] < up + header
    assert entry["evaluate/accuracy"] > 0.7
