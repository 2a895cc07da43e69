"""A payload as a handler sees it."""

from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from time import perf_counter
from typing import Any

from disagg_transfer.errors import DisaggError, PayloadError
from disagg_transfer.payload.caches import plan_copies
from disagg_transfer.payload.format import (
    TUPLE_MARK,
    Stored,
    StoredArray,
    StoredBytes,
    StoredStr,
    StoredTensor,
    Window,
    damaged,
    read_manifest,
)
from disagg_transfer.payload.loading import Loader, Share
from disagg_transfer.payload.paths import missing_key, name_path
from disagg_transfer.payload.registry import FORM_KEY, TYPE_KEY, is_tagged, restored
from disagg_transfer.payload.selection import Selection
from disagg_transfer.system.limits import NESTING_DEPTH

OnPages = Callable[[list[tuple[Selection, bytes]]], None]  # takes loaded pages, with their sender's digests

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class Values(Mapping[str, Any]):
    """A payload as a read-only mapping: a job's inputs, a stream's chunk, or the answer to a call.

    Each value loads when you first read it, with torch tensors on the role's `device`. Large CPU tensors are
    copy-on-write views of shared memory. They stay valid for as long as you keep them, but even a small slice
    keeps the whole payload's memory in use.
    """

    def __init__(
        self,
        parts: Sequence[Any],
        *,
        device: str = "cpu",
        pinned_parts: Sequence[Any] | None = None,
        rank: int = 0,
        ranks: int = 1,
        limited: bool = False,
        wrappers: int = 0,  # as for a Packer
        on_pages: OnPages | None = None,
        tied: bool = False,  # as for a Packer
    ) -> None:
        """Reads the manifest of the payload whose bytes are `parts`.

        Tensors on the CPU are views of `parts` and keep their owners alive. `pinned_parts` are the same bytes
        in pinned memory, for copies to the GPU. A damaged manifest raises ProtocolError, here or when the
        damaged value is loaded. A pipeline's readers are `limited`: they raise PayloadError for more values
        than the pipeline accepts.
        """
        loader = Loader(parts, pinned_parts, device)
        self._manifest, _, _ = read_manifest(loader.parts.read, loader.parts.size, limited, tied)
        self._loader: Loader | None = loader
        self._loaded: dict[str, Any] = {}
        self._top_depth = 1 - wrappers
        self._rank = rank
        self._ranks = ranks
        self._on_pages = on_pages
        self.load_s = 0.0

    def __getitem__(self, key: str) -> Any:
        if key in self._loaded:
            return self._loaded[key]
        loader = self._open_loader()
        if key not in self._manifest:
            raise missing_key(key, self._manifest)
        node = self._manifest[key]
        if type(node) in _PLAIN_TYPES:
            return node
        started = perf_counter()
        value = self._loaded.setdefault(key, build(node, loader, None, self._top_depth))
        self.load_s += perf_counter() - started
        return value

    def __iter__(self) -> Iterator[str]:
        self._open_loader()
        return iter(self._manifest)

    def keys(self) -> KeysView[str]:
        """Returns the payload's keys, without loading any value."""
        self._open_loader()
        return self._manifest.keys()

    def __len__(self) -> int:
        self._open_loader()
        return len(self._manifest)

    def __contains__(self, key: object) -> bool:
        self._open_loader()
        return key in self._manifest

    def __repr__(self) -> str:
        return f"<Values {'closed' if self._loader is None else list(self._manifest)}>"

    def shard(self, key: str, dim: int, *, start: int | None = None, length: int | None = None) -> Any:
        """Returns this rank's part of a value. Only that part is copied to the GPU.

        Args:
            key: The value's key. If the value is a list, tuple or dict, every tensor in it is cut.
            dim: The dimension to cut. By default it is divided among the ranks as by `torch.tensor_split`.
            start: The index along `dim` at which this rank's part begins, instead of the default.
            length: The part's length along `dim`, instead of the default.

        Raises:
            KeyError: There is no such key.
            PayloadError: `dim` or the part lies outside a tensor.
        """
        loader = self._open_loader()
        started = perf_counter()
        share = Share(dim, start, length, self._rank, self._ranks)
        try:
            return build(self._node(key), loader, share, self._top_depth)
        except PayloadError as error:
            raise PayloadError(f"{name_path([key], 'inputs')}: {error}") from None
        finally:
            self.load_s += perf_counter() - started

    def load_pages(
        self,
        key: str,
        cache: Any,
        pages: Any,
        *,
        dim: int = 0,
        shard_dim: int | None = None,
        start: int | None = None,
        length: int | None = None,
    ) -> None:
        """Copies a value straight into chosen pages of a paged cache.

        Args:
            key: The value's key. The value is a tensor, or a list, tuple or dict of them.
            cache: The tensors to write to, in the same structure as the value.
            pages: The distinct page numbers to fill, one for each page of the value, in order.
            dim: The dimension of the pages.
            shard_dim: If given, only this rank's part along this dimension is copied, as `shard` cuts it.
            start: With `shard_dim`, where this rank's part begins.
            length: With `shard_dim`, the length of this rank's part.

        Raises:
            KeyError: There is no such key.
            PayloadError: The value and the cache do not match. No page has been written then.
        """
        loader = self._open_loader()
        started = perf_counter()
        if shard_dim is None and (start is not None or length is not None):
            raise PayloadError("`start` and `length` need `shard_dim`")
        share = None if shard_dim is None else Share(shard_dim, start, length, self._rank, self._ranks)
        copies = plan_copies(loader, key, self._node(key), share, cache, pages, dim)
        loader.copy_to_pages([(copy.target, copy.view) for copy in copies])
        if self._on_pages:
            loaded = [(copy.target, _digests_for(copy.stored, share)) for copy in copies]
            self._on_pages([(target, digests) for target, digests in loaded if digests])
        self.load_s += perf_counter() - started

    def close(self) -> None:
        """Lets go of the payload's memory, after waiting for any copies to a GPU that still read it.

        Reading the mapping afterwards raises DisaggError. Values that you have already read stay valid.
        """
        loader = self._loader
        self._loader = None
        self._manifest = {}
        self._loaded = {}
        if loader and loader.copies:
            loader.copies.close()

    def _node(self, key: str) -> Any:
        if key not in self._manifest:
            raise missing_key(key, self._manifest)
        return self._manifest[key]

    def _open_loader(self) -> Loader:
        if self._loader is None:
            raise DisaggError("these inputs are gone: their job has ended or released them")
        return self._loader


