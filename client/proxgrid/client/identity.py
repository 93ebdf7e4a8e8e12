"""What a node keeps between starts: its name, its secret, and the server that it trusts."""

import hashlib
import hmac
import re
import secrets
import ssl
from pathlib import Path

from proxgrid.app.errors import ProxgridError
from proxgrid.client.connection import Target
from proxgrid.project.state import read_json, write_json
from proxgrid.v1.grid_pb2 import Invitation


def node_folder(state: Path, name: str) -> Path:
    readable = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40]
    return state / "nodes" / f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def enrolled_names(state: Path) -> list[str]:
    found = (read_json(path) for path in sorted(state.glob("nodes/*/identity.json")))
    return [identity["name"] for identity in found if "server" in identity]


def roots_of(invitation: Invitation) -> str:
    return "".join(map(ssl.DER_cert_to_PEM_cert, invitation.roots))


class Identity:
    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / "identity.json"
        self._stored = read_json(self._path)
        self._server: dict[str, str] | None = None
        if not self._stored:
            self._stored = {"name": name, "key": secrets.token_hex(32)}
            write_json(self._path, self._stored, secret=True)

    def plain_target(self, address: str) -> Target:
        return Target(address, self._secret_for("plain text"))

    def target(self, address: str | None, invitation: Invitation | None) -> Target:
        server = dict(self._stored.get("server", {}))
        if invitation:
            roots, authority = roots_of(invitation), invitation.authority
            offered = {"roots": roots, "authority": authority, "invited_to": invitation.address}
            # The same invitation again does not undo a --server that was given with it.
            if not offered.items() <= server.items():
                server = {**offered, "address": invitation.address}
        if not server:
            others = ", ".join(enrolled_names(state := self._path.parents[2]))
            raise ProxgridError(
                f"{self._stored['name']} has not joined a server from {state}: "
                f"give --join with what `proxgrid invite` prints there, or --insecure on both sides"
                + (f", or the --name of a node that has: {others}" if others else "")
            )
        self._server = server | ({"address": address} if address else {})
        return Target(
            self._server["address"],
            self._secret_for(server["authority"] + server["roots"]),
            invitation.token if invitation else b"",
            server["roots"].encode(),
            server["authority"],
        )

    def admitted(self) -> None:
        """Only now is the server remembered, so that a bad invitation spoils no enrolment."""
        if self._server and self._server != self._stored.get("server"):
            self._stored["server"] = self._server
            write_json(self._path, self._stored, secret=True)

    def note_config(self, keys: list[str]) -> list[str]:
        """Returns the keys of the node config that the last start had and this one lacks."""
        before: list[str] = self._stored.get("node_config_keys", [])
        if before != keys:
            self._stored["node_config_keys"] = keys
            write_json(self._path, self._stored, secret=True)
        return [key for key in before if key not in keys]

    def _secret_for(self, server: str) -> str:
        """No server learns a secret that another would take."""
        return hmac.new(self._stored["key"].encode(), server.encode(), "sha256").hexdigest()
