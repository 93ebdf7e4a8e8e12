"""The Grid that a server app is given. It runs on the app's thread."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from proxgrid.app import ArrayRecord, ConfigRecord, Message, RecordDict
from proxgrid.app.errors import ProxgridError
from proxgrid.app.seeding import derive_seed, seed_generators
from proxgrid.server import history
from proxgrid.server.checkpoints import Checkpoints
from proxgrid.server.dispatch import Dispatcher
from proxgrid.server.history import Entry
from proxgrid.server.live import Position
from proxgrid.server.roster import Batch, Task, node_id
from proxgrid.server.run_folder import Run, check_names
from proxgrid.server.service import Service
from proxgrid.serverapp import Grid, Round
from proxgrid.serverapp.round import Restored

log = logging.getLogger("proxgrid")

RETURN_SECONDS = 15.0
"""How long a resumed run waits for the nodes that it had."""


@dataclass
class Muster:
    """Whom to wait for before the app first sees the nodes."""

    names: frozenset[str] = frozenset()
    until: float = math.inf
    quiet_seconds: float = 0.0
    """Also wait until no node has joined for so long."""
    exact: bool = False
    """No other node will ever come."""


class LiveGrid(Grid):
    def __init__(
        self, service: Service, run: Run, checkpoints: Checkpoints, muster: Muster
    ) -> None:
        self.position = Position()
        self._service, self._run = service, run
        self._checkpoints, self._muster = checkpoints, muster
        self._roster, self._exact = service.roster, muster.exact
        self._dispatcher = Dispatcher(run, service.roster, checkpoints.kept_states)
        self._dispatcher.timed_by_nodes = muster.exact
        self._pushed: dict[str, Task] = {}
        self._stage_seed = 0
        self._round_start = self._round_clock = 0.0
        self._round_nodes: list[Entry] = []
        self._ignoring_mu: set[int] = set()

    def get_node_ids(self) -> list[int]:
        self._await_muster()
        self._raise_failure()
        return [node.id for node in sorted(self._roster.present.values(), key=lambda x: x.name)]

    def node_name(self, node_id: int) -> str:
        node = self._roster.nodes.get(node_id)
        return node.name if node else str(node_id)

    def wait_for_nodes(self, count: int, timeout: float | None = None) -> list[int]:
        def changed() -> bool:
            return len(self._roster.present) != len(nodes)

        if self._exact and count > (total := self._run.settings["nodes"]):
            raise ProxgridError(f"the strategy needs {count} nodes, and --nodes is {total}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while len(nodes := self.get_node_ids()) < count and time.monotonic() < deadline:
            self.position.needed = count
            if not self._wait(changed, 0.3):
                log.info("Waiting for nodes: %d of %d connected", len(nodes), count)
                self._wait(changed, deadline - time.monotonic())
        self._stop_waiting()
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        tasks = self._dispatcher.tasks(messages, lambda message: Batch(message.metadata.ttl))
        self._pushed.update({str(task.id): task for task in tasks})
        self._service.submit([task.batch for task in tasks], self._checkpoints.begin)
        return [str(task.id) for task in tasks]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._raise_failure()
        ended = [id for id in message_ids if id in self._pushed and self._pushed[id].outcome]
        return self._collect([self._pushed.pop(id) for id in dict.fromkeys(ended)])

    def send_and_receive(
        self,
        messages: Iterable[Message],
        *,
        timeout: float | None = None,
        wrap_up_at: float | None = None,
    ) -> list[Message]:
        batch = Batch(math.inf, wrap_up_at, self._service.notify_soon)
        if not (tasks := self._dispatcher.tasks(messages, lambda _: batch)):
            return []
        ttl = max(task.metadata.ttl for task in tasks)
        batch.seconds = ttl if timeout is None else timeout
        self.position.phase, self.position.tasks = tasks[0].metadata.message_type, tasks
        self._service.submit([batch], self._checkpoints.begin)
        self._wait(lambda: not batch.tasks)
        self.position.phase, self.position.tasks = None, []
        return self._collect(tasks)

    def begin_stage(self, strategy: str, num_rounds: int, seed: int) -> Restored | None:
        stage = self.position.stage = self.position.stage + 1
        self._stage_seed = derive_seed(self._run.settings["seed"], stage, seed)
        self._run.stages[stage - 1 : stage] = [{"strategy": strategy, "rounds": num_rounds}]
        self._run.save()
        if restored := self._checkpoints.restore(stage):
            log.info("Resuming after round %d of %d", restored.rounds[-1].number, num_rounds)
            self._restore(restored.state)
        return restored

    def begin_round(self, number: int) -> None:
        self._reseed(number)
        self.position.round, self._round_nodes = number, []
        self._round_start, self._round_clock = time.monotonic(), time.time()

    def commit_round(self, record: Round, state: RecordDict) -> None:
        check_names(state["model"])
        for node in self._round_nodes if record.rejected else ():
            phase = node["phase"].partition(".")[0]
            node["rejected"] = record.rejected.get((phase, node_id(node["name"])))
        seconds = time.monotonic() - self._round_start
        stage, nodes = self.position.stage, self._round_nodes
        entry = history.round_entry(record, stage, self._round_clock, seconds, nodes)
        known = list(self._roster.nodes.values())
        state["grid/nodes"] = ConfigRecord.unchecked(
            {node.name: node.id in self._roster.present for node in known}
        )
        if self._dispatcher.compressor:
            self._dispatcher.compressor.save(state)
        self._checkpoints.commit(entry, state, {x.name: x.state_id for x in known if x.state_id})
        self._round_nodes = []

    def end_stage(self, model: ArrayRecord, best: ArrayRecord | None) -> None:
        self.position.round = None
        self._reseed("after")
        self._dispatcher.forget()
        self._checkpoints.sync()
        for name, arrays in (("model.safetensors", model), ("best.safetensors", best)):
            if arrays is not None:
                self._run.save_model(name, arrays)

    def _reseed(self, moment: int | str) -> None:
        """A replayed round draws the same random numbers, here and on the nodes."""
        seed = derive_seed(self._stage_seed, moment)
        seed_generators(seed)
        self._dispatcher.reseed(seed)

    def _restore(self, state: RecordDict) -> None:
        if self._dispatcher.compressor:
            self._dispatcher.compressor.restore(state)
        for name in state["grid/nodes"]:
            self._roster.node(name).state_id = state["grid/states"].get(name, 0)
        if self._exact:
            return
        names = frozenset(name for name, present in state["grid/nodes"].items() if present)
        self._muster = Muster(names, time.monotonic() + RETURN_SECONDS, self._muster.quiet_seconds)

    def _await_muster(self) -> None:
        muster, service = self._muster, self._service
        if not (muster.names or muster.quiet_seconds):
            return
        ids = set(map(node_id, muster.names))
        self.position.needed = len(ids) or 1
        self._wait(lambda: ids <= self._roster.present.keys(), muster.until - time.monotonic())
        while (left := service.last_join + muster.quiet_seconds - time.monotonic()) > 0:
            self._wait(lambda: False, left)
        # Until a first node has joined, there is no quiet to wait for.
        self._muster = Muster(quiet_seconds=0 if self._roster.present else muster.quiet_seconds)
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        # A round's time starts when it has its nodes.
        if self.position.needed and not self._round_nodes:
            self._round_start, self._round_clock = time.monotonic(), time.time()
        self.position.needed = None

    def _collect(self, tasks: list[Task]) -> list[Message]:
        replies = []
        for task in sorted(tasks, key=lambda x: x.node.name):
            if self.position.round is not None:
                self._round_nodes.append(history.node_entry(task, self._round_start))
            if task.report.ignored_mu and task.node.id not in self._ignoring_mu:
                self._ignoring_mu.add(task.node.id)
                log.warning(
                    '%s is not applying the proximal term: its handler never read "proximal-mu"',
                    task.node.name,
                )
            if task.report.state_lost:
                log.warning("%s had lost its context.state, and began again", task.node.name)
            assert task.outcome
            replies.append(task.outcome)
            task.outcome = None  # An idle stream still refers to its last task.
        return replies

    def _wait(self, done: Callable[[], bool], seconds: float = math.inf) -> bool:
        service, deadline = self._service, time.monotonic() + seconds
        with service.changed:
            while not (service.failure or done()) and (left := deadline - time.monotonic()) > 0:
                # Windows delivers Ctrl-C only between waits.
                service.changed.wait(min(left, 1))
        self._raise_failure()
        return done()

    def _raise_failure(self) -> None:
        if self._service.failure:
            raise self._service.failure
