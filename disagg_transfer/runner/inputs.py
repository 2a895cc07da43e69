"""A job's inputs: what each source gave it, opened on first use."""

from collections.abc import Mapping
from time import perf_counter
from types import MappingProxyType
from typing import Any, NoReturn

from disagg_transfer.config.graph import Graph
from disagg_transfer.config.values import nearest
from disagg_transfer.errors import DisaggError, PayloadError
from disagg_transfer.payload import Values
from disagg_transfer.payload.merged import Merged
from disagg_transfer.runner.mappings import Leased


class _Sources(dict[str, Values | list[Values]]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"{name!r} gave nothing or is no source; this job has payloads from {', '.join(self)}")


class Inputs:
    def __init__(self, leases: list[Leased], graph: Graph, device: str, rank: int, ranks: int) -> None:
        self._graph, self._reader = graph, (device, rank, ranks)
        # Mapped now, so that a fork finds them whether or not they have been read.
        self._unopened = [(leased.lease, leased.to_read()) for leased in leases]
        self._sources = _Sources()
        self._all: list[Values] = []
        self._merged: Values | Merged | None = None
        self._open_s = 0.0

    @property
    def load_s(self) -> float:
        load_s = self._open_s
        for values in self._all:
            load_s += values.load_s
        return load_s

    @property
    def sources(self) -> Mapping[str, Any]:
        self.merged()
        return MappingProxyType(self._sources)

    def merged(self) -> Values | Merged:
        if self._merged is not None:
            return self._merged
        if not self._unopened:
            raise DisaggError("these inputs are gone: their job has ended or released them")
        began, graph, whole = perf_counter(), self._graph, {}
        self._all = [parts.values(*self._reader) for _, parts in self._unopened]
        lists: dict[str, list[Values]] = {}
        for (lease, _), values in zip(self._unopened, self._all, strict=True):
            name = graph.name(lease.source)
            if lease.listed:
                self._sources[name] = parts = lists.setdefault(name, [])
                parts.append(values)
            else:
                self._sources[name] = whole[lease.source] = values
        if len(whole) == 1 and not lists:
            (self._merged,) = whole.values()
        else:
            ancestors = {graph.name(each): set(map(graph.name, graph.ancestors[each])) for each in whole}
            self._merged = Merged(
                {graph.name(each): values for each, values in whole.items()}, ancestors, list(lists)
            )
        self._unopened, self._open_s = [], perf_counter() - began
        return self._merged

    def holder(self, key: str, source: str | None) -> Values:
        merged = self.merged()
        if source is None:
            return merged.holder(key) if isinstance(merged, Merged) else merged
        found = self._sources.get(source)
        if found is None:
            hint = f"the nearest is {nearest(str(source), self._sources)!r}"
            raise PayloadError(f"this job has no payload from {source!r}; {hint}")
        if isinstance(found, list):
            raise PayloadError(f"role {source} ran in parts; call this on one of job.sources[{source!r}]")
        return found

    def close(self) -> None:
        self._unopened = []
        for values in self._all:
            values.close()
