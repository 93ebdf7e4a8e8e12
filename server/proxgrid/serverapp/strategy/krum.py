"""Krum (Blanchard et al., arXiv 1703.02757)."""

from dataclasses import dataclass, field

from proxgrid.serverapp.strategy.multikrum import MultiKrum


@dataclass(eq=False)
class Krum(MultiKrum):
    """The next model is the one reply that is closest to its neighbours."""

    num_nodes_to_select: int = field(default=1, init=False)
