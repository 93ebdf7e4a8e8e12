"""Who may connect. TLS proves the server; a secret bound to one name proves a node."""

import contextlib
import hashlib
import hmac
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from proxgrid.app.errors import ProxgridError
from proxgrid.project.project import did_you_mean
from proxgrid.project.state import locked, read_json, write_json
from proxgrid.wire.invitation import TOKEN_BYTES


class Refused(Exception):
    """Its text goes to a peer that is not trusted."""


class Door:
    """Admits whoever has the token, or anyone if there is none."""

    def __init__(self, token: bytes = b"") -> None:
        self._token = token

    def admit(self, name: str, secret: str, invitation: str) -> None:
        if self._token and not hmac.compare_digest(_hash(invitation), _hash(self._token.hex())):
            raise Refused("this server takes only the nodes that it started itself")

    def knows(self, name: str, secret: str) -> bool:
        """Whether a node that was admitted still is."""
        return True

    def changed(self) -> bool:
        """Whether `knows` may answer otherwise than when this was last asked."""
        return False


class Admission(Door):
    """Invitations and enrolled nodes, in a file that holds only the hashes of their secrets.

    `proxgrid invite` and `revoke` change the file, so administration needs the server's disk, and
    the network offers none.
    """

    def __init__(self, state: Path) -> None:
        self._path = state / "admission.json"
        self._loaded = self._reported = self._version()
        self._book = self._read()

    @property
    def nodes(self) -> dict[str, dict[str, str]]:
        nodes: dict[str, dict[str, str]] = self._current()["nodes"]
        return nodes

    def invite(self, uses: int, seconds: float) -> bytes:
        token = secrets.token_bytes(TOKEN_BYTES)
        with self._editing() as book:
            book["invitations"][_hash(token.hex())] = {
                "uses": uses,
                "expires": time.time() + seconds,
            }
        return token

    def revoke(self, name: str) -> bool:
        """Also voids the node's invitation. Returns whether that could have served others."""
        with self._editing() as book:
            if name not in book["nodes"]:
                known = list(book["nodes"])
                raise ProxgridError(
                    f"no node named {name!r} is enrolled in {self._path.parent}"
                    f"{did_you_mean(name, known)}"
                )
            return book["invitations"].pop(book["nodes"].pop(name)["invitation"], None) is not None

    def admit(self, name: str, secret: str, invitation: str) -> None:
        if self.knows(name, secret):
            return
        if not invitation:
            raise Refused("this node is not enrolled, or was revoked; it needs --join INVITATION")
        # Looking before locking keeps a stranger from causing any write.
        self._check(self._current(), name, invitation)
        with self._editing() as book:
            self._check(book, name, invitation)["uses"] -= 1
            book["nodes"][name] = {"secret": _hash(secret), "invitation": _hash(invitation)}

    def knows(self, name: str, secret: str) -> bool:
        return hmac.compare_digest(self.nodes.get(name, {}).get("secret", ""), _hash(secret))

    def changed(self) -> bool:
        before, self._reported = self._reported, self._version()
        return before != self._reported

    def _check(self, book: dict[str, Any], name: str, invitation: str) -> dict[str, Any]:
        found: dict[str, Any] = book["invitations"].get(_hash(invitation), {"expires": 0})
        if found["expires"] <= time.time():
            raise Refused(
                "the invitation has expired, is used up or was revoked; "
                "get a new one from `proxgrid invite` on the server"
            )
        if name in book["nodes"]:
            raise Refused(
                f"another node is enrolled as {name!r}; choose another --name, or free this one "
                f"with `proxgrid revoke` on the server"
            )
        return found

    def _version(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _current(self) -> dict[str, Any]:
        if (version := self._version()) != self._loaded:
            self._loaded, self._book = version, self._read()
        return self._book

    def _read(self) -> dict[str, Any]:
        return {"invitations": {}, "nodes": {}} | read_json(self._path)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        with locked(self._path.with_suffix(".lock"), wait=10, busy=f"{self._path} is locked"):
            book = self._read()
            yield book
            book["invitations"] = {
                key: entry
                for key, entry in book["invitations"].items()
                if entry["uses"] > 0 and entry["expires"] > time.time()
            }
            write_json(self._path, book, secret=True)
            self._loaded, self._book = self._version(), book


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
