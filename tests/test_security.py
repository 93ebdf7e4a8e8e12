"""Who gets in, what they get, and what stays secret."""

import contextlib
import datetime
import json
import os
import pty
import re
import shutil
import ssl
import subprocess
import sys

import grpc
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from lab import until
from proxgrid.wire.invitation import from_text

HOLD = "wait_for('go')"


def roots(invitation):
    return ssl.DER_cert_to_PEM_cert(from_text(invitation).roots[0]).encode()


def join(lab, name, invitation, *arguments, **settings):
    return lab.client(name, "--join", invitation, *arguments, tls=True, **settings)


def test_nodes_enrol_once_by_any_address_and_secrets_stay_out_of_sight(lab, relay):
    lab.app(nodes=3, train="assert not any('JOIN' in key for key in os.environ)")
    before = lab.invite()
    lab.invite("--output", "invitation")
    server = lab.server(tls=True)
    server.says("Listening")
    during = lab.invite()
    wrapped = f' "{before[:70]}\r\n{before[70:]}"\n'
    clients = [
        join(lab, "by-ip", wrapped),
        lab.client(
            "by-name", "--server", f"localhost:{lab.port}", "--join-file", "invitation", tls=True
        ),
        lab.client("forwarded", via=relay, tls=True, env={"PROXGRID_JOIN": during}),
    ]
    output = server.ends() + "".join(client.ends() for client in clients)
    server = lab.server(tls=True)
    for name in ("by-ip", "by-name", "forwarded"):
        lab.start("client", "app", "--state", f"state-{name}", "--once")
    server.ends()
    assert lab.trained() == [["by-ip", "by-name", "forwarded"]] * 3

    identities = list(lab.folder.glob("state-*/nodes/*/identity.json"))
    private = [*identities, lab.state / "tls.pem", lab.state / "admission.json"]
    assert {path.stat().st_mode & 0o777 for path in [*private, lab.folder / "invitation"]} == {
        0o600
    }
    stored = "".join(x.read_text(errors="replace") for x in lab.state.rglob("*") if x.is_file())
    secrets = [json.loads(path.read_text())["key"] for path in identities]
    for secret in [*secrets, "pg1_", from_text(before).token.hex(), from_text(during).token.hex()]:
        assert secret not in output + stored


def test_on_a_terminal_the_server_shows_a_command_that_works_as_pasted(lab):
    lab.app(nodes=1)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "proxgrid.cli", "server", "app", "--listen", lab.address]
    with subprocess.Popen(command, cwd=lab.folder, env=lab.environment, stderr=theirs) as server:
        try:
            os.close(theirs)
            shown = ""
            while not (match := re.search(r"^proxgrid (client .*)\r\n", shown, re.M)):
                shown += os.read(ours, 9999).decode(errors="replace")
            lab.start(*match[1].split(), "--state", "elsewhere")
            with contextlib.suppress(OSError):
                while os.read(ours, 9999):
                    pass
            assert server.wait() == 0
        finally:
            server.kill()
            os.close(ours)
    assert len(lab.events) == 3


def test_invitations_expire_run_out_and_give_no_taken_name(lab):
    lab.app(main=HOLD)
    single, expired, double = lab.invite(), lab.invite("--expires", "0s"), lab.invite("--uses", 2)
    lab.server(tls=True)
    join(lab, "a", single).says("Connected")
    for invitation in (single, expired):
        assert "expired, is used up or was revoked" in join(lab, "b", invitation).ends(1)
    assert "another node is enrolled as 'a'" in join(lab, "a", double, "--state", "thief").ends(1)
    for name in "cd":
        join(lab, name, double).says("Connected")
    assert "used up" in join(lab, "e", double).ends(1)
    assert "not a whole invitation" in join(lab, "f", double[:-9]).ends(1)
    assert "has not joined a server" in lab.client("g", tls=True).ends(1)
    assert "--name of a node that has: a" in lab.client("g", "--state", "state-a", tls=True).ends(1)


def test_a_stranger_gets_nothing_and_cannot_pose_as_a_node(lab, peer):
    lab.app(train=HOLD, nodes=1)
    invitation = lab.invite()
    server, client = lab.server(tls=True), join(lab, "a", invitation)
    lab.sees("a trains 1")
    for name, token in (
        ("a", ""),
        ("z", ""),
        ("z", "00" * 16),
        ("a", from_text(invitation).token.hex()),
    ):
        code, details, frames = peer(name, invitation=token, roots=roots(invitation)).verdict()
        assert (code, frames) == (grpc.StatusCode.UNAUTHENTICATED, [])
        assert "'a'" not in details
    lab.open("go")
    server.ends()
    assert client.ends().count("Connected") == 1


def test_strangers_cannot_make_the_server_hold_much_memory(lab, peer):
    lab.app(main=HOLD)
    invitation, server = lab.invite(), lab.server(tls=True)
    server.says("Starting run")
    process, flood = psutil.Process(server.popen.pid), bytes(30 << 20)
    before = process.memory_info().rss
    strangers = [peer(f"z{i}", roots=roots(invitation)) for i in range(20)]
    for stranger in strangers:
        stranger.send(raw=flood)
    assert {x.verdict()[0] for x in strangers} == {grpc.StatusCode.UNAUTHENTICATED}
    assert process.memory_info().rss - before < 100 << 20, "of the 600 MB that they offered"


