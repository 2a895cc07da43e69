"""Bounds what all open requests hold together."""

from dataclasses import dataclass

from disagg_transfer.config.values import format_size
from disagg_transfer.errors import Overloaded


@dataclass
class Memory:
    limit_bytes: int
    held_bytes: int = 0


@dataclass
class Share:
    """One request's part of the memory. A request that is alone always fits."""

    memory: Memory
    held_bytes: int = 0

    def take(self, size: int) -> None:
        memory = self.memory
        is_alone = memory.held_bytes == self.held_bytes
        if size > 0 and memory.held_bytes + size > memory.limit_bytes and not is_alone:
            raise Overloaded(f"open requests fill http.max_held ({format_size(memory.limit_bytes)})")
        memory.held_bytes += size
        self.held_bytes += size

    def give_back(self, size: int) -> None:
        self.take(-size)

    def resize(self, size: int) -> None:
        self.take(size - self.held_bytes)
