"""Where a model computes."""

import itertools

import torch
from torch import nn
from torch.optim import Optimizer

Device = torch.device | str | None


def place(model: nn.Module, device: Device, optimizer: Optimizer | None = None) -> torch.device:
    """Move the model and its optimizer's state to `device`, or else to the best one there is.

    A model that is on an accelerator already stays where it is, unless `device` is given.
    """
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    before = [tensor.device for tensor in tensors]
    if device is None:
        if any(place.type != "cpu" for place in before):
            return before[0]
        device = _best(double=any(tensor.dtype == torch.float64 for tensor in tensors))
    model.to(device)
    if optimizer is not None and optimizer.state and next(model.parameters()).device != before[0]:
        # Loading puts each piece of state where its parameter is.
        optimizer.load_state_dict(optimizer.state_dict())
    return torch.device(device)


def _best(*, double: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    # MPS has no float64.
    return "mps" if torch.backends.mps.is_available() and not double else "cpu"
