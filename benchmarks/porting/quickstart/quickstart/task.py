import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_model():
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))


def load_data(partition):
    generator = torch.Generator().manual_seed(partition)
    x = torch.randn(48 + 32 * partition, 4, generator=generator) + partition / 2
    return DataLoader(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), batch_size=16)


def fit(model, loader, epochs, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    losses = []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.no_grad()
def score(model, loader):
    x, y = loader.dataset.tensors
    scores = model.eval()(x)
    loss = nn.functional.cross_entropy(scores, y).item()
    return {"loss": loss, "accuracy": (scores.argmax(1) == y).sum().item() / len(y)}
