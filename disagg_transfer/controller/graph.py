"""Which roles feed which. Roles are known by their index in the file, and sources come first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from disagg_transfer.config import Config

CLIENT = -1  # as a source. It is also the last place in a list that has an item for each source


@dataclass(frozen=True, slots=True)
class Role:
    index: int
    name: str
    sources: tuple[int, ...]


class Graph:
    def __init__(self, sources: dict[str, Sequence[int]]) -> None:
        self.roles = [Role(index, name, tuple(each)) for index, (name, each) in enumerate(sources.items())]
        self.names = list(sources)
        self.followers = [
            tuple(role.index for role in self.roles if source in role.sources)
            for source in (*range(len(self.roles)), CLIENT)
        ]

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls({role.name: [index - 1] for index, role in enumerate(config.roles)})
