"""Which roles feed which. Roles are known by their index in the file, and sources come first."""

from collections.abc import Sequence

import msgspec

from disagg_transfer.config.schema import Config
from disagg_transfer.config.values import canonical, nearest
from disagg_transfer.errors import ConfigError

CLIENT = -1  # as a source or a follower. It is also the last place in a list that has an item for each source
CLIENT_NAME = "@client"


class Role(msgspec.Struct, frozen=True):
    index: int
    name: str
    sources: tuple[int, ...]
    when: tuple[str, ...] = ()


class Graph:
    def __init__(self, roles: Sequence[Role]) -> None:
        self.roles, self.names = list(roles), [role.name for role in roles]
        self.followers = [
            tuple(role.index for role in roles if source in role.sources)
            for source in (*range(len(roles)), CLIENT)
        ]
        self.has_join = any(len(role.sources) > 1 for role in roles)
        self.ancestors: list[set[int]] = [set() for _ in self.followers]  # all that each comes after
        for role in roles:
            self.ancestors[role.index].update(role.sources, *(self.ancestors[each] for each in role.sources))

    @classmethod
    def of(cls, config: Config) -> "Graph":
        graph = cls(
            [
                Role(index, role.name, _sources(config, index), role.when)
                for index, role in enumerate(config.roles)
            ]
        )
        for role in graph.roles[:-1]:
            if not graph.followers[role.index]:
                raise ConfigError(
                    f"role {role.name}: nothing comes after it, and only the last role's output is the "
                    f"result; add {role.name!r} to the `after` of a later role, such as {graph.names[-1]!r}"
                )
        return graph

    def name(self, index: int) -> str:
        return CLIENT_NAME if index == CLIENT else self.names[index]

    def after(self, index: int) -> list[str]:
        return [self.name(source) for source in self.roles[index].sources]


def _sources(config: Config, index: int) -> tuple[int, ...]:
    role, names = config.roles[index], [CLIENT_NAME, *(each.name for each in config.roles)]
    places, sources = [canonical(name) for name in names], list[int]()
    for typed in role.after:
        source = places.index(canonical(typed)) - 1 if canonical(typed) in places else None
        if source is None or source >= index:
            problem = "is no role" if source is None else "is not above it in the file"
            hint = f"the nearest valid source is {nearest(typed, names[: index + 1])!r}"
            raise ConfigError(f"role {role.name}: `after` names {typed!r}, which {problem}; {hint}")
        if source in sources:
            raise ConfigError(f"role {role.name}: `after` names {typed!r} twice")
        sources.append(source)
    return tuple(sources) or (index - 1,)
