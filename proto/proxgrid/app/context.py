"""What an app is told about the run and the node that it is on."""

from dataclasses import dataclass, field

from proxgrid.app.records import RecordDict

UserConfig = dict[str, bool | int | float | str]


class TaskControl:
    """A running handler's line to its daemon. This one, for use outside a run, never stops it."""

    def should_stop(self) -> bool:
        return False

    def report_progress(self, done: float, asked: float) -> None:
        pass


@dataclass
class Context:
    """On a node, `state` lasts for the run, through restarts of the client and the server."""

    run_id: int = 0
    node_id: int = 0
    node_config: UserConfig = field(default_factory=dict)
    state: RecordDict = field(default_factory=RecordDict)
    run_config: UserConfig = field(default_factory=dict)
    control: TaskControl = field(default_factory=TaskControl, repr=False, compare=False)

    def should_stop(self) -> bool:
        """Whether the round is closing, so that the handler should reply with what it has.

        Ask after each step, so that at least one is taken. It costs under a microsecond.
        """
        return self.control.should_stop()

    def report_progress(self, done: float, asked: float) -> None:
        """Say how much of the task's work is done, in any unit, for the live view and history."""
        self.control.report_progress(done, asked)
