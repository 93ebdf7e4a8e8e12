"""Apps that the server ships to the nodes that accept them."""

import subprocess
import sys

import pytest

from proxgrid.app.errors import ProxgridError
from proxgrid.project import bundle
from proxgrid.project.project import read_project


def write(folder, **files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def include(app, patterns):
    path = app / "pyproject.toml"
    path.write_text(f"[tool.proxgrid.app]\ninclude = {patterns}\n" + path.read_text())


def test_a_node_runs_the_servers_app_and_its_changes_in_the_next_run(lab):
    code = "step = int((Path(__file__).parent / 'step.txt').read_text()) * {}"
    client = lab.client("a", "--join", lab.invite(), app=None, tls=True, once=False)
    for factor in (1, 10):
        app = lab.app(train=code.format(factor), nodes=1)
        write(app, **{"step.txt": "2", "patients.csv": "private"})
        include(app, ["*.txt"])
        lab.server(tls=True).ends()
        assert lab.model()["0"].tolist() == [6 * factor] * 4
    assert client.running and not list(lab.folder.glob("state-a/**/patients.csv"))


def test_without_consent_the_node_runs_its_own_app_and_the_difference_is_reported(lab):
    lab.app(train="step = 100", nodes=1)
    lab.app(folder="own")
    server, client = lab.server(), lab.client("a", app="own")
    assert "a runs an app whose code differs" in server.ends()
    assert "differs from the server's" in client.ends()
    assert lab.model()["0"].tolist() == [3] * 4
    assert not list(lab.folder.glob("state-a/**/*.py"))
    assert "--accept-apps" in lab.start("client", "--insecure").ends(2)


def test_a_dependency_that_a_node_lacks_is_named_on_the_server(lab):
    lab.app(top="import only_on_the_server", nodes=1)
    write(lab.folder, **{"site/only_on_the_server.py": ""})
    server = lab.server(env={"PYTHONPATH": str(lab.folder / "site")})
    lab.client("a", app=None)
    assert "left out a: cannot load the clientapp" in server.ends(1)
    assert "needs the module only_on_the_server" in server.output


def test_a_bundle_holds_what_the_app_imports_and_declares_and_nothing_else(lab):
    app = lab.app(top="from models import net")
    shipped = {"models/net.py": "import layers", "src/layers.py": "", "labels/a.json": ""}
    write(app, **shipped)
    private = ["credentials.py", ".env", "models/data.npz", "models/.hidden/x.py", "labels/.key"]
    write(
        app,
        **dict.fromkeys([*private, "labels/state/proxgrid-state.json", "labels/state/tls.pem"], ""),
    )
    write(lab.folder, **{"outside.py": "secret"})
    (app / "models/link.py").symlink_to(lab.folder / "outside.py")
    (app / "labels/env.json").symlink_to(app / ".env")
    write(app, **{"serving.py": "import credentials"})
    path = app / "pyproject.toml"
    path.write_text(path.read_text().replace("probe:server", "serving:app"))
    include(app, ["labels"])
    assert set(bundle.collect(read_project(app), "clientapp")) == {
        *shipped,
        "probe.py",
        "pyproject.toml",
    }


def test_line_endings_and_default_config_do_not_change_the_digest(lab):
    def digest(folder):
        return bundle.digest(
            read_project(folder), bundle.collect(read_project(folder), "clientapp")
        )

    ours, theirs = lab.app(), lab.app(folder="copy", rounds=9)
    (theirs / "probe.py").write_bytes((ours / "probe.py").read_bytes().replace(b"\n", b"\r\n"))
    assert digest(ours) == digest(theirs) != digest(lab.app(train="step = 2"))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("../*", "inside the app"),
        ("/etc/*", "inside the app"),
        ("x*", "no file"),
        ("*.bin", "16 MiB"),
    ],
)
def test_a_bad_include_is_refused(lab, pattern, cause):
    app = lab.app()
    (app / "data.bin").write_bytes(bytes(17 << 20))
    include(app, [pattern])
    with pytest.raises(ProxgridError, match=cause):
        bundle.collect(read_project(app), "clientapp")


@pytest.mark.parametrize(
    "name",
    ["../x.py", "a/../../x.py", "{root}/x.py", "a\\..\\..\\x.py", "C:x.py", "a//x.py"],
)
def test_a_bundle_cannot_write_outside_its_folder(tmp_path, name):
    with pytest.raises(ProxgridError, match="unsafe path"):
        bundle.unpack({"fine.py": b"", name.format(root=tmp_path): b""}, tmp_path / "app")
    assert not list(tmp_path.iterdir())


def test_a_client_imports_nothing_that_only_the_server_needs(lab):
    lab.app(nodes=1)
    lab.server()
    command = [sys.executable, "-X", "importtime", "-m", "proxgrid.cli", "client", "app", "--once"]
    command += ["--insecure", "--server", lab.address]
    done = subprocess.run(
        command, cwd=lab.folder, env=lab.environment, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "proxgrid.client.daemon" in imported
    unwanted = "cryptography orjson prometheus_client rich safetensors torch"
    assert not imported & {*unwanted.split(), "proxgrid.server", "proxgrid.serverapp"}
