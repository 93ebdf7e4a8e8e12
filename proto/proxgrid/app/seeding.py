"""What makes a run repeat: seeds that depend on names and numbers alone."""

import hashlib
import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """32 bits that are the same for these parts in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch; torch's when it is imported."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        return
    _torch_seeder.seed = seed
    if _torch_seeder not in sys.meta_path:
        sys.meta_path.insert(0, _torch_seeder)


class _TorchSeeder:
    """An import hook: a model built while the app's module loads must repeat too."""

    seed = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SeedingLoader(spec.loader.name, spec.loader.path)
        return spec


class _SeedingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.manual_seed(_torch_seeder.seed)


_torch_seeder = _TorchSeeder()
