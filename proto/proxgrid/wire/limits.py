"""What a peer may send. Each limit is checked before the memory that it guards is allocated."""

PROTOCOL_VERSION = 1

FRAME_BYTES = 32 << 20
"""Bounds a message without its arrays' values."""
PAYLOAD_BYTES = 1 << 40
ARRAYS = 200_000
KEYS = 200_000
"""Records, metrics and config values, together."""
METRIC_VALUES = 2_000_000
"""In all the lists of a message's metrics, which the history keeps."""
PARTS = 3_000_000
"""Protobuf fields in a frame, a nested message counting as four: more than the above can need."""
DIMENSIONS = 32
NAME_LENGTH = 100
"""Of a node."""
ERROR_LENGTH = 8_000
"""Longer reasons are cut."""


class WireError(Exception):
    """The bytes or the message break a rule of the protocol or a limit."""


def check_node_name(name: str) -> str:
    if not (0 < len(name) <= NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise WireError(
            f"{name[:120]!r} cannot be a node's name: use 1 to {NAME_LENGTH} printable characters, "
            f"with no space at either end"
        )
    return name
