"""What the server does: rounds of FedProx, and a test of the model after each."""

from myapp.task import Net, load_test_data
from proxgrid.app import ArrayRecord, Context, MetricRecord
from proxgrid.clientapp.pytorch import measure
from proxgrid.serverapp import Grid, ServerApp
from proxgrid.serverapp.strategy import FedProx

app = ServerApp()


def test(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    """The loss and accuracy on images that no node has."""
    model = Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    metrics = measure(model, load_test_data())
    return MetricRecord({"loss": metrics["loss"], "accuracy": metrics["accuracy"]})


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
    initial = ArrayRecord(Net().state_dict())
    strategy.start(grid, initial, num_rounds=int(config["rounds"]), evaluate_fn=test)
