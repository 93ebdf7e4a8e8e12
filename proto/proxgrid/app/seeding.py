"""What makes a run repeat: seeds that depend on names and numbers alone."""

import hashlib
import random
import sys

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """32 bits that are the same for these parts in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if the app has imported it, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
