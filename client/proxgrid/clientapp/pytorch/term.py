"""The proximal term as a part of the loss, for autograd to differentiate."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from proxgrid.app.errors import ProxgridError


class Anchors:
    """The values that some parameters had when this was made.

    A frozen parameter is copied only once it is thawed, so a frozen backbone costs no memory.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        # Holding the parameters keeps their ids from being reused.
        self._versions = {id(p): (p, p._version) for p in parameters}
        self.copies = {
            id(p): p.detach().clone() for p in parameters if p.requires_grad or p.grad is not None
        }

    def of(self, parameter: Tensor) -> Tensor:
        key = id(parameter)
        if key not in self.copies:
            if key not in self._versions or self._versions[key][1] != parameter._version:
                raise ProxgridError(
                    f"a parameter of shape {tuple(parameter.shape)} was added, or changed while "
                    f"frozen, after the proximal term was anchored; load the model and give the "
                    f"optimizer all its parameters first"
                )
            self.copies[key] = parameter.detach().clone()
        return self.copies[key]


def squared_distance(parameters: list[Tensor], anchors: list[Tensor]) -> Tensor:
    squares = []
    for parameter, anchor in zip(parameters, anchors, strict=True):
        drift = parameter - anchor
        if drift.is_complex():
            drift = torch.view_as_real(drift)
        # In half precision, small squares vanish and large sums overflow.
        squares.append(drift.to(torch.promote_types(drift.dtype, torch.float32)).square().sum())
    if not squares:
        return torch.zeros(())
    return torch.stack([square.to(squares[0].device) for square in squares]).sum()


def proximal_term(model: nn.Module) -> Callable[[], Tensor]:
    """A function that gives `‖w − w_t‖²`, where `w_t` is the model as it is now.

    Call this once, after loading the model and moving it to its device, and minimise
    `loss + mu / 2 * term()`. Buffers and frozen parameters are no part of `w`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"proximal_term takes a torch.nn.Module, not {type(model).__name__}")
    anchors = Anchors(list(model.parameters()))

    def term() -> Tensor:
        trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        return squared_distance(trained, [anchors.of(p) for p in trained])

    return term
