"""Folders that a release wrote still open. Never regenerate a sample: add one for a new format.

Each has a server's state with a finished run and one that was killed in round 4, the state of its
one node, and the app. The samples' keys protect nothing.
"""

import json
import shutil
from pathlib import Path

import pytest

SAMPLES = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_run_resumes_with_its_enrolled_node_and_that_nodes_state(lab, sample):
    shutil.copytree(sample, lab.folder, dirs_exist_ok=True)
    status = json.loads(lab.start("status", "--json", "--state", lab.state).ends())
    assert status["run"]["status"] == "interrupted"
    lab.start("report", 1, 2, "--state", lab.state).ends()
    server, client = lab.server(tls=True), lab.client("a", tls=True)
    assert "Resuming after round 3 of 5" in server.ends()
    assert "warning" not in server.output + client.ends()
    assert [entry["train/count"] for entry in lab.history()] == [1, 2, 3, 4, 5]
    assert lab.model()["0"].tolist() == [15, 15]


def test_a_folder_of_a_later_format_is_left_alone(lab):
    lab.app()
    lab.state.mkdir()
    (lab.state / "proxgrid-state.json").write_text('{"format": 99}')
    assert "has format 99" in lab.server().ends(1)
    assert len(list(lab.state.iterdir())) == 1
