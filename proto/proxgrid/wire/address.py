"""HOST:PORT as people type it."""

from urllib.parse import urlsplit

DEFAULT_PORT = 7470


def parse_address(
    text: str, default_host: str, default_port: int = DEFAULT_PORT
) -> tuple[str, int]:
    """Takes HOST:PORT, HOST, :PORT or PORT. An IPv6 host is in brackets, and stays in them."""
    rest = text.strip().rpartition("://")[2].rstrip("/")
    try:
        parts = urlsplit(f"//:{rest}" if rest.isdigit() else f"//{rest}")
        host, port = parts.hostname or default_host, parts.port
        if not rest or parts.path or parts.username or " " in host:
            raise ValueError
    except ValueError:
        raise ValueError(
            f"{text!r} is not HOST:PORT, such as lab1:{default_port} or [::1]:{default_port}"
        ) from None
    return f"[{host}]" if ":" in host else host, default_port if port is None else port
