"""The hosts of `proxgrid run --ray`. Ray starts and places them; no model passes through it."""

import contextlib
import logging
import math
import os
import queue
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from proxgrid.app.errors import ProxgridError
from proxgrid.cli.launcher import Plan, local_host
from proxgrid.wire.address import parse_address

log = logging.getLogger("proxgrid")

RAY_PORT = 6379
DIAL_SECONDS = STOP_SECONDS = 10

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what keeps Ray on any system from replacing a loopback address by
    # the one that it finds with a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # What is not a Ray head would otherwise be tried for minutes, with a warning each time.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "10",
    # Ray would print an error of its own before ours about a lack of room.
    "RAY_SCHEDULER_EVENTS": "0",
}


@dataclass(frozen=True)
class Request:
    address: str
    cpus: float
    gpus: float
    wait: float
    """Seconds for Ray to find room."""

    def __post_init__(self) -> None:
        if not math.isfinite(self.cpus + self.gpus + self.wait):
            raise ProxgridError("--ray-cpus, --ray-gpus and --ray-wait must be finite numbers")
        for option, share in (("--ray-cpus", self.cpus), ("--ray-gpus", self.gpus)):
            if 0 < share < 0.01 or (share > 1 and share % 1):
                raise ProxgridError(
                    f"{option} takes a whole number, or a fraction from 0.01 to 1, not {share:g}"
                )


class Host:
    """The Ray actor. Its nodes run in a child process, which inherits the GPUs that Ray gave it."""

    def __init__(self) -> None:
        self._endings: queue.SimpleQueue[str] = queue.SimpleQueue()

    def serve(self, plan: Plan) -> str:
        """Returns why it failed, or nothing once it is stopped and has cleaned up."""
        if reason := _unreachable(plan.address):
            return f"it cannot reach the server at {plan.address}: {reason}; check any firewall"
        with (
            tempfile.TemporaryDirectory(prefix="proxgrid-") as state,
            local_host(replace(plan, state=state), lambda error: self._endings.put(str(error))),
        ):
            return self._endings.get()

    def stop(self) -> None:
        self._endings.put("")


@contextlib.contextmanager
def connected(address: str) -> Iterator[str]:
    """Joins the cluster, and gives the IP address by which its machines know this one."""
    head = _head(address)
    for name, value in RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        import ray
    except ImportError:
        raise ProxgridError("--ray needs Ray: pip install 'proxgrid[ray]'") from None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(head, logging_level=logging.CRITICAL)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise ProxgridError(
                f"cannot join a Ray cluster at {head}: {_gist(error.__cause__ or error)}\n"
                f"--ray takes the address that `ray start --head` prints, and must be used on a "
                f"machine of that cluster"
            ) from None
        # Ray's own handler would exit without leaving the run ready to resume.
        signal.signal(signal.SIGTERM, on_sigterm)
        here = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        yield f"[{here}]" if ":" in here else here
    finally:
        ray.shutdown()


@contextlib.contextmanager
def ray_hosts(
    request: Request, plan: Plan, on_failure: Callable[[ProxgridError], object]
) -> Iterator[None]:
    """One host for each of the plan's workers. Ray frees their resources when the driver leaves."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    actor: Any = ray.remote(Host).options(
        num_cpus=request.cpus,
        num_gpus=request.gpus,
        max_concurrency=2,
        scheduling_strategy=PlacementGroupSchedulingStrategy(_reserve(request, plan.workers)),
    )
    hosts = [actor.remote() for _ in range(plan.workers)]
    nodes = list(plan.nodes.items())
    shares = [dict(nodes[i :: plan.workers]) for i in range(plan.workers)]
    serving = [
        host.serve.remote(replace(plan, nodes=share, workers=1))
        for host, share in zip(hosts, shares, strict=True)
    ]

    def report() -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            [ended], _ = ray.wait(serving)
            try:
                failure = ray.get(ended)
            except ray.exceptions.RayError as error:
                failure = _gist(error)
            if failure:
                first, *others = shares[serving.index(ended)]
                whose = first + f" and {len(others)} more" * bool(others)
                on_failure(ProxgridError(f"the Ray host of {whose} died: {failure}"))

    watcher = threading.Thread(target=report, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        for host in hosts:
            host.stop.remote()
        # Killing a host at once would leave its folder behind.
        ray.wait(serving, num_returns=len(serving), timeout=STOP_SECONDS)
        for host in hosts:
            ray.kill(host)
        watcher.join(STOP_SECONDS)


def _reserve(request: Request, count: int) -> Any:
    """Room for all the hosts or for none, since a run cannot start with some of its nodes."""
    import ray

    bundle = {"CPU": request.cpus, "GPU": request.gpus}
    group = ray.util.placement_group([bundle] * count, strategy="SPREAD")
    if group.wait(min(request.wait, 3)):
        return group
    if request.wait > 3:
        log.info("Waiting up to %g s for room on the Ray cluster", request.wait)
        if group.wait(request.wait - 3):
            return group
    free, total = ray.available_resources(), ray.cluster_resources()
    has = " and ".join(f"{free.get(x, 0):g} of {total.get(x, 0):g} {x}s" for x in bundle)
    raise ProxgridError(
        f"the Ray cluster has no room for {count} × ({request.cpus:g} CPUs and {request.gpus:g} "
        f"GPUs on one machine): {has} are free; lower --workers, --ray-cpus or --ray-gpus, or "
        f"raise --ray-wait if the cluster is busy or can grow"
    )


def _head(address: str) -> str:
    if address == "auto":
        return address
    try:
        if "://" in address:
            raise ValueError
        head = "{}:{}".format(*parse_address(address, "127.0.0.1", RAY_PORT))
    except ValueError:
        raise ProxgridError(
            f"--ray takes the head's HOST:PORT, such as head:{RAY_PORT}, or auto, not {address!r}"
        ) from None
    if reason := _unreachable(head):
        raise ProxgridError(
            f"no Ray cluster answers at {head}: {reason}; "
            f"--ray takes the address that `ray start --head` prints"
        )
    return head


def _unreachable(address: str) -> str:
    host, port = parse_address(address, "")
    try:
        socket.create_connection((host.strip("[]"), port), DIAL_SECONDS).close()
    except (OSError, UnicodeError) as error:
        return str(error)
    return ""


def _gist(error: BaseException) -> str:
    """Ray's errors begin with identifiers and tracebacks, and may end with a page of advice."""
    return str(error).strip().rpartition("\n")[2].partition(" Worker exit type")[0].strip()
