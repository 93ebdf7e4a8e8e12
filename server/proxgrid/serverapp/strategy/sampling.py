"""Which nodes take part in a phase."""

import functools
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal

from proxgrid.app import MessageType
from proxgrid.app.errors import ProxgridError
from proxgrid.app.seeding import derive_seed
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.strategy import checks


@dataclass(eq=False)
class Sampling:
    """The first parameters of every built-in strategy.

    Each phase waits for the minimum number of nodes, and then samples
    `max(floor(fraction * connected), min_*_nodes)` of them. A fraction of 0 skips the phase.
    """

    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_train_nodes: int = 2
    min_evaluate_nodes: int = 2
    min_available_nodes: int = 2
    _: KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        self.fraction_train = checks.number("fraction_train", self.fraction_train, high=1)
        self.fraction_evaluate = checks.number("fraction_evaluate", self.fraction_evaluate, high=1)
        self.min_train_nodes = checks.count("min_train_nodes", self.min_train_nodes)
        self.min_evaluate_nodes = checks.count("min_evaluate_nodes", self.min_evaluate_nodes)
        self.min_available_nodes = checks.count("min_available_nodes", self.min_available_nodes)
        self.seed = checks.count("seed", self.seed)

    def sample(self, grid: Grid, server_round: int, phase: str, timeout: float | None) -> list[int]:
        """Wait for enough nodes, and choose among them by seed, round, phase and names alone."""
        if phase == MessageType.TRAIN:
            fraction, at_least = self.fraction_train, self.min_train_nodes
        else:
            fraction, at_least = self.fraction_evaluate, self.min_evaluate_nodes
        if fraction == 0:
            return []
        needed = max(at_least, self.min_available_nodes, 1)
        nodes = grid.wait_for_nodes(needed, timeout)
        if len(nodes) < needed:
            raise ProxgridError(
                f"only {len(nodes)} of {needed} nodes connected within {timeout:g} s; "
                f"start more clients, or lower the strategy's min_*_nodes"
            )
        wanted = max(share(fraction, len(nodes)), at_least)
        if wanted >= len(nodes):
            return nodes
        draw = f"{self.seed} {server_round} {phase}"
        ranked = sorted(nodes, key=lambda node: derive_seed(draw, grid.node_name(node)))
        chosen = set(ranked[:wanted])
        return [node for node in nodes if node in chosen]


@functools.lru_cache(maxsize=8)
def share(fraction: float, total: int) -> int:
    """floor(fraction * total), by the decimal that was typed: in binary, 0.29 * 100 is below 29."""
    return int(Decimal(str(fraction)) * total)
