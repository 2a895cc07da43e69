"""What libraries keep for a whole process, and can change an answer. Nothing here imports torch."""

import random
import secrets
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class TorchSettings:
    """The defaults are those of a new process."""

    dtype: str = "float32"
    matmul_precision: str = "highest"
    deterministic: bool = False

    @classmethod
    def current(cls) -> Self:
        if not (torch := sys.modules.get("torch")):
            return cls()
        return cls(
            dtype=str(torch.get_default_dtype()).removeprefix("torch."),
            matmul_precision=_matmul_precision(torch),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    def apply(self) -> None:
        """Sets only what differs, since some setters import much of torch."""
        if not (torch := sys.modules.get("torch")):
            return
        current = self.current()
        if self.dtype != current.dtype:
            torch.set_default_dtype(getattr(torch, self.dtype))
        if self.matmul_precision != current.matmul_precision:
            torch.set_float32_matmul_precision(self.matmul_precision)
        if self.deterministic != current.deterministic:
            torch.use_deterministic_algorithms(self.deterministic)


def _matmul_precision(torch: Any) -> str:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # the program has set it for single backends, and no one word describes that
        return TorchSettings.matmul_precision


@dataclass(frozen=True)
class Generators:
    """The states of the global random generators."""

    python: Any
    numpy: Any
    torch: Any  # None if torch had not been imported

    @classmethod
    def fresh(cls) -> Self:
        return cls(random.Random().getstate(), np.random.RandomState().get_state(), None)

    @classmethod
    def current(cls) -> Self:
        torch = sys.modules.get("torch")
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None)

    def apply(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        if not (torch := sys.modules.get("torch")):
            return
        if self.torch is None:
            torch.default_generator.manual_seed(secrets.randbits(63))
        else:
            torch.set_rng_state(self.torch)
