"""Each mistake gets one clear error that names its cause."""

import socket

import pytest

from proxgrid.app.errors import ProxgridError
from proxgrid.project.pairs import override, parse_node_config
from proxgrid.project.project import read_project


def fails(process, *texts, code=1):
    output = process.ends(code)
    assert "Traceback" not in output and "/proxgrid/" not in output, output
    assert output.count("Error: ") >= 1
    for text in texts:
        assert text in output, output
    return output


def test_a_missing_app(lab):
    fails(lab.run(app="nowhere"), "there is no app at nowhere")
    fails(lab.client("a", app="nowhere"), "there is no app at nowhere")
    assert not lab.state.exists()


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("probe:server", "probe:nothing", "probe has no attribute 'nothing'"),
        ("probe:client", "probe:nothing", "probe has no attribute 'nothing'"),
        ("probe:client", "absent:client", "has no module absent"),
        ("probe:server", "probe:client", "it is a ClientApp, not a ServerApp"),
        ("probe:client", "probe.client", 'should look like "package.module:app"'),
        ("clientapp", "client_app", "did you mean 'clientapp'"),
        ("tool.proxgrid", "tool.flwr", "replace the word flwr"),
        ("rounds = 3", "rounds = [3]", "rounds is a list"),
        ("rounds = 3", "rounds = True", "rounds = True"),
        ("app.config", "config", "should be [tool.proxgrid.app.config]"),
    ],
)
def test_a_mistake_in_the_pyproject(lab, old, new, text):
    path = lab.app() / "pyproject.toml"
    path.write_text(path.read_text().replace(old, new))
    assert fails(lab.run(), text).count(text) == 1


def test_a_client_whose_app_lacks_a_dependency_does_not_join(lab):
    lab.app(top="import not_installed_anywhere")
    fails(lab.client("a"), "needs the module not_installed_anywhere")


def test_a_mistyped_key_or_value(lab):
    lab.app()
    fails(lab.run("--run-config", "ruonds=5"), "did you mean 'rounds'")
    fails(lab.run(env={"PROXGRID_RUN_CONFIG": "size=2 rounds=five"}), "rounds must be a whole")
    fails(lab.run(nodes=1), "needs 2 nodes, and --nodes is 1")


def test_a_port_in_use_and_a_state_in_use(lab):
    lab.app()
    with socket.create_server(("127.0.0.1", lab.port), reuse_port=True):
        fails(lab.server(), f"cannot listen on {lab.address}", "in use")
    assert not lab.runs
    lab.server().says("Listening")
    fails(lab.server("--state", "other"), "cannot listen")
    fails(lab.server("--listen", "127.0.0.1:0"), "another server is using")
    fails(lab.server("--listen", "host:port"), "is not HOST:PORT", code=2)


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("return 7", "train returned int; it must return Message"),
        ("arrays[0] = arrays[0].astype('complex128')", "dtype complex128 are not supported"),
        ("metrics['tag'] = 'text'", "MetricRecord['tag']: a value is int, float"),
        ("config['learning-rate']", "has the keys ['proximal-mu', 'server-round']"),
        ("del metrics['num-examples']", "has no 'num-examples'"),
        ("sys.exit(3)", "SystemExit: 3"),
        (
            "return Message(RecordDict({'c': ConfigRecord({'b': bytes(40 << 20)})}), "
            "reply_to=message)",
            "over the limit of 32 MiB",
        ),
    ],
)
def test_a_handler_that_does_the_wrong_thing(lab, code, text):
    lab.app(train=code)
    fails(lab.run("--workers", 1), text, "3 rounds in a row had no usable reply")


def test_new_overwrites_nothing(lab):
    lab.app()
    fails(lab.start("new", "app"), "not an empty folder")


def test_a_pyproject_as_windows_saves_it(lab):
    path = lab.app() / "pyproject.toml"
    clean = read_project(path)
    text = path.read_text() + "[tool.proxgrid.app.config.optimizer]\nlr = 0.5\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_project(path.parent).config == clean.config | {"optimizer.lr": 0.5}
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ProxgridError, match="save it as UTF-8"):
        read_project(path)


DEFAULTS = {"lr": 0.5, "rounds": 1, "name": "", "fast": False}


@pytest.mark.parametrize(
    "texts",
    [
        ['lr=0.1 rounds=1000 name="007" fast=true'],
        ["lr=.1", "rounds=1e3", "name=007", "fast=True"],
        ["  lr = 1e-1,rounds = 1_000, name='007'; fast=TRUE,\n"],
        ["'lr=0.1 rounds=+1000 name=007 fast=true'"],
        ["lr=0.1\u00a0rounds=1000.0\tname=007\r\nfast=true"],
    ],
)
def test_pairs_as_people_type_them(texts):
    config = override(DEFAULTS, texts)
    assert repr(config) == repr({"lr": 0.1, "rounds": 1000, "name": "007", "fast": True})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr=0,1", "lr must be a number, not 0,1"),
        ("rounds=2.5", "write rounds = 1.0 in pyproject.toml"),
        ("fast=yes", "true or false"),
        ("lr=true", "must be a number"),
        ("name= lr=1", "cannot read"),
        ("name=two words", "cannot read 'words'"),
        ("name=“curly”", "straight quotes"),
        ("name=[1,2]", "lists are not supported"),
        ('name="C:\\new\\table.npz"', "backslash"),
        ("LR=1", "did you mean 'lr'"),
    ],
)
def test_ambiguous_pairs_are_refused(text, cause):
    with pytest.raises(ProxgridError) as caught:
        override(DEFAULTS, [text])
    assert cause in str(caught.value)


def test_node_config_takes_bare_text():
    text = r"data=/srv/a.npz win='C:\new' bare=C:\new id=3 day=2027-01-02 tag=7#b url=a?b=c"
    assert parse_node_config([text]) == {
        "data": "/srv/a.npz",
        "win": r"C:\new",
        "bare": r"C:\new",
        "id": 3,
        "day": "2027-01-02",
        "tag": "7#b",
        "url": "a?b=c",
    }
