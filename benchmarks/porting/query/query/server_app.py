import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()


@app.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(0.5)

    def asking(action, **config):
        content = RecordDict({"config": ConfigRecord(config)})
        return [
            Message(content=content, message_type=f"query.{action}", dst_node_id=x, group_id=action)
            for x in nodes
        ]

    extents = [x.content["extent"] for x in grid.send_and_receive(asking("extent"), timeout=600)]
    low, high = min(x["low"] for x in extents), max(x["high"] for x in extents)
    edges = np.linspace(low, high, context.run_config["bins"] + 1).tolist()

    pending, replies = set(grid.push_messages(asking("histogram", edges=edges))), []
    while pending:
        time.sleep(0.2)
        for reply in grid.pull_messages(pending):
            pending.remove(reply.metadata.reply_to_message_id)
            replies.append(reply)

    errors = [x.error for x in grid.send_and_receive(asking("rows")) if x.has_error()]
    found = {
        "edges": edges,
        "counts": np.sum([x.content["bins"]["counts"] for x in replies], axis=0).tolist(),
        "all replied": {x.metadata.src_node_id for x in replies} == set(nodes),
        "metadata": [[x.metadata.group_id, x.metadata.message_type] for x in replies],
        "errors": [[x.code, "rows stay on the node" in x.reason] for x in errors],
    }
    Path(context.run_config["output"]).write_text(json.dumps(found))