class StoredValues(Values):
    """A value from the store, as a read-only mapping with a `version`.

    Each entry loads when you first read it. In a runner, CPU tensors are copy-on-write views of the worker's
    copy, and take room in the store for as long as you keep them. `shard` and `load_pages` work as on a job.
    """

    def __init__(self, parts: Sequence[Any], version: int, **options: Any) -> None:
        super().__init__(parts, limited=True, tied=True, **options)
        self.version = version
        """The version that `put` or `publish` returned for this value."""


def _digests_for(stored: Stored, share: Share | None) -> bytes:
    """The digests of the sender's piece that is the same as this reader's, if there is such a piece."""
    if not stored.digests:
        return b""
    own_window = share.window(stored.shape) if share else None
    for window, digests in stored.digests:
        if _unless_whole(window, stored.shape) == _unless_whole(own_window, stored.shape):
            return digests
    return b""


def _unless_whole(window: Window, shape: Sequence[int]) -> Window:
    """The window, or None if it covers the whole tensor."""
    if window is None:
        return None
    dim, _, length = window
    has_dim = -len(shape) <= dim < len(shape)  # a damaged manifest may name any dim
    return None if has_dim and shape[dim] == length else window


def build(node: Any, loader: Loader, share: Share | None, depth: int) -> Any:
    """The value that a node of the manifest stands for."""
    kind = type(node)
    if kind is StoredTensor or kind is StoredArray:
        return loader.load(node, share)
    if kind in _PLAIN_TYPES:
        return node
    if kind is StoredBytes or kind is StoredStr:
        return loader.load_string(node)
    if depth >= NESTING_DEPTH:
        raise damaged(f"it nests more than {NESTING_DEPTH} deep")
    if kind is list:
        if _PLAIN_TYPES.issuperset(map(type, node)):  # this spares a call for each
            return node.copy()
        if node and node[0] is TUPLE_MARK:
            return tuple([build(item, loader, share, depth + 1) for item in node[1:]])
        return [build(item, loader, share, depth + 1) for item in node]
    if kind is dict and TYPE_KEY in node and is_tagged(node):
        return restored(node[TYPE_KEY], build(node[FORM_KEY], loader, share, depth + 1))
    if kind is dict and all(type(key) is str or type(key) is int for key in node):
        return {key: build(item, loader, share, depth + 1) for key, item in node.items()}
    raise damaged("the manifest has a key or value of a type that the format lacks")
