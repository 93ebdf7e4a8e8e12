"""The proximal term: against numbers worked out by hand, and against autograd on loss + term."""

import contextlib
import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

from proxgrid.app.errors import ProxgridError
from proxgrid.clientapp.numpy import ProximalTerm
from proxgrid.clientapp.pytorch import proximal, proximal_term

MU = 0.7
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_CUDA)])
def device(request):
    return request.param


class Net(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        self.quirk = quirk
        self.embed = nn.Embedding(12, 4, sparse=quirk == "sparse")
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        if quirk == "tied":
            self.second.weight = self.first.weight
        if quirk in ("frozen", "thawed"):
            self.first.requires_grad_(False)

    def forward(self, tokens, step):
        if self.quirk == "thawed" and step == 2:
            self.first.requires_grad_(True)
        if self.quirk == "frozen later" and step == 2:
            self.first.requires_grad_(False)
        x = self.first(self.embed(tokens)).tanh()
        if self.quirk != "unused" or step % 3 == 1:
            x = self.second(x).tanh()
        return self.head(x)


def plain(model, optimizer, loss):
    for step in range(5):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


def keeping_grads(model, optimizer, loss):
    for step in range(5):
        loss(step).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def accumulating(model, optimizer, loss):
    for step in range(4):
        optimizer.zero_grad()
        for part in range(3):
            (loss(3 * step + part) / 3).backward()
        optimizer.step()


def by_closure(model, optimizer, loss, keyword=False):
    def closure(step):
        optimizer.zero_grad()
        value = loss(step)
        value.backward()
        return value.detach()

    for step in range(3):
        this = partial(closure, step)
        optimizer.step(closure=this) if keyword else optimizer.step(this)


def scaled(model, optimizer, loss, unscale=False):
    scaler = torch.amp.GradScaler(model.head.weight.device.type, init_scale=1024, growth_interval=2)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(loss(step) * (math.inf if step == 3 else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2048, "the scale should have grown twice and fallen once"


def fit(method, make_optimizer, loop, device, quirk=None, dtype=torch.float64, mu=MU, sign=1):
    """All the weights after `loop`, with the term applied by `method`."""
    torch.manual_seed(0)
    model = Net(quirk).to(device, dtype)
    tokens, labels = torch.randint(12, (12, 5)).to(device), torch.randint(3, (12, 5)).to(device)
    optimizer = make_optimizer(list(model.parameters()))
    start = [(p, p.detach().clone()) for p in model.parameters()]
    term = proximal_term(model)

    def loss(step):
        value = cross_entropy(model(tokens[step], step), labels[step])
        if method == "autograd":
            value = value + mu / 2 * sum(((p - anchor) ** 2).sum() for p, anchor in start)
        if method == "proximal_term":
            value = value + mu / 2 * term()
        return sign * value

    with proximal(optimizer, mu) if method == "proximal" else contextlib.nullcontext():
        loop(model, optimizer, loss)
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_like_autograd(*args, tolerance=1e-11, **kwargs):
    wanted = fit("autograd", *args, **kwargs)
    assert (fit("autograd", *args, **kwargs, mu=0) - wanted).abs().max() > 1e-3, (
        "the term must matter"
    )
    for method in ("proximal", "proximal_term"):
        torch.testing.assert_close(fit(method, *args, **kwargs), wanted, rtol=0, atol=tolerance)


def grouped(parameters):
    groups = [{"params": parameters[:3], "lr": 0.3}, {"params": parameters[3:], "momentum": 0.9}]
    return optim.SGD(groups, lr=0.1, weight_decay=0.01)


SGD = partial(optim.SGD, lr=0.2)
ADAM = partial(optim.Adam, lr=0.05)
OPTIMIZERS = {
    "sgd": SGD,
    "momentum": partial(SGD, momentum=0.9),
    "weight decay": partial(SGD, weight_decay=0.1),
    "nesterov foreach": partial(SGD, momentum=0.9, nesterov=True, foreach=True),
    "groups": grouped,
    "adam": ADAM,
    "fused adam": partial(ADAM, fused=True),
    "adamw": partial(optim.AdamW, lr=0.05, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, lr=0.02),
    "adagrad": partial(optim.Adagrad, lr=0.1),
}


def parameter(values, device="cpu", dtype=torch.float64):
    return nn.Parameter(torch.tensor(values, dtype=dtype, device=device))


@pytest.mark.parametrize("drifts", [[[3.0, 4.0]], [[3.0], [4.0]]])
def test_the_gradient_gains_mu_times_the_drift(drifts, device):
    model = nn.ParameterList(parameter([1.0] * len(drift), device) for drift in drifts)
    optimizer, term = optim.SGD(model.parameters(), lr=0), proximal_term(model)
    with proximal(optimizer, 0.1):
        for p, drift in zip(model, drifts, strict=True):
            p.data += torch.tensor(drift, device=device)
            p.grad = torch.ones_like(p)
        optimizer.step()
    assert torch.cat([p.grad for p in model]).tolist() == pytest.approx([1.3, 1.4])
    assert term().item() == 25


@pytest.mark.parametrize(("mu", "wanted"), [(1, 0.18), (0, 0.19)])
def test_two_steps(mu, wanted, device):
    w = parameter(0.0, device)
    optimizer = optim.SGD([w], lr=0.1)
    with proximal(optimizer, mu):
        for _ in range(2):
            optimizer.zero_grad()
            ((w - 1) ** 2 / 2).backward()
            optimizer.step()
    assert w.item() == pytest.approx(wanted, abs=1e-15)


@pytest.mark.parametrize("quirk", [None, "frozen", "thawed", "frozen later", "tied", "unused"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_models(name, quirk, device):
    assert_like_autograd(OPTIMIZERS[name], plain, device, quirk)


@pytest.mark.parametrize("loop", [plain, keeping_grads, accumulating, by_closure])
@pytest.mark.parametrize("quirk", ["unused", "sparse"])
@pytest.mark.parametrize("name", ["momentum", "adam", "adagrad"])
def test_loops(name, quirk, loop, device):
    assert_like_autograd(OPTIMIZERS[name], loop, device, quirk)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [OPTIMIZERS["momentum"], ADAM], ids=["sgd", "adam"])
def test_grad_scaler(make, fused, unscale, device):
    make, loop = partial(make, fused=fused), partial(scaled, unscale=unscale)
    assert_like_autograd(make, loop, device, dtype=torch.float32, tolerance=1e-5)


@pytest.mark.parametrize("keyword", [False, True])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(search, keyword, device):
    make = partial(optim.LBFGS, lr=0.5, max_iter=4, line_search_fn=search)
    assert_like_autograd(make, partial(by_closure, keyword=keyword), device, tolerance=1e-9)


def test_maximizing_still_pulls_towards_the_anchor(device):
    assert_like_autograd(partial(SGD, maximize=True), plain, device, sign=-1)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_gets_the_term_once(device):
    assert_like_autograd(lambda ps: SGD([*ps, ps[1]], foreach=False), plain, device)


class Subclass(optim.SGD):
    fail = False

    def step(self, closure=None):
        if self.fail:
            raise MemoryError
        return super().step(closure)


@pytest.mark.parametrize("loop", [plain, by_closure])
def test_a_subclass_that_calls_super_gets_the_term_once(loop, device):
    SGD([parameter(0.0)])  # only now does torch wrap the base class's step
    assert_like_autograd(partial(Subclass, lr=0.2), loop, device)


def test_a_step_that_raises_does_not_end_the_term(device):
    def loop(model, optimizer, loss):
        optimizer.fail = True
        with pytest.raises(MemoryError):
            optimizer.step()
        optimizer.fail = False
        plain(model, optimizer, loss)

    assert_like_autograd(partial(Subclass, lr=0.2), loop, device)


def test_a_scheduler_and_reloaded_state(device):
    def loop(model, optimizer, loss):
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        plain(model, optimizer, loss)
        scheduler.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        plain(model, optimizer, loss)

    assert_like_autograd(ADAM, loop, device)


@pytest.mark.parametrize("groups", [1, 2])
def test_gradients_that_share_memory(groups, device):
    a, b = parameter([[0.0]], device), parameter([[0.0]], device)
    optimizer = optim.SGD([a, b] if groups == 1 else [{"params": [a]}, {"params": [b]}], lr=0)
    with proximal(optimizer, 1):
        a.data += 3
        b.data += 4
        (10 * (a.view(1) + b.view(1))).sum().backward()
        optimizer.step()
    assert (a.grad.item(), b.grad.item()) == (13, 14)


def test_complex_parameters(device):
    model = nn.ParameterList([parameter([1j], device, torch.complex128)])
    optimizer, term = optim.SGD(model.parameters(), lr=0), proximal_term(model)
    with proximal(optimizer, 0.5):
        model[0].data += 3 + 4j
        optimizer.step()
    assert term().item() == 25
    assert model[0].grad.item() == 1.5 + 2j == torch.autograd.grad(term() / 4, model[0])[0].item()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_second_derivatives_see_the_term(device):
    class Newton(optim.Optimizer):
        def step(self):
            w.data = w.data - w.grad.data / torch.autograd.grad(w.grad, w)[0]

    w = parameter(0.0, device)
    optimizer = Newton([w], {})
    with proximal(optimizer, 3):
        ((w - 1) ** 2 / 2).backward(create_graph=True)
        optimizer.step()
    assert w.item() == 0.25


def test_the_term_comes_after_clipping_and_ends_with_the_block():
    w = parameter(0.0)
    optimizer = optim.SGD([w], lr=0)
    with pytest.raises(ZeroDivisionError), proximal(optimizer, 1):
        w.data += 5
        (100 * w).backward()
        nn.utils.clip_grad_value_([w], 1)
        optimizer.step()
        raise ZeroDivisionError
    optimizer.step()
    assert w.grad.item() == 6
    with proximal(optimizer, 1):
        w.data += 2
        optimizer.step()
    assert w.grad.item() == 8


@pytest.mark.parametrize("quirk", [None, "unused"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_mu_0_changes_no_bit(name, quirk, device):
    run = partial(fit, make_optimizer=OPTIMIZERS[name], loop=plain, device=device, quirk=quirk)
    assert torch.equal(run("proximal", mu=0).view(torch.int64), run("no term").view(torch.int64))


def test_the_value_does_not_overflow_half_precision(device):
    model = nn.ParameterList([parameter([0.0], device, torch.float16)])
    term = proximal_term(model)
    model[0].data += 300
    assert term().item() == 90000
    assert ProximalTerm([np.zeros(1, "float16")], 2).value([np.full(1, 300, "float16")]) == 90000


@pytest.mark.parametrize("mu", [-0.1, math.nan, math.inf, "0.1", None, True, [0.1]])
def test_bad_mu(mu):
    refused = partial(pytest.raises, (TypeError, ValueError), match="mu must be a number from 0")
    with refused(), proximal(SGD([parameter(0.0)]), mu):
        pass
    with refused():
        ProximalTerm([np.zeros(1)], mu)


def test_refused_on_entry():
    class Wrapper(optim.Optimizer):
        def __init__(self):
            pass

    model = nn.Linear(1, 1)
    optimizer = SGD(model.parameters())
    with pytest.raises(TypeError, match="not Linear"), proximal(model, 1):
        pass
    with pytest.raises(TypeError, match="not SGD"):
        proximal_term(optimizer)
    with pytest.raises(ProxgridError, match="use Adam"):
        fit("proximal", optim.SparseAdam, plain, "cpu", "sparse")
    with pytest.raises(ProxgridError, match="Wrapper has no step hooks"), proximal(Wrapper(), 1):
        pass
    with (
        proximal(optimizer, 1),
        pytest.raises(ProxgridError, match="twice"),
        proximal(optimizer, 1),
    ):
        pass


def test_a_parameter_without_an_anchor_is_refused():
    frozen = parameter(0.0).requires_grad_(False)
    optimizer = SGD([frozen])
    with proximal(optimizer, 1), pytest.raises(ProxgridError, match="changed while frozen"):
        frozen.add_(1).requires_grad_(True)
        optimizer.step()
    with proximal(optimizer, 1), pytest.raises(ProxgridError, match=r"shape \(2,\) was added"):
        optimizer.add_param_group({"params": [parameter([0.0, 0.0])]})
        optimizer.step()


def test_an_optimizer_that_would_miss_the_term_is_refused():
    class Odd(optim.Optimizer):
        def step(self, closure=None, grad_scaler=None):
            pass

    optimizer = Odd([parameter(0.0)], {})
    with proximal(optimizer, 1):
        with pytest.raises(ProxgridError, match="never called its closure"):
            optimizer.step(lambda: 0.0)
        with pytest.raises(ProxgridError, match="unscales its own gradients"):
            optimizer.step(grad_scaler=torch.amp.GradScaler("cpu"))


def test_scaled_float16_parameters_are_refused(device):
    with pytest.raises(ProxgridError, match="float16"):
        fit("proximal", partial(ADAM, fused=True), scaled, device, dtype=torch.float16)


def test_numpy_term_is_anchored_on_a_copy():
    weights = [np.ones(1, "float32"), np.array(1.0)]
    term = ProximalTerm(weights, np.float64(0.1))
    weights[0] += 3
    weights[1] += 4
    first, second = term.gradient(weights)
    assert (first.item(), second.item()) == pytest.approx((0.3, 0.4))
    assert first.dtype == "float32"
    assert term.value(weights) == pytest.approx(1.25)


@pytest.mark.parametrize(("mu", "wanted"), [(1, 0.18), (0, 0.19)])
def test_numpy_two_steps(mu, wanted):
    w = np.zeros(1)
    term = ProximalTerm([w], mu)
    for _ in range(2):
        w -= 0.1 * (w - 1 + term.gradient([w])[0])
    assert w.item() == pytest.approx(wanted, abs=1e-15)


def test_numpy_refusals():
    with pytest.raises(TypeError, match=r"pass \[w\]"):
        ProximalTerm(np.zeros((2, 2)), 1)
    with pytest.raises(TypeError, match="not uint8"):
        ProximalTerm([np.zeros(2, "uint8")], 1)
    with pytest.raises(ValueError, match=r"\[\(3,\)\], not \[\(1,\)\]"):
        ProximalTerm([np.zeros(3)], 1).gradient([np.zeros(1)])
