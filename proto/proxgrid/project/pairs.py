"""Config pairs from a command line: `key=value key2="text"`, with TOML values."""

import contextlib
import re
import tomllib
from collections.abc import Iterable, Iterator

from proxgrid.app import UserConfig
from proxgrid.app.errors import ProxgridError
from proxgrid.project.project import did_you_mean

Value = bool | int | float | str

# A value that is not quoted ends at a space, or at a comma or semicolon before the next pair.
_PAIR = re.compile(
    r"""(?P<key>[\w.-]+) \s*=\s*
    (?P<value> "(?:[^"\\]|\\.)*" | '[^']*' | (?![\w.-]+=)[^\s"'“”‘’\[{]\S*? )
    (?: \s*[,;]\s*(?=[\w.-]+\s*=|$) | \s+ | $ )""",
    re.VERBOSE,
)
_NUMBER = re.compile(r"[+-]?(\d+\.\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


def parse_node_config(texts: Iterable[str]) -> UserConfig:
    return {key: _value(key, text) for key, text in _pairs(texts)}


def override(defaults: UserConfig, texts: Iterable[str]) -> UserConfig:
    """The defaults with these pairs applied. Each must keep its key's type."""
    config = dict(defaults)
    for key, text in _pairs(texts):
        if key not in defaults:
            raise ProxgridError(
                f"the app has no config key {key!r}{did_you_mean(key, list(defaults))}; "
                f"its keys are: {', '.join(defaults) or 'none'}"
            )
        kind, value = type(defaults[key]), _value(key, text)
        if kind is str and not isinstance(value, str):
            value = text
        elif {kind, type(value)} == {int, float} and float(value).is_integer():
            value = kind(value)
        if type(value) is not kind:
            remedy = ""
            if kind is int and type(value) is float:
                remedy = f"; to allow fractions, write {key} = {defaults[key]}.0 in pyproject.toml"
            raise ProxgridError(f"{key} must be {_KINDS[kind]}, not {text}{remedy}")
        config[key] = value
    return config


def _pairs(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    for text in texts:
        rest = text.strip()
        # cmd.exe and some unit files pass on the quotes that a Unix shell takes off.
        if len(rest) > 1 and rest[0] == rest[-1] and rest[0] in "'\"":
            rest = rest[1:-1].strip()
        while rest:
            if not (match := _PAIR.match(rest)):
                raise ProxgridError(
                    f"cannot read {rest[:60]!r} as a config pair: write key=value or "
                    f'key="some text" with straight quotes; lists are not supported'
                )
            yield match["key"], match["value"]
            rest = rest[match.end() :]


def _value(key: str, text: str) -> Value:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _NUMBER.fullmatch(text):
        return float(text)
    value = None
    with contextlib.suppress(tomllib.TOMLDecodeError):
        value = tomllib.loads(f"value = {text}")["value"]
    if text[0] == '"' and (value is None or re.match(r'"([A-Za-z]:|\.+)\\[^\\]', text)):
        raise ProxgridError(
            f"{key}={text}: in double quotes a backslash starts an escape; "
            f"use single quotes or forward slashes"
        )
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ProxgridError(f"{key}={text} does not fit in 64 bits")
    # Bare text is a string, whose quotes the shell may have taken. "7#b" has no TOML comment.
    return (
        value if isinstance(value, str) or (isinstance(value, Value) and "#" not in text) else text
    )
