"""The dashboard's HTTP server. It answers GET alone, and no path names a file."""

import contextlib
import ipaddress
import json
import socket
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import CollectorRegistry, generate_latest

from proxgrid.app.errors import ProxgridError
from proxgrid.server.watch import page
from proxgrid.server.watch.digest import Digest
from proxgrid.server.watch.prometheus import RunCollector

LINGER_SECONDS = 2.0
"""How long a page that is open has to fetch the end of the run. It asks every second."""


class Dashboard(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # There it would share a port that is in use.
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        super().__init__((host.strip("[]"), port), _Handler)
        self.host = host
        self._page = page.html()
        self._digest: Digest | None = None
        self._lock = threading.Lock()
        self._last_viewed = -LINGER_SECONDS
        self._end_seen = threading.Event()

    def follow(self, run_folder: Path) -> None:
        self._digest = Digest(run_folder)

    def update(self, deadline: float) -> None:
        """In small bites, so that requests are answered while a long history is read."""
        while self._digest and time.monotonic() < deadline:
            with self._lock:
                if not self._digest.update(20):
                    return

    def linger(self) -> None:
        if time.monotonic() - self._last_viewed < LINGER_SECONDS:
            self._end_seen.wait(LINGER_SECONDS)

    def answer(self, path: str, query: dict[str, str]) -> tuple[str, bytes, bool] | None:
        """The type, the body, and whether it tells a page that the run has ended."""
        if path == "/":
            return "text/html", self._page.encode(), False
        self.update(time.monotonic() + 0.5)
        with self._lock:
            digest = self._digest
            if path == "/metrics":
                registry = CollectorRegistry()
                registry.register(RunCollector(digest))
                return "text/plain; version=0.0.4", generate_latest(registry), False
            if path == "/data":
                self._last_viewed = time.monotonic()
                data = page.dashboard_data(digest, query.get("node")) if digest else {"runs": []}
                ended = any(run["status"] != "running" for run in data["runs"])
                return "application/json", json.dumps(data).encode(), ended
            if path == "/round" and digest and (tasks := page.round_data(digest, int(query["x"]))):
                return "application/json", json.dumps(tasks).encode(), False
        return None

    def saw_the_end(self) -> None:
        self._end_seen.set()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A browser may leave at any time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 10

    def do_GET(self) -> None:
        if not _is_ours(self.headers["Host"], self.server.host):
            return self.send_error(403, "Use localhost or the address itself")
        try:
            url = urlsplit(self.path)
            answer = self.server.answer(url.path, dict(parse_qsl(url.query)))
        except (KeyError, ValueError):
            return self.send_error(400)
        except ProxgridError:
            return self.send_error(503, "The run's folder cannot be read")
        if not answer:
            return self.send_error(404)
        kind, body, ended = answer
        self.send_response(200)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)
        if ended:
            self.server.saw_the_end()

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is the server's."""


def _is_ours(header: str | None, own_host: str) -> bool:
    """A site that points its own name at this machine (DNS rebinding) still sends that name."""
    with contextlib.suppress(ValueError):
        host = urlsplit(f"//{header or ''}").hostname or ""
        # A name without a dot, such as localhost or a compose service, is no site's.
        if "." in host and host not in (own_host, socket.gethostname().lower()):
            ipaddress.ip_address(host)
        return True
    return False
