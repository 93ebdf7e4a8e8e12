"""Ready-made bodies for a client app's train and evaluate handlers."""

import inspect
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from proxgrid.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from proxgrid.app.errors import ProxgridError
from proxgrid.app.message import MU_KEY
from proxgrid.clientapp.numpy import checked_mu
from proxgrid.clientapp.pytorch.batches import Loader, batches, extent
from proxgrid.clientapp.pytorch.devices import Device, place
from proxgrid.clientapp.pytorch.step import proximal

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and targets to its mean loss."""


def train(
    message: Message,
    context: Context,
    model: nn.Module,
    loader: Loader,
    optimizer: Optimizer,
    *,
    epochs: int = 1,
    loss: Loss = cross_entropy,
    device: Device = None,
) -> Message:
    """Load the message's model, train it under the message's "proximal-mu", and make the reply.

    Training ends early, after at least one step, if `context.should_stop()`. The reply's metrics
    are "num-examples", which is the size of the data even then, and "loss", the mean over the
    examples that were trained on, without the term.
    """
    if isinstance(epochs, bool) or not isinstance(epochs, int) or epochs < 1:
        raise ValueError(f"epochs must be a whole number from 1 up, not {epochs!r}")
    key = _load(message, model)
    device = place(model, device, optimizer)
    step = _stepper(model, optimizer, loss)
    configs = message.content.config_records.values()
    mu = checked_mu(next((config[MU_KEY] for config in configs if MU_KEY in config), 0.0))
    examples, steps = extent(loader)

    model.train()
    total, seen = torch.zeros((), device=device), 0
    passes = itertools.chain.from_iterable(batches(loader, device) for _ in range(epochs))
    with proximal(optimizer, mu):
        for done, (inputs, targets) in enumerate(passes, 1):
            total = total.add(step(inputs, targets), alpha=len(targets))
            seen += len(targets)
            context.report_progress(done, epochs * steps)
            if context.should_stop():
                break

    # A node that took no step must not pull the mean back towards the model that it was sent.
    metrics = MetricRecord({"num-examples": examples if seen else 0})
    if seen:
        metrics["loss"] = total.item() / seen
    content = RecordDict({key: ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def evaluate(
    message: Message,
    context: Context,
    model: nn.Module,
    loader: Loader,
    *,
    loss: Loss = cross_entropy,
    device: Device = None,
) -> Message:
    """Load the message's model, and reply with the metrics of `measure`.

    If `context.should_stop()`, they cover the batches so far, and "num-examples" counts only those.
    """
    _load(message, model)
    metrics = _measure(model, loader, loss, device, context.should_stop)
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def measure(
    model: nn.Module, loader: Loader, *, loss: Loss = cross_entropy, device: Device = None
) -> MetricRecord:
    """The model's "num-examples", mean "loss" and, if it classifies, "accuracy", in eval mode.

    It classifies if the targets are integers and the outputs have a score for each class along
    dimension 1. Negative targets, such as `cross_entropy`'s -100, do not count towards accuracy.
    """
    return _measure(model, loader, loss, device, lambda: False)


def _measure(
    model: nn.Module, loader: Loader, loss: Loss, device: Device, should_stop: Callable[[], bool]
) -> MetricRecord:
    device = place(model, device)
    model.eval()
    total, seen, right, labelled = 0.0, 0, 0, 0
    with torch.no_grad():
        for inputs, targets in batches(loader, device):
            outputs = model(inputs)
            total += loss(outputs, targets).item() * len(targets)
            seen += len(targets)
            if _classifies(outputs, targets):
                right += int((outputs.argmax(dim=1) == targets).sum())
                labelled += int((targets >= 0).sum())
            if should_stop():
                break
    metrics = MetricRecord({"num-examples": seen})
    if seen:
        metrics["loss"] = total / seen
    if labelled:
        metrics["accuracy"] = right / labelled
    return metrics


def _classifies(outputs: object, targets: Tensor) -> bool:
    return (
        isinstance(outputs, Tensor)
        and not targets.is_floating_point()
        and outputs.shape[:1] + outputs.shape[2:] == targets.shape
        and outputs.ndim > 1
        and outputs.shape[1] > 1
    )


def _load(message: Message, model: nn.Module) -> str:
    """Load the message's arrays into the model, and return the name of their record."""
    records = message.content.array_records
    key = next(iter(records)) if len(records) == 1 else "arrays"
    if key not in records:
        raise ProxgridError(
            f"the message must have one ArrayRecord, or one named 'arrays', not {list(records)}"
        )
    try:
        model.load_state_dict(records[key].to_torch_state_dict())
    except RuntimeError as error:
        raise ProxgridError(f"the server's model does not fit this node's. {error}") from None
    return key


def _stepper(
    model: nn.Module, optimizer: Optimizer, loss: Loss
) -> Callable[[Tensor, Tensor], Tensor]:
    """A function that takes one step on a batch, and gives the batch's loss before that step."""
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if not any(id(p) in stepped for p in model.parameters()):
        raise ProxgridError(
            "the optimizer has none of this model's parameters; make it from model.parameters()"
        )

    def backward(inputs: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        value = loss(model(inputs), targets)
        torch.autograd.backward(value)
        return value.detach()

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        value = backward(inputs, targets)
        optimizer.step()
        return value

    def step_by_closure(inputs: Tensor, targets: Tensor) -> Tensor:
        values = []

        def closure() -> float:
            values.append(backward(inputs, targets))
            return values[-1].item()

        optimizer.step(closure)
        return values[0]

    # LBFGS needs a closure. The others go without, which spares computing the term's value.
    wanted = inspect.signature(type(optimizer).step).parameters.get("closure")
    return step_by_closure if wanted and wanted.default is wanted.empty else step
