"""An app's folder: its pyproject.toml, and the components that it names."""

import difflib
import importlib
import re
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from proxgrid.app import UserConfig
from proxgrid.app.errors import ProxgridError, describe

T = TypeVar("T")
TABLE = "tool.proxgrid.app"


@dataclass(frozen=True)
class Project:
    folder: Path
    name: str
    components: dict[str, str]
    config: UserConfig
    include: list[str]

    @property
    def import_roots(self) -> list[Path]:
        return [root for root in (self.folder, self.folder / "src") if root.is_dir()]

    def load(self, component: str, kind: type[T]) -> T:
        """Import "serverapp" or "clientapp" into this process."""
        if component not in self.components:
            raise ProxgridError(
                f"{self.folder / 'pyproject.toml'} names no {component}: add {component} = "
                f'"package.module:app" under [{TABLE}.components]'
            )
        reference = self.components[component]
        module, _, attributes = reference.partition(":")
        failed = f"cannot load the {component} {reference!r}"
        sys.path[:0] = map(str, self.import_roots)
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                raise ProxgridError(f"{failed}: {self.folder} has no module {error.name}") from None
            raise ProxgridError(
                f"{failed}: it needs the module {error.name}, which is not installed for "
                f"{sys.executable}"
            ) from None
        except (Exception, SystemExit) as error:
            raise ProxgridError(f"{failed}: {describe(error)}") from None
        for attribute in attributes.split("."):
            if not hasattr(found, attribute):
                raise ProxgridError(f"{failed}: {module} has no attribute {attributes!r}")
            found = getattr(found, attribute)
        if not isinstance(found, kind):
            raise ProxgridError(f"{failed}: it is a {type(found).__name__}, not a {kind.__name__}")
        return found


def read_project(path: Path) -> Project:
    """`path` is the app's folder or its pyproject.toml."""
    file = (path if path.is_file() else path / "pyproject.toml").absolute()
    try:
        text = file.read_text(encoding="utf-8-sig")
        return _project(file.parent.resolve(), tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        raise ProxgridError(
            f"{file}: {error}\n{line[:200]}\nIn TOML, text has straight quotes (single ones if "
            f"it has a backslash), and true and false are in lower case."
        ) from None
    except FileNotFoundError:
        raise ProxgridError(
            f"there is no app at {path}: {file} does not exist. `proxgrid new DIR` makes one"
        ) from None
    except UnicodeDecodeError:
        raise ProxgridError(f"{file} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise ProxgridError(f"{file}: {error}") from None


def did_you_mean(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _project(folder: Path, document: dict[str, Any]) -> Project:
    app = _table(document, TABLE)
    components = _table(document, f"{TABLE}.components")
    for key in {"components", "config"} & _table(document, "tool.proxgrid").keys():
        raise ValueError(f"[tool.proxgrid.{key}] should be [{TABLE}.{key}]")
    if not components:
        ported = "; replace the word flwr by proxgrid" if _table(document, "tool.flwr") else ""
        raise ValueError(f"there is no [{TABLE}.components] table{ported}")
    # Other tools' keys may stand beside ours, so only a near miss is taken for a mistake.
    for table, known in ((app, ["config", "include"]), (components, ["serverapp", "clientapp"])):
        for key in table:
            if key not in known and difflib.get_close_matches(key.lower(), known, cutoff=0.8):
                raise ValueError(f"{key!r} is not a known key{did_you_mean(key, known)}")
    for key, reference in components.items():
        if not isinstance(reference, str) or not re.fullmatch(r"\w[\w.-]*:[\w.]+", reference):
            raise ValueError(f'{key} = {reference!r} should look like "package.module:app"')
    include = app.get("include", [])
    if not isinstance(include, list) or not all(isinstance(x, str) for x in include):
        raise ValueError('include is a list of patterns, such as ["labels/*.json"]')
    return Project(
        folder=folder,
        name=str(_table(document, "project").get("name", folder.name)),
        components=components,
        config=dict(_flatten(_table(document, f"{TABLE}.config"))),
        include=include,
    )


def _table(document: dict[str, Any], path: str) -> dict[str, Any]:
    for key in path.split("."):
        document = document.get(key, {})
        if not isinstance(document, dict):
            raise ValueError(f"[{path}] must be a table")
    return document


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, bool | int | float | str):
            yield prefix + key, value
        else:
            raise ValueError(
                f"the config value {prefix}{key} is a {type(value).__name__}; "
                f"it must be a number, a string, true or false"
            )
