"""The manual's examples run, its links lead somewhere, and it names every command and option."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from proxgrid.cli.main import proxgrid

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if blocks(x, "python")), ids=lambda x: x.name
)
def test_python_examples_run(page, tmp_path):
    """One process a page, so that torch is imported once, and one namespace a block."""
    script = f"for code in {blocks(page, 'python')!r}: exec(code, {{'__name__': '__main__'}})"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_app_in_the_guide_runs_as_printed(lab):
    page = ROOT / "docs/apps.md"
    for code in blocks(page, "toml") + blocks(page, "py"):
        if name := re.match(r"# (\S+\.(py|toml))\n", code):
            (lab.folder / "app").mkdir(exist_ok=True)
            (lab.folder / "app" / name[1]).write_text(code)
    lab.run("--workers", 1).ends()
    history = lab.history()
    assert history[-1]["evaluate/accuracy"] > 0.9 and history[-1]["mu"] == 0.1


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if heading:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
                assert heading in anchors, f"{page.name} links to {target}#{heading}"


def test_every_option_is_in_the_manual_and_has_a_variable():
    manual = (ROOT / "docs/cli.md").read_text()
    for name, command in proxgrid.commands.items():
        assert f"proxgrid {name}" in manual
        for option in (x for x in command.params if x.param_type_name == "option"):
            assert option.opts[0] in manual
            assert option.envvar == "PROXGRID" + option.opts[0][1:].replace("-", "_").upper()
