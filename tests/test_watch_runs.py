"""Watching real runs: in a browser, over HTTP, on a terminal and in TensorBoard."""

import contextlib
import http.client
import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys

import pandas
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lab import PATIENCE, alive, free_port, until

MARKUP = "</script><img src=x onerror=alert(1)><!--"
NAME = "<b>c&amp;"


@pytest.fixture
def tab():
    """A page that fails the test on any script error, or any request to another machine."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the browser tests need chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page, errors, urls = browser.new_page(), [], []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        browser.close()
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "file:", "data:")) for url in urls)


def get(port, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def curve(tab, key, line=-1):
    """What a chart has drawn."""
    return tab.evaluate("([key, line]) => charts.get(key).plot.data.at(line)", [key, line])


def test_the_dashboard_and_the_report_of_a_run(lab, tab):
    lab.app(
        nodes=3,
        train=f"""
        metrics["loss"] = round * (1 if name == "a" else 3)
        metrics[{MARKUP!r}] = 1
        context.report_progress(1 if name == "b" else 4, 4)
        if round == 2 and name == "c":
            raise ValueError({MARKUP!r})
        if round == 3 and name == "b":
            wait_for("gate")
        """,
    )
    port = free_port()
    server = lab.server("--dashboard", port)
    lab.clients("ab")
    lab.client("c", "--name", NAME)
    server.says(f"The dashboard is at http://127.0.0.1:{port}")
    tab.goto(f"http://127.0.0.1:{port}")
    expect(tab.locator("#live h2")).to_have_text("Waiting for b")
    expect(tab.locator("#live .working .doing")).to_have_text("training 25%")
    expect(tab.locator("#round-title")).to_have_text("Timeline of round 2")
    expect(tab.locator(".lane:has(.tag.rejected) .name")).to_have_text(NAME)
    expect(tab.locator(".lane .tag.partial")).to_have_text("25% done")
    assert curve(tab, "train/loss") == pytest.approx([7 / 3, 4])
    tab.locator("#round").fill("1")
    expect(tab.locator("#round-title")).to_have_text("Timeline of round 1")
    expect(tab.locator(".lane .tag.rejected")).to_have_count(0)

    now = json.loads(lab.start("status", "--state", lab.state, "--json").ends())
    assert (now["run"]["status"], now["run"]["round"], now["live"]["round"]) == ("running", 2, 3)
    assert "proxgrid_rounds_total 2.0" in get(port, "/metrics")[1]
    lab.open("gate")
    assert "Finished after round 3" in server.ends()

    lab.start("report", "--state", lab.state).ends()
    tab.goto((lab.folder / "report.html").as_uri())
    expect(tab.locator("#status")).to_have_text("finished")
    expect(tab.locator("#rejections summary")).to_have_text(f"ValueError: {MARKUP}")
    assert f"train/{MARKUP}" in tab.locator(".chart h2").all_text_contents()
    assert tab.locator("img, .name b").count() == 0
    tab.locator("#nodes .name", has_text=re.compile("^b$")).click()
    assert curve(tab, "train/loss") == [3, 6, 9]
    background = "getComputedStyle(document.body).backgroundColor"
    light = tab.evaluate(background)
    tab.locator("#theme").click()
    assert tab.evaluate(background) != light

    second = lab.run("--run-config", "size=8", nodes=3)
    second.ends()
    lab.start("report", 1, 2, "--state", lab.state, "--output", "both.html").ends()
    tab.goto((lab.folder / "both.html").as_uri())
    expect(tab.locator("#runs b")).to_have_text(["size=4", "size=8 --nodes=3"])
    assert curve(tab, "train/loss", 1) == pytest.approx([7 / 3, 4, 7])
    assert curve(tab, "train/loss", 2) == [3, 6, 9]


def test_the_dashboard_is_guarded_and_dies_with_a_killed_server(lab):
    # The fork keeps the dashboard's standard input open.
    lab.app(main="os.fork() or (wait_for('gate'), os._exit(0))\nmark('forked')")
    port = free_port()
    server = lab.server("--dashboard", port)
    lab.sees("forked")
    try:
        [follower] = [x for x in server.family() if "follower" in " ".join(x.cmdline())]
        [listener] = [x for x in follower.net_connections() if x.status == psutil.CONN_LISTEN]
        assert listener.laddr == ("127.0.0.1", port)
        assert get(port, "/data", Host=f"localhost:{port}")[0] == 200
        assert get(port, "/data", Host="rebound.example")[0] == 403
        assert get(port, "/data", "POST")[0] == 501
        assert [get(port, x)[0] for x in ("/../run.json", "/round?x=9")] == [404, 404]
        server.kill()
        until(lambda: not alive([follower]), "the dashboard to end")
    finally:
        lab.open("gate")
    until(lambda: ": interrupted" in lab.start("status", "--state", lab.state).ends())


def test_a_port_in_use_is_one_error_and_makes_no_run(lab):
    lab.app()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output = lab.server("--dashboard", taken.getsockname()[1]).ends(1)
    assert "Error: the dashboard cannot listen on" in output and "Traceback" not in output
    assert not lab.runs


def test_tensorboard_and_pandas_have_each_round_of_a_resumed_run_once(lab):
    lab.app(train="metrics['loss'] = round / 4\nround == 3 and wait_for('gate')")
    first = lab.run("--tensorboard")
    lab.commits(2)
    first.kill(15)
    first.ends(143)
    lab.open("gate")
    lab.run("--tensorboard").ends()
    [run] = lab.runs
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(x.step, x.value) for x in events.Scalars("train/loss")] == [
        (1, 0.25),
        (2, 0.5),
        (3, 0.75),
    ]
    frame = pandas.read_json(run / "history.jsonl", lines=True)
    assert list(frame["train/loss"][1:]) == [0.25, 0.5, 0.75]


def test_a_terminal_has_the_live_view_and_an_ending(lab):
    lab.app(train="metrics['loss'] = 0.125\nround == 2 and name == 1 and wait_for('gate')")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "proxgrid.cli", "run", "app", "--nodes", "2"]
    environment = lab.environment | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, cwd=lab.folder, env=environment, **streams) as process:
        os.close(theirs)
        seen = b""
        try:
            with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
                while more := os.read(ours, 65536):
                    seen += more
                    if re.search(rb"(?s)Round 2/3.*Waiting for node-1", seen):
                        lab.open("gate")
        finally:
            lab.open("gate")
            os.close(ours)
    assert process.returncode == 0
    ending = seen.decode().rpartition("Nodes: ")[2]
    assert re.search(r"(?s)train/loss.*0\.125.*Finished after round 3.*model\.safetensors", ending)
