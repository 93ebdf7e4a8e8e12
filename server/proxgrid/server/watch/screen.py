"""The live view on a terminal. Text from elsewhere passes through `_text`, and is never markup."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from proxgrid.app.process import printable
from proxgrid.project.state import read_json
from proxgrid.server.history import Entry
from proxgrid.server.run_folder import Run
from proxgrid.server.watch.readings import duration, number, scalars, summarise
from proxgrid.server.watch.tail import Tail

COLOURS = {"receiving": "cyan", "working": "blue", "sending": "green", "lost": "red", "idle": "dim"}
MOST_METRICS = 8
WIDTH = 24


@contextlib.contextmanager
def showing(run: Run) -> Iterator[Callable[[Entry], object]]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    screen = Screen(run, console)
    try:
        with Live(
            console=console,
            get_renderable=screen.render,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ):
            yield screen.add
    finally:
        if screen.trends:
            with contextlib.suppress(OSError):
                console.print(Group("", screen.metrics(), ""), soft_wrap=False)


class Trend:
    """A metric's whole course in a few values: each `stride`th, and the latest."""

    def __init__(self) -> None:
        self.values: list[float | None] = []
        self.latest: float | None = None
        self._count, self._stride = 0, 1

    def add(self, value: float | None) -> None:
        if self._count % self._stride == 0:
            self.values.append(value)
            if len(self.values) > 4 * WIDTH:
                self.values, self._stride = self.values[::2], self._stride * 2
        self.latest, self._count = value, self._count + 1

    def sparkline(self) -> str:
        values = [*self.values[:-1], self.latest]
        if len(values) > WIDTH:
            values = [values[i * (len(values) - 1) // (WIDTH - 1)] for i in range(WIDTH)]
        # Halved, so that the span of any two finite numbers is finite.
        halves = [x / 2 for x in values if x is not None] or [0]
        low, span = min(halves), (max(halves) - min(halves)) or 1
        return "".join(
            " " if x is None else "▁▂▃▄▅▆▇█"[round((x / 2 - low) / span * 7)] for x in values
        )


class Screen:
    def __init__(self, run: Run, console: Console) -> None:
        self.trends: dict[str, Trend] = {}
        self._run, self._console = run, console
        self._done = (0, 0)
        self._seconds: deque[float] = deque(maxlen=20)
        self._lock = threading.Lock()
        for entry in Tail(run.folder).fresh():
            self.add(entry)

    def add(self, entry: Entry) -> None:
        with self._lock:
            self._done = entry["stage"], entry["round"]
            if entry["round"]:
                self._seconds.append(entry["seconds"])
            for key, value in scalars(entry).items():
                if key not in self.trends and len(self.trends) < 4 * MOST_METRICS:
                    self.trends[key] = Trend()
                if key in self.trends:
                    self.trends[key].add(value)

    def render(self) -> RenderableType:
        parts = [self._heading()]
        shown = min(len(self.trends), MOST_METRICS)
        if shown:
            parts.append(self.metrics(shown))
        if live := read_json(self._run.folder / "live.json"):
            room = min(max(self._console.height - shown - 11, 2), 12)
            parts.append(_nodes(summarise(live, room)))
        return Group(*(piece for part in parts for piece in ("", part)))

    def metrics(self, most: int | None = None) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        with self._lock:
            for key, trend in list(self.trends.items())[:most]:
                table.add_row(
                    _text(f"  {key}", most=34),
                    _text(number(trend.values[0]).rjust(7), "dim"),
                    _text(trend.sparkline(), "blue"),
                    _text(number(trend.latest), "bold"),
                )
        return table

    def _heading(self) -> RenderableType:
        stage = len(self._run.stages)
        if not stage:
            return _text(f"  Starting {self._run.app}", "bold")
        plan = self._run.stages[-1]
        with self._lock:
            done = self._done[1] if self._done[0] == stage else 0
            pace = sum(self._seconds) / len(self._seconds) if self._seconds else None
        total = plan["rounds"]
        title = f"Stage {stage}, round" if stage > 1 else "Round"
        line = _text(f"  {title} {min(done + 1, total)}/{total}  ", "bold")
        line = Text.assemble(line, _bar(done / (total or 1), "blue", WIDTH), no_wrap=True)
        if pace:
            line.append(f"  {duration(pace * (total - done))} left")
            line.append(f", {duration(pace)} a round", "dim")
        return line


def _nodes(live: dict[str, Any]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for node in live["nodes"]:
        colour = "red" if node["doing"] == "failing" else COLOURS[node["state"]]
        fraction = node["fraction"]
        cells = [_text(f"  {node['name']}", most=34), _text(node["doing"].ljust(10), colour)]
        if fraction is not None:
            fraction = min(max(fraction, 0), 1)
            cells += [_bar(fraction, colour, 16), _text(f"{fraction:4.0%}", "dim")]
        table.add_row(*cells)
    counts = ", ".join(f"{count:,} {state}" for state, count in live["counts"].items())
    lines = [
        _text(f"  Nodes: {counts or 'none yet'}", "dim"),
        _text(f"  {live['waiting']}", "yellow"),
    ]
    return Group(table, *lines)


def _bar(fraction: float, colour: str, width: int) -> Text:
    full = round(fraction * width)
    return Text.assemble(("━" * full, colour), ("─" * (width - full), "bright_black"))


def _text(text: str, style: str = "", most: int = 200) -> Text:
    line = Text(printable(text), style, no_wrap=True, overflow="ellipsis")
    line.truncate(most)
    return line
