"""Which nodes take part in a phase."""

from decimal import Decimal

from proxgrid.app.errors import ProxgridError
from proxgrid.app.seeding import derive_seed
from proxgrid.serverapp.grid import Grid


def sample_nodes(
    grid: Grid, *, fraction: float, at_least: int, available: int, timeout: float | None, draw: str
) -> list[int]:
    """Wait for enough nodes, and choose among them by their names and `draw` alone."""
    needed = max(at_least, available, 1)
    nodes = grid.wait_for_nodes(needed, timeout)
    if len(nodes) < needed:
        raise ProxgridError(
            f"only {len(nodes)} of {needed} nodes connected within {timeout:g} s; "
            f"start more clients, or lower the strategy's min_*_nodes"
        )
    # In binary, 0.29 * 100 is just below 29.
    wanted = max(int(Decimal(repr(fraction)) * len(nodes)), at_least)
    if wanted >= len(nodes):
        return nodes
    chosen = set(sorted(nodes, key=lambda node: derive_seed(draw, grid.node_name(node)))[:wanted])
    return [node for node in nodes if node in chosen]
