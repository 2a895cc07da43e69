"""Checks a handler's values, and turns them into a tree that MessagePack can encode."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.msgpack import Ext

from disagg_transfer.errors import PayloadError
from disagg_transfer.limits import KIB, MANIFEST_BYTES, NESTING_DEPTH
from disagg_transfer.payload.extra_state import refuse_extra_state
from disagg_transfer.payload.format import BIG_INT, BYTES, STR, TUPLE
from disagg_transfer.payload.markers import Shard
from disagg_transfer.payload.shards import HeldShard
from disagg_transfer.payload.sources import Source, source_of, string_source, tensor_source
from disagg_transfer.payload.values import Values

LONG_STRING_BYTES = KIB  # a longer one goes with the data, so that the manifest stays small

_TUPLE_MARK = Ext(TUPLE, b"")


class _BigInt:
    """An integer past 64 bits. Unlike an Ext, it can be a key."""

    def __init__(self, number: int) -> None:
        self._number = number

    def extension(self) -> Ext:
        size = self._number.bit_length() // 8 + 1
        return Ext(BIG_INT, self._number.to_bytes(size, "little", signed=True))


class Walk:
    """One pass over the values. Whatever in the tree is not plain has an `extension` method."""

    __slots__ = ("_items", "_path", "_tensor_type", "shards", "sources")

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.shards: list[HeldShard] = []
        self._path: list[Any] = []  # after an error, it still leads to the culprit
        self._items = 0
        self._tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)

    def run(self, values: Any, shards_only: bool, name_path: Callable[[Sequence[Any]], str]) -> Any:
        try:
            if shards_only:
                return self._find_shards(values, set())
            if type(values) is not dict and not isinstance(values, Mapping):
                raise PayloadError(f"must be a dict with string keys, not {type(values).__qualname__}")
            return self._mapping(values)
        except PayloadError as error:
            raise PayloadError(f"{name_path(self._path)}: {error}") from None

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is self._tensor_type:
            source = tensor_source(value)
        elif kind is int:
            return _integer(value)
        elif kind is float or kind is bool or value is None:
            return value
        elif kind is str:
            encoded = _utf8(value)
            if len(encoded) <= LONG_STRING_BYTES:
                return value
            source = string_source(STR, encoded)
        elif kind is bytes:
            if len(value) <= LONG_STRING_BYTES:
                return value
            source = string_source(BYTES, value)
        elif isinstance(value, (list, tuple)):
            return self._sequence(value)
        elif isinstance(value, Mapping):
            return self._mapping(value)
        elif isinstance(value, Shard):
            return self._shard(value)
        else:
            source = source_of(value)
        self.sources.append(source)
        return source

    def _mapping(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        if type(mapping) is not dict and type(mapping) is not Values:
            refuse_extra_state(mapping)
        path = self._enter(len(mapping))
        tree = {}
        for key, value in mapping.items():
            path[-1] = key
            if type(key) is str:
                if not key.isascii():
                    _utf8(key)
            elif type(key) is int and len(path) > 1:
                key = _integer(key)
            else:
                allowed = "str or int" if len(path) > 1 else "str"
                raise PayloadError(f"a key here must be {allowed}, not {type(key).__qualname__}")
            tree[key] = self._value(value)
        path.pop()
        if len(tree) < len(mapping):
            raise PayloadError("has a key twice, and only one of its values would arrive")
        return tree

    def _sequence(self, sequence: Sequence[Any]) -> list[Any]:
        if type(sequence) is not list and type(sequence) is not tuple:
            refuse_extra_state(sequence)
        path = self._enter(len(sequence))
        tree: list[Any] = [_TUPLE_MARK] if isinstance(sequence, tuple) else []
        for index, value in enumerate(sequence):
            path[-1] = index
            tree.append(self._value(value))
        path.pop()
        return tree

    def _enter(self, items: int) -> list[Any]:
        if len(self._path) >= NESTING_DEPTH:
            raise PayloadError(f"nests more than {NESTING_DEPTH} deep, or contains itself")
        self._items += items
        if self._items > MANIFEST_BYTES:  # containers that are shared can unfold without end
            raise PayloadError(f"has more than {MANIFEST_BYTES} items: send numbers as a tensor")
        self._path.append(None)
        return self._path

    def _shard(self, shard: Shard) -> HeldShard:
        self.shards.append(held := HeldShard(tuple(self._path), shard))
        return held

    def _find_shards(self, value: Any, ancestors: set[int]) -> None:
        if isinstance(value, Shard):
            self._shard(value)
            return
        # Inputs hold no Shard, and looking would load them.
        if isinstance(value, Values) or not isinstance(value, Mapping | list | tuple):
            return
        if id(value) in ancestors or len(self._path) >= NESTING_DEPTH:
            return
        path = self._enter(len(value))
        ancestors.add(id(value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            path[-1] = key
            self._find_shards(item, ancestors)
        ancestors.remove(id(value))
        path.pop()


def _integer(number: int) -> int | _BigInt:
    return number if -(1 << 63) <= number < 1 << 64 else _BigInt(number)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise PayloadError(f"the string has a surrogate at index {error.start}, so is not Unicode") from None
