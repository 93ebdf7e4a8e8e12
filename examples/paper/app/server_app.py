"""FedProx in which some of each round's devices are made stragglers."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from synthetic import DEVICES, SHAPE, STRAGGLERS, Data, accuracy, load_data, loss

from proxgrid.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from proxgrid.serverapp import Grid, ServerApp
from proxgrid.serverapp.strategy import FedProx

PER_ROUND = 10

app = ServerApp()


@dataclass(eq=False, kw_only=True)
class Straggling(FedProx):
    epochs: int
    stragglers: int
    drop: bool

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        rng = np.random.default_rng([self.seed, STRAGGLERS, server_round])
        late = rng.permutation(len(messages)) < self.stragglers
        work = np.where(late, rng.integers(1, self.epochs, len(messages)), self.epochs)
        for message, epochs, is_late in zip(messages, work, late, strict=True):
            # Work that would be thrown away is not asked for.
            if not (is_late and self.drop):
                message.content["config"]["epochs"] = int(epochs)
                yield message


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    seed = int(config["seed"])
    devices = [load_data(seed, device, bool(config["iid"])) for device in range(DEVICES)]
    train, test = (
        Data(np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts]))
        for parts in zip(*devices, strict=True)
    )

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        [w] = arrays.to_numpy_ndarrays()
        return MetricRecord({"loss": loss(w, train), "accuracy": accuracy(w, test)})

    strategy = Straggling(
        fraction_train=PER_ROUND / DEVICES,
        min_train_nodes=PER_ROUND,
        fraction_evaluate=0,
        proximal_mu=float(config["mu"]),
        seed=seed,
        epochs=int(config["epochs"]),
        stragglers=int(config["stragglers"]),
        drop=bool(config["drop"]),
    )
    model = ArrayRecord([np.zeros(SHAPE)])
    strategy.start(grid, model, int(config["rounds"]), evaluate_fn=evaluate)
