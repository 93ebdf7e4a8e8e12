"""The files that make up an app: what its digest covers, and what a server ships.

They are its pyproject.toml, its declared includes, and the Python files of each top-level module
or package in its folder that the components in question import, directly or not. Nothing else is.
"""

import ast
import functools
import hashlib
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from proxgrid.app.errors import ProxgridError
from proxgrid.project.project import Project
from proxgrid.project.state import MARKER

MAX_BYTES = 16 << 20
MAX_FILES = 5000

Bundle = dict[str, bytes]

_DEVICES = r"|(con|prn|aux|nul|com\d|lpt\d)(\..*)?" if sys.platform == "win32" else ""
_UNSAFE_PART = re.compile(r"|\..*|.*[\\:\0].*|.*[. ]" + _DEVICES, re.IGNORECASE | re.DOTALL)


def collect(project: Project, *components: str) -> Bundle:
    folder = project.folder
    bundle: Bundle = {}
    size = 0
    wanted = {
        re.split("[.:]", x)[0] for name, x in project.components.items() if name in components
    }
    seen: set[str] = set()

    def add(file: Path) -> None:
        nonlocal size
        name = file.relative_to(folder).as_posix()
        if name in bundle or not _shippable(folder, file):
            return
        size += file.stat().st_size
        _check_size(size, len(bundle) + 1, f"the app's files, with {name},")
        bundle[name] = file.read_bytes()
        if file.suffix == ".py":
            wanted.update(_imports(bundle[name]))

    add(folder / "pyproject.toml")
    for pattern in project.include:
        for file in _included(folder, pattern):
            add(file)
    while wanted - seen:
        seen.add(module := min(wanted - seen))
        for root in project.import_roots:
            for file in (root / f"{module}.py", *(root / module).rglob("*.py")):
                add(file)
    return dict(sorted(bundle.items()))


def digest(project: Project, bundle: Bundle) -> str:
    """Equal for the same code, whatever its line endings and default config."""
    hasher = hashlib.sha256(repr(sorted(project.components.items())).encode())
    for name, content in bundle.items():
        if name != "pyproject.toml":
            text = content.replace(b"\r\n", b"\n") if name.endswith(".py") else content
            hasher.update(f"{name}\0{len(text)}\0".encode(errors="replace") + text)
    return hasher.hexdigest()


def unpack(bundle: Bundle, folder: Path) -> None:
    """Replace what is in `folder` by a bundle from the network."""
    _check_size(sum(map(len, bundle.values())), len(bundle), "the files of the server's app")
    for name in bundle:
        if any(_UNSAFE_PART.fullmatch(part) for part in name.split("/")):
            raise ProxgridError(f"the server's app has a file with the unsafe path {name[:200]!r}")
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in bundle.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _included(folder: Path, pattern: str) -> Iterator[Path]:
    if not pattern or Path(pattern).anchor or ".." in Path(pattern).parts:
        raise ProxgridError(f"the include {pattern!r} must be a path inside the app's folder")
    if not (matches := list(folder.glob(pattern))):
        raise ProxgridError(f"the include {pattern!r} matches no file in {folder}")
    for match in matches:
        yield from match.rglob("*") if match.is_dir() else [match]


def _shippable(folder: Path, file: Path) -> bool:
    """Hidden files, links that lead out of the app, and state folders never are."""
    if not file.is_file() or not (target := file.resolve()).is_relative_to(folder):
        return False
    parts = file.relative_to(folder).parts + target.relative_to(folder).parts
    if any(part.startswith(".") or part == "__pycache__" for part in parts):
        return False
    inside = (parent for parent in target.parents if parent.is_relative_to(folder))
    return not any((parent / MARKER).exists() for parent in inside if parent != folder)


@functools.lru_cache(maxsize=MAX_FILES)
def _imports(source: bytes) -> frozenset[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return frozenset()  # Loading the app reports it.
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return frozenset(name.partition(".")[0] for name in names)


def _check_size(size: int, count: int, what: str) -> None:
    if size > MAX_BYTES or count > MAX_FILES:
        raise ProxgridError(
            f"{what} are over the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES} files; "
            f"data belongs on the nodes, not in `include`"
        )
