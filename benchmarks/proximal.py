"""What the proximal term adds to a training step: `python benchmarks/proximal.py`.

The methods take turns on one model, in rotating order. A ratio is the median over the turns of a
method's time divided by the plain step's in the same turn, so drift in the machine's speed cancels.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from proxgrid.clientapp.pytorch import proximal, proximal_term

MU = 0.01
METHODS = ("plain", "proximal", "proximal_term")


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet18() -> nn.Module:
    """The usual form for 32 × 32 images, whose stem keeps their size."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        convolution(3, 64, 3, 1),
        nn.ReLU(),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    batch: tuple[int, ...]
    steps: int
    turns: int
    target: float


WORKLOADS = {
    "mlp": Workload(mlp, batch=(32, 64), steps=50, turns=60, target=1.2),
    "resnet18": Workload(resnet18, batch=(32, 3, 32, 32), steps=1, turns=15, target=1.03),
}


def time_methods(workload: Workload, device: str, turns: int) -> dict[str, list[float]]:
    """Each method's seconds per step, in each turn."""
    torch.manual_seed(0)
    model = workload.build().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    inputs = torch.randn(workload.batch, device=device)
    targets = torch.randint(10, workload.batch[:1], device=device)
    term = proximal_term(model)
    steps = workload.steps if device == "cpu" else max(workload.steps, 20)

    def now() -> float:
        if device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def run(method: str) -> float:
        # Anchoring happens once a round and not once a step, so it is not timed.
        with proximal(optimizer, MU) if method == "proximal" else contextlib.nullcontext():
            started = now()
            for _ in range(steps):
                optimizer.zero_grad()
                loss = cross_entropy(model(inputs), targets)
                if method == "proximal_term":
                    loss = loss + MU / 2 * term()
                torch.autograd.backward(loss)
                optimizer.step()
            return (now() - started) / steps

    for method in METHODS:
        run(method)
    times: dict[str, list[float]] = {method: [] for method in METHODS}
    for turn in range(turns):
        first = turn % len(METHODS)
        for method in METHODS[first:] + METHODS[:first]:
            times[method].append(run(method))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, help="default: each")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, help="more turns give steadier ratios")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__} on {options.device}, threads: {options.threads}")
    print("Times a plain step of SGD with momentum, as the median and its quartiles:")
    for name in [options.model] if options.model else WORKLOADS:
        workload = WORKLOADS[name]
        times = time_methods(workload, options.device, max(2, options.turns or workload.turns))
        print(f"{name}: batch {workload.batch}, {statistics.median(times['plain']) * 1e3:.3f} ms")
        for method in METHODS[1:]:
            ratios = [a / b for a, b in zip(times[method], times["plain"], strict=True)]
            low, middle, high = statistics.quantiles(ratios, n=4)
            target = f"  target {workload.target}" if method == "proximal" else ""
            print(f"  {method:14}{middle:.3f}  ({low:.3f} to {high:.3f}){target}")


if __name__ == "__main__":
    main()
