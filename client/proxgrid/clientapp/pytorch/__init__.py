"""The proximal term for PyTorch, and ready-made loops that apply it."""

from proxgrid.clientapp.pytorch.loops import evaluate, measure, train
from proxgrid.clientapp.pytorch.step import proximal
from proxgrid.clientapp.pytorch.term import proximal_term

__all__ = ["evaluate", "measure", "proximal", "proximal_term", "train"]
