"""The proximal term as a part of the optimizer's step, which is cheaper than autograd.

The rule: the optimizer sees the gradients, and from a closure the value, that autograd would give
it for `loss + mu/2 · ‖w − w_t‖²`. Where that cannot be arranged, the step is refused.
"""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from proxgrid.app.errors import ProxgridError
from proxgrid.clientapp.numpy import checked_mu
from proxgrid.clientapp.pytorch.term import Anchors, squared_distance

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

USE_THE_LOSS = "add `mu / 2 * term()` to the loss instead, with `term = proximal_term(model)`"

_in_use: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@contextlib.contextmanager
def proximal(optimizer: Optimizer, mu: float) -> Iterator[None]:
    """Within the block, each `optimizer.step()` first adds `mu · (w − w_t)` to the gradients.

    `w_t` is the optimizer's parameters on entry, so load the model and move it to its device first.
    The term comes after any clipping of the gradients. With mu = 0, nothing is touched.
    """
    mu = checked_mu(mu)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"proximal takes a torch optimizer, not {type(optimizer).__name__}")
    if mu == 0:
        yield
        return
    _check_supported(optimizer)
    hooks = _Hooks(optimizer, mu)
    _in_use.add(optimizer)
    try:
        with (
            optimizer.register_step_pre_hook(hooks.before_step),
            optimizer.register_step_post_hook(hooks.after_step),
        ):
            yield
    finally:
        _in_use.discard(optimizer)


def _check_supported(optimizer: Optimizer) -> None:
    if optimizer in _in_use:
        raise ProxgridError(
            "this optimizer is already in a `with proximal(...)` block, and would get the term "
            "twice; note that the ready-made train loop applies it"
        )
    if isinstance(optimizer, SparseAdam):
        raise ProxgridError(
            "SparseAdam takes only sparse gradients, and the proximal term's is dense; "
            "use Adam, and embeddings with sparse=False"
        )
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        raise ProxgridError(
            f"{type(optimizer).__name__} has no step hooks; pass the optimizer that it wraps, "
            f"or {USE_THE_LOSS}"
        )


class _Hooks:
    def __init__(self, optimizer: Optimizer, mu: float) -> None:
        self._optimizer = optimizer
        self._mu = mu
        self._anchors = Anchors([p for group in optimizer.param_groups for p in group["params"]])
        # torch runs the hooks for each class's `step`, so again in a subclass's `super().step()`.
        self._may_nest = sum("step" in vars(kind) for kind in type(optimizer).__mro__) > 2

    def before_step(
        self, optimizer: Optimizer, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        if self._may_nest and _is_nested(sys._getframe(1), optimizer):
            return None
        if "grad_scaler" in kwargs:
            raise ProxgridError(
                f"{type(optimizer).__name__} unscales its own gradients; {USE_THE_LOSS}"
            )
        # args[0] is the optimizer.
        if len(args) > 1 and callable(args[1]):
            return (args[0], _Closure(args[1], self), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _Closure(kwargs["closure"], self)}
        self.add_gradient()
        return None

    def after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if isinstance(closure, _Closure) and not closure.called:
            raise ProxgridError(
                f"{type(optimizer).__name__}.step never called its closure, so it missed the "
                f"proximal term; call backward() yourself, and then step() without a closure"
            )

    def add_gradient(self) -> None:
        # A GradScaler leaves a fused optimizer to divide the gradients by this.
        scale: Tensor | None = getattr(self._optimizer, "grad_scale", None)
        addresses: set[int] = set()
        # Every gradient must be its parameter's own before any is written to.
        parts = [
            (mu, parameters, anchors, [_own_dense_grad(p, addresses) for p in parameters])
            for mu, parameters, anchors in self._parts()
        ]
        for mu, parameters, anchors, grads in parts:
            # After backward(create_graph=True), second derivatives must see the term too.
            with torch.set_grad_enabled(any(grad.requires_grad for grad in grads)):
                if scale is None and not parameters[0].is_cpu:
                    torch._foreach_add_(grads, torch._foreach_sub(parameters, anchors), alpha=mu)
                    continue
                # On a CPU, one tensor at a time reuses one piece of memory while it is in the
                # cache. For ResNet-18 that is four times as fast as holding all the drifts.
                for grad, parameter, anchor in zip(grads, parameters, anchors, strict=True):
                    drift = parameter - anchor
                    grad.add_(drift if scale is None else _scaled(drift, scale), alpha=mu)

    def add_value(self, loss: Any) -> Any:
        for mu, parameters, anchors in self._parts():
            with torch.no_grad():
                term = mu / 2 * squared_distance(parameters, anchors)
            loss = loss + (term.to(loss.device) if isinstance(loss, Tensor) else term.item())
        return loss

    def _parts(self) -> Iterator[tuple[float, list[Tensor], list[Tensor]]]:
        """For each group: its signed mu, its trained parameters (each once) and their anchors."""
        for group in self._optimizer.param_groups:
            trained = list({id(p): p for p in group["params"] if p.requires_grad}.values())
            if trained:
                # An optimizer that maximises must still be pulled towards the anchor.
                mu = -self._mu if group.get("maximize") else self._mu
                yield mu, trained, [self._anchors.of(p) for p in trained]


@dataclass
class _Closure:
    """Adds the term at each point that the optimizer tries: a line search needs its value too."""

    inner: Callable[..., Any]
    hooks: _Hooks
    called: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        loss = self.inner(*args, **kwargs)
        self.hooks.add_gradient()
        return None if loss is None else self.hooks.add_value(loss)


def _own_dense_grad(parameter: Tensor, addresses: set[int]) -> Tensor:
    """Its gradient, fit to be added to: the term reaches also the weights that the batch did not.

    `addresses` has those of this step's other gradients, and gains this one's.
    """
    grad = parameter.grad
    if grad is None:
        grad = parameter.grad = torch.zeros_like(parameter)
    elif grad.is_sparse:
        grad = parameter.grad = grad.to_dense()
    elif (address := grad.data_ptr()) in addresses:
        # Autograd can hand two parameters views of one tensor, as for `a.view(n) + b.view(n)`.
        grad = parameter.grad = grad.clone()
    else:
        addresses.add(address)
    return grad


def _scaled(drift: Tensor, scale: Tensor) -> Tensor:
    if drift.dtype == torch.float16:
        raise ProxgridError(
            f"on float16 parameters, the scaled proximal term could overflow unseen by the "
            f"GradScaler; keep them in float32 under autocast, or {USE_THE_LOSS}"
        )
    return drift.mul_(scale.to(drift.device))


def _is_nested(step: FrameType, optimizer: Optimizer) -> bool:
    """Whether this frame of torch's wrapper around `step` is within another for this optimizer.

    A depth counter would not do: a step that raises skips the hook that would lower it.
    """
    return any(
        frame is not step and frame.f_code is step.f_code and frame.f_locals["self"] is optimizer
        for frame, _ in traceback.walk_stack(step)
    )
