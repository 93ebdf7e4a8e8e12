"""What the server does: rounds of FedProx."""

from myapp.task import initial_weights
from proxgrid.app import ArrayRecord, Context
from proxgrid.serverapp import Grid, ServerApp
from proxgrid.serverapp.strategy import FedProx

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    min_nodes = int(config["min-nodes"])
    strategy = FedProx(
        proximal_mu=float(config["mu"]),
        min_train_nodes=min_nodes,
        min_evaluate_nodes=min_nodes,
        min_available_nodes=min_nodes,
        wrap_up_at=float(config["wrap-up-at"]),
    )
    strategy.start(grid, ArrayRecord(initial_weights()), num_rounds=int(config["rounds"]))
