"""Only the server needs the hub: the nodes get the backbone with their first task."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from finetune.model import Net
from proxgrid.app import ArrayRecord, Context
from proxgrid.serverapp import Grid, ServerApp
from proxgrid.serverapp.strategy import FedProx

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = Net()
    model.backbone.load_state_dict({k: x for k, x in weights.items() if not k.startswith("fc.")})
    strategy = FedProx(proximal_mu=float(context.run_config["mu"]))
    strategy.start(grid, ArrayRecord(model.state_dict()), int(context.run_config["rounds"]))