def test_the_nodes_of_a_local_run_are_the_only_ones(lab, peer):
    lab.app(train=HOLD)
    run = lab.run()
    lab.sees("0 trains 1")
    sockets = psutil.Process(run.popen.pid).net_connections()
    (address,) = [x.laddr for x in sockets if x.status == "LISTEN"]
    assert address.ip.endswith("127.0.0.1")
    lab.address = f"127.0.0.1:{address.port}"
    assert peer("z").verdict()[0] == grpc.StatusCode.UNAUTHENTICATED


def test_revoking_cuts_a_node_off_in_mid_task_until_it_is_invited_again(lab):
    lab.app(train="(name, round) == ('b', 1) and time.sleep(200)")
    shared = lab.invite("--uses", 5)
    server, _, revoked = lab.server(tls=True), join(lab, "a", shared), join(lab, "b", shared)
    lab.sees("b trains 1")
    assert "did you mean 'b'" in lab.start("revoke", "B", "--state", lab.state).ends(1)
    assert "so is the invitation" in lab.start("revoke", "b", "--state", lab.state).ends()
    assert "this node was revoked" in revoked.ends(1)
    assert "revoked" in lab.client("b", tls=True).ends(1)
    assert "revoked" in join(lab, "disguised", shared).ends(1)
    server.says("left out b")
    join(lab, "b", lab.invite())
    server.ends()
    assert lab.trained() == [["a"], ["a", "b"], ["a", "b"]]


def test_two_machines_with_one_copied_state_do_not_fight_for_ever(lab):
    lab.app(main=HOLD)
    lab.server(tls=True)
    first = join(lab, "a", lab.invite())
    first.says("Connected")
    shutil.copytree(lab.folder / "state-a", lab.folder / "copy")
    second = lab.client("a", "--state", "copy", tls=True)
    until(lambda: not (first.running and second.running))
    assert "on a copy of this state folder" in first.output + second.output


def test_another_servers_certificate_never_works(lab, second_lab):
    lab.app(nodes=1)
    server, client = lab.server(tls=True), join(lab, "a", second_lab.invite())
    client.says("its certificate is not from the server that invited this node")
    assert "joined" not in server.output


def test_tls_on_one_side_only_is_named(lab, second_lab):
    for each, tls in ((lab, True), (second_lab, False)):
        each.app()
        each.server(tls=tls).says("Starting run")
    lab.client("a").says("if it uses TLS, replace --insecure by --join")
    join(second_lab, "a", lab.invite()).says("plain text needs --insecure on both sides")


@pytest.mark.parametrize("skewed", ["server", "client"])
def test_enrolment_and_deadlines_work_with_clocks_ten_minutes_apart(lab, skewed):
    """Python's wall clock is moved. OpenSSL's is not, so the certificate's dates are read."""
    lab.app(train="assert not context.should_stop()", nodes=1, timeout=100.0)
    (lab.folder / "sitecustomize.py").write_text(
        "import time; real = time.time; time.time = lambda: real() + 600"
    )
    ahead = {"PYTHONPATH": str(lab.folder)}
    on_server, on_client = (ahead, {}) if skewed == "server" else ({}, ahead)
    invitation = lab.start("invite", "--state", lab.state, "--expires", "5m", env=on_server).ends()
    server = lab.server(tls=True, env=on_server)
    join(lab, "a", invitation, env=on_client)
    server.ends()
    for certificate in x509.load_pem_x509_certificates((lab.state / "tls.pem").read_bytes()):
        assert (
            certificate.not_valid_before_utc.year
            == 1970
            < 9000
            < certificate.not_valid_after_utc.year
        )


def test_a_site_can_bring_its_own_certificate(lab):
    keys = [rsa.generate_private_key(65537, 2048) for _ in range(2)]
    now, day, pem = datetime.datetime.now(), datetime.timedelta(1), serialization.Encoding.PEM

    def issue(name, key, extension):
        names = [x509.Name.from_rfc4514_string(f"CN={x}") for x in ("Site CA", name)]
        builder = x509.CertificateBuilder(*names, key.public_key(), 1, now - day, now + day)
        return (
            builder.add_extension(extension, False).sign(keys[0], hashes.SHA256()).public_bytes(pem)
        )

    leaf = issue("fl", keys[1], x509.SubjectAlternativeName([x509.DNSName("*.site.example")]))
    (lab.folder / "leaf.pem").write_bytes(leaf)
    (lab.folder / "chain.pem").write_bytes(
        leaf + issue("Site CA", keys[0], x509.BasicConstraints(True, 0))
    )
    for name, key in zip(("wrong.key", "right.key"), keys, strict=True):
        plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (lab.folder / name).write_bytes(key.private_bytes(pem, *plain))
    lab.app(nodes=1)

    def serve(certificate, key):
        return lab.server("--certificate", certificate, "--key", key, tls=True)

    assert "is not the key of" in serve("chain.pem", "wrong.key").ends(1)
    assert "must end with its root" in serve("leaf.pem", "right.key").ends(1)
    server = serve("chain.pem", "right.key")
    server.says("Listening")
    join(lab, "a", lab.invite())
    server.ends()
    assert not (lab.state / "tls.pem").exists()


def test_a_new_invitation_leads_a_node_to_a_server_that_has_moved(lab, relay):
    lab.app(nodes=1)
    for address in (relay.address, lab.address):
        server, invitation = lab.server(tls=True), lab.invite("--address", address)
        client = lab.start("client", "app", "--join", invitation, "--name", "a", "--once")
        assert f"Connected to {address}" in client.ends()
        server.ends()
