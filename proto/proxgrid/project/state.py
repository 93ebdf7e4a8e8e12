"""The state folder, where a server or a node keeps its identity and its runs."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from proxgrid.app.errors import ProxgridError

FORMAT = 1
MARKER = "proxgrid-state.json"


def open_state(folder: Path) -> Path:
    """Make the folder if need be, and check that this version can read it."""
    folder = folder.expanduser().absolute()
    if not (folder / MARKER).exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not any(folder.iterdir()):
                (folder / ".gitignore").write_text("*\n")
            write_json(folder / MARKER, {"format": FORMAT})
        except OSError as error:
            raise ProxgridError(
                f"cannot keep state in {folder}: {error.strerror}; name another with --state"
            ) from None
    if sys.platform != "win32" and os.geteuid() == 0 != (folder / MARKER).stat().st_uid:
        raise ProxgridError(
            f"{folder} is another user's, who could not read the files that root would leave in "
            f"it; run this as that user"
        )
    check_format(read_json(folder / MARKER), folder)
    return folder


def check_format(document: dict[str, Any], folder: Path) -> None:
    if document.get("format") != FORMAT:
        raise ProxgridError(
            f"{folder} has format {document.get('format')}, and this proxgrid reads format "
            f"{FORMAT}; upgrade proxgrid"
        )


@contextlib.contextmanager
def locked(path: Path, *, wait: float, busy: str) -> Iterator[None]:
    """Hold a lock that the system frees if this process dies. `busy` is the error otherwise."""
    try:
        lock = filelock.FileLock(path).acquire(timeout=wait)
    except filelock.Timeout:
        raise ProxgridError(busy) from None
    with lock:
        yield


@contextlib.contextmanager
def replacing(path: Path, *, secret: bool = False, durable: bool = True) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. Only its owner can read a secret."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    draft.unlink(missing_ok=True)
    draft.touch(0o600 if secret else 0o666, exist_ok=False)
    mode = draft.stat().st_mode
    try:
        yield draft
        draft.chmod(mode)  # A library may have put a file of its own there.
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Make a file's content, or the names in a folder, survive a power cut."""
    windows = sys.platform == "win32"
    if not (windows and path.is_dir()):
        descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, document: dict[str, Any], *, secret: bool = False) -> None:
    with replacing(path, secret=secret) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise ProxgridError(f"{path} is damaged: {error}") from None
