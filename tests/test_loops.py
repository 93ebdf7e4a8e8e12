"""The ready-made train and evaluate loops."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from proxgrid.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from proxgrid.app.context import TaskControl
from proxgrid.app.errors import ProxgridError
from proxgrid.clientapp.pytorch import evaluate, measure, train

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
ONES = TensorDataset(torch.ones(10, 1), torch.ones(10, 1))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_CUDA)])
def device(request):
    return request.param


class Control(TaskControl):
    def __init__(self, stop_after=math.inf):
        self.stop_after = stop_after
        self.progress = []

    def should_stop(self):
        return len(self.progress) >= self.stop_after

    def report_progress(self, done, asked):
        self.progress.append((done, asked))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ONES[i] for i in range(len(ONES)))


class SizedStream(Stream):
    def __len__(self):
        return len(ONES)


def message(state, mu=None, keys=("arrays", "config")):
    content = RecordDict({keys[0]: ArrayRecord(state)})
    if mu is not None:
        content[keys[1]] = ConfigRecord({"proximal-mu": mu})
    return Message(content, 7, "train")


def half_square(outputs, targets):
    return ((outputs - targets) ** 2).mean() / 2


def fit(
    loader, mu=None, control=None, make=optim.SGD, lr=0.1, keys=("arrays", "config"), **options
):
    """Minimise (w − 1)²/2 from w = 0. Gives w and the metrics."""
    model = nn.Linear(1, 1, bias=False)
    sent = message({"weight": torch.zeros(1, 1)}, mu, keys)
    context, optimizer = Context(control=control or Control()), make(model.parameters(), lr=lr)
    reply = train(sent, context, model, loader, optimizer, loss=half_square, **options)
    assert reply.metadata.src_node_id == 7
    return reply.content[keys[0]]["weight"].numpy().item(), dict(reply.content["metrics"])


@pytest.mark.parametrize(("mu", "wanted"), [(1.0, 0.18), (0.0, 0.19), (None, 0.19)])
def test_two_steps(mu, wanted, device):
    w, metrics = fit(DataLoader(ONES, batch_size=8), mu, device=device)
    assert w == pytest.approx(wanted)
    assert metrics == {"num-examples": 10, "loss": pytest.approx(0.8 * 0.5 + 0.2 * 0.405)}


def test_records_under_other_names():
    assert fit(DataLoader(ONES, 5), 1.0, keys=("model", "settings"))[0] == pytest.approx(0.18)


def test_lbfgs_finds_the_proximal_minimum(device):
    w, metrics = fit(DataLoader(ONES, 10), 3.0, make=optim.LBFGS, lr=1, device=device)
    assert (w, metrics["loss"]) == pytest.approx((0.25, 0.5))


@pytest.mark.parametrize(("stop_after", "steps"), [(0, 1), (3, 3), (math.inf, 6)])
def test_partial_work_keeps_its_full_weight(stop_after, steps):
    control = Control(stop_after)
    w, metrics = fit(DataLoader(ONES, 5), control=control, epochs=3)
    assert control.progress == [(done, 6) for done in range(1, steps + 1)]
    assert w == pytest.approx(1 - 0.9**steps)
    assert metrics["num-examples"] == 10


@pytest.mark.parametrize(
    ("loader", "examples", "steps"),
    [
        (DataLoader(ONES, 4, drop_last=True), 10, 2),
        (DataLoader(ONES, 2, sampler=SubsetRandomSampler([1, 5, 6])), 3, 2),
        (DataLoader(ONES, batch_sampler=[[0, 1], [2]]), 3, 2),
        (DataLoader([ONES[:4], ONES[4:]], batch_size=None), 10, 2),
        (DataLoader(Stream(), 4), 10, 3),
        (DataLoader(SizedStream(), 4), 10, 3),
        ([ONES[:4], ONES[4:7]], 7, 2),
    ],
)
def test_the_size_of_each_kind_of_loader(loader, examples, steps):
    control = Control(stop_after=0)
    assert fit(loader, control=control)[1]["num-examples"] == examples
    assert control.progress == [(1, steps)]


@pytest.mark.parametrize("loader", [[], DataLoader(ONES, 11, drop_last=True)])
def test_no_batches_give_no_weight(loader):
    assert fit(loader, 1.0) == (0, {"num-examples": 0})


@pytest.mark.parametrize("make", [optim.Adam, optim.Adagrad])
def test_a_model_with_batch_norm_matches_a_plain_loop(make, device):
    def build():
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)).double()

    torch.manual_seed(0)
    reference, model = build(), build().eval()
    data = [(torch.randn(6, 3).double(), torch.randint(4, (6,))) for _ in range(3)]
    sent, optimizer = message(reference.state_dict(), 0.5), make(model.parameters(), lr=0.1)
    reply = train(sent, Context(), model, data, optimizer, epochs=2, device=device)
    assert model[0].weight.device.type == device

    start, optimizer = copy.deepcopy(reference), make(reference.parameters(), lr=0.1)
    for x, y in data * 2:
        optimizer.zero_grad()
        pairs = zip(reference.parameters(), start.parameters(), strict=True)
        term = sum(((p - anchor.detach()) ** 2).sum() for p, anchor in pairs)
        (cross_entropy(reference(x), y) + 0.25 * term).backward()
        optimizer.step()
    found = reply.content["arrays"].to_torch_state_dict()
    torch.testing.assert_close(found, reference.state_dict(), rtol=0, atol=1e-10)


def test_the_best_device_is_chosen():
    model = nn.Linear(1, 1).double()
    measure(model, [])
    assert model.weight.device.type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("stop_after", "wanted"),
    [
        (math.inf, {"num-examples": 3, "loss": math.log(64 / 9) / 3, "accuracy": 2 / 3}),
        (0, {"num-examples": 2, "loss": math.log(4 / 3), "accuracy": 1}),
    ],
)
def test_evaluate(stop_after, wanted, device):
    # Class 0 has probability 3/4, provided that the model is loaded and dropout is off.
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Dropout(1))
    sent = message({"0.weight": torch.tensor([[math.log(3)], [0]])})
    loader = DataLoader(TensorDataset(torch.ones(3, 1), torch.tensor([0, 0, 1])), 2)
    reply = evaluate(sent, Context(control=Control(stop_after)), model, loader, device=device)
    assert list(reply.content) == ["metrics"]
    assert dict(reply.content["metrics"]) == pytest.approx(wanted)


def test_accuracy_is_for_classifiers_and_skips_ignored_targets(device):
    model = nn.Identity()
    regression = measure(model, [(torch.zeros(2, 1), torch.ones(2, 1))], loss=half_square)
    assert dict(regression) == {"num-examples": 2, "loss": 0.5}
    scores, targets = torch.tensor([[[1.0, 1, 1], [0, 0, 0]]]), torch.tensor([[0, 1, -100]])
    assert measure(model, [(scores, targets)], device=device)["accuracy"] == 0.5
    assert dict(measure(model, [])) == {"num-examples": 0}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"loader": [{"x": 1}]}, r"\(inputs, targets\).* not dict"),
        ({"loader": [(torch.ones(2, 1), "a")]}, r"not \(\(2, 1\), str\)"),
        ({"loader": iter([ONES[:2]])}, "only once"),
        ({"epochs": 0}, "epochs must be"),
        ({"mu": "1"}, "mu must be"),
        ({"make": lambda _, lr: optim.SGD(nn.Linear(1, 1).parameters())}, "none of this model's"),
    ],
)
def test_mistakes_are_named(options, error):
    with pytest.raises((ProxgridError, TypeError, ValueError), match=error):
        fit(**{"loader": [ONES[:2]], **options})


def test_a_message_that_does_not_fit():
    model = nn.Linear(1, 1)
    with pytest.raises(ProxgridError, match=r"(?s)does not fit.*Missing key.*bias"):
        evaluate(message({"weight": torch.zeros(1, 1)}), Context(), model, [])
    with pytest.raises(ProxgridError, match="must have one ArrayRecord"):
        evaluate(Message(RecordDict(), 7, "evaluate"), Context(), model, [])
