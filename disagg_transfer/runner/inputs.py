"""A job's inputs: what each source gave it, opened on first use."""

from collections.abc import Mapping
from time import perf_counter
from types import MappingProxyType
from typing import Any, NoReturn

from disagg_transfer.config.graph import CLIENT, Graph
from disagg_transfer.config.values import nearest
from disagg_transfer.errors import DisaggError, PayloadError
from disagg_transfer.payload.merged import Merged
from disagg_transfer.payload.values import OnPages, Values
from disagg_transfer.runner.mappings import Leased, Parts
from disagg_transfer.wire.local import Lease

Reader = tuple[
    str, int, int, OnPages | None
]  # its device, its rank, how many ranks there are, and its caches


class _Sources(dict[str, Values | list[Values]]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"{name!r} gave nothing, is no source, or writes a stream that has not been read to its end; "
            f"this job has payloads from {', '.join(self) or 'none'}"
        )


class Inputs:
    __slots__ = (
        "_all",
        "_closed",
        "_graph",
        "_late",
        "_merged",
        "_open_s",
        "_sources",
        "_streamed_keys",
        "_unopened",
        "reader",
    )

    def __init__(self, leases: list[Leased], graph: Graph, reader: Reader) -> None:
        self._graph, self.reader, self._open_s = graph, reader, 0.0
        self._unopened: list[tuple[Lease, Parts]] = []
        for leased in leases:  # mapped now, so that a fork finds them whether or not they have been read
            self._unopened.append((leased.lease, leased.to_read()))
        self._all: list[tuple[int, bool, Values]] = []  # with its source, and whether that ran in parts
        self._merged: Values | Merged | None = None
        self._sources: _Sources | None = None
        self._late: dict[str, Values] = {}
        self._streamed_keys: dict[str, set[str]] = {}  # by their writer
        self._closed = False

    @property
    def load_s(self) -> float:
        load_s = self._open_s
        for _, _, values in self._all:
            load_s += values.load_s
        return load_s

    @property
    def sources(self) -> Mapping[str, Any]:
        if not (self._closed and self._late):
            self.merged()
        return MappingProxyType(self._by_source())

    def add_late(self, source: str, values: Values) -> None:
        """A writer's output, which is among the sources but never among the inputs."""
        self._late[source] = values
        if self._sources is not None:
            self._sources[source] = values

    def on_streamed(self, writer: str, values: Values) -> None:
        """Raises if `job.inputs` has answered for one of these keys, which are the writer's after all."""
        self._streamed_keys.setdefault(writer, set()).update(values.keys())
        if isinstance(self._merged, Merged):
            self._merged.refuse_early_answers(values.keys())

    def on_stream_unread(self, writer: str) -> None:
        """Raises if `job.inputs` has answered for a key that the writer may have."""
        if isinstance(self._merged, Merged):
            self._merged.refuse_unchecked_answers(writer)

    def merged(self) -> Values | Merged:
        if self._merged is not None:
            return self._merged
        if self._closed:
            raise DisaggError("these inputs are gone: their job has ended or released them")
        began, opened = perf_counter(), []
        for lease, parts in self._unopened:
            opened.append((lease.source, lease.listed, parts.values(*self.reader)))
        self._all, self._unopened = opened, []
        is_lone = len(opened) == 1 and not lease.listed and not self._graph.has_streams
        self._merged = opened[0][2] if is_lone else self._merge()
        self._open_s = perf_counter() - began
        return self._merged

    def holder(self, key: str, source: str | None) -> Values:
        if source in self._late:
            return self._late[source]
        merged = self.merged()
        if source is None:
            return merged.holder(key) if isinstance(merged, Merged) else merged
        found = self._by_source().get(source)
        if found is None:
            hint = f"the nearest is {nearest(str(source), self._by_source())!r}"
            raise PayloadError(f"this job has no payload from {source!r}; {hint}")
        if isinstance(found, list):
            raise PayloadError(f"role {source} ran in parts; call this on one of job.sources[{source!r}]")
        return found

    def close(self) -> None:
        self._unopened, self._closed = [], True
        for _, _, values in self._all:
            values.close()
        for values in self._late.values():
            values.close()

    def _by_source(self) -> _Sources:
        if self._sources is None:
            self._sources, lists = _Sources(self._late), dict[int, list[Values]]()
            for source, listed, values in self._all:
                if listed:
                    lists.setdefault(source, []).append(values)
                self._sources[self._graph.name(source)] = lists.get(source, values)
        return self._sources

    def _merge(self) -> Merged:
        graph = self._graph
        whole: dict[str, Values] = {}
        in_parts: dict[str, dict[str, None]] = {}  # each one's keys, in order
        for source, listed, values in self._all:
            if listed:
                in_parts.setdefault(graph.name(source), {}).update(dict.fromkeys(values))
            else:
                whole[graph.name(source)] = values
        ancestors = {
            graph.name(source): set(map(graph.name, graph.ancestors[source]))
            for source in range(CLIENT, len(graph.roles))
        }
        return Merged(whole, in_parts, self._streamed_keys, ancestors)
