"""Brings stored tensors to where a handler wants them."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload import gpu, modes
from disagg_transfer.payload.copying import (
    DEVICE_BLOCK_BYTES,
    as_host_array,
    blocks,
    copy_array,
    copy_tensor,
)
from disagg_transfer.payload.format import Stored, StoredBytes, StoredStr, StoredTensor, damaged
from disagg_transfer.payload.page_copies import copy_all
from disagg_transfer.payload.parts import Parts
from disagg_transfer.payload.selection import Selection, checked_dim, checked_integer, narrow
from disagg_transfer.payload.views import ordinary_empty


class Share(NamedTuple):
    """One rank's part of a tensor."""

    dim: int
    start: int | None
    length: int | None
    rank: int
    ranks: int

    def of(self, data: Any) -> Any:
        dim, start, length = self.window(data.shape)
        return narrow(data, dim, start, start + length)

    def window(self, shape: Sequence[int]) -> tuple[int, int, int]:
        dim = checked_dim(self.dim, len(shape))
        total = shape[dim]
        length, longer_ranks = divmod(total, self.ranks)
        start = self.rank * length + min(self.rank, longer_ranks)
        if self.rank < longer_ranks:  # as with `tensor_split`, the first ranks get one more
            length += 1
        if self.start is not None:
            start = checked_integer(self.start, "start")
        if self.length is not None:
            length = checked_integer(self.length, "length")
        if start < 0 or length < 0 or start + length > total:
            raise PayloadError(f"{start} to {start + length} is outside dim {dim}, of length {total}")
        return dim, start, length


class _Uploads(gpu.SideCopies):
    """Copies that keep their sources alive, since nobody closes a stream's chunk and its slot must last."""

    def __init__(self, *sources: Parts) -> None:
        super().__init__("in")
        self._sources = sources

    def close(self) -> None:
        if gpu.is_usable():
            self.wait()

    __del__ = close


class Loader:
    __slots__ = ("_device", "_hands_out_views", "_pinned", "copies", "parts")

    def __init__(self, parts: Sequence[Any], pinned_parts: Sequence[Any] | None, device: str) -> None:
        self.copies: _Uploads | None = None
        self.parts = Parts(parts)
        self._pinned = Parts(pinned_parts) if pinned_parts else self.parts
        self._device = device
        # Nothing would tell a GPU pool that a view of it has gone.
        self._hands_out_views = device == "cpu" and not self.parts.has_tensors

    def load(self, stored: Stored, share: Share | None) -> Any:
        if type(stored) is not StoredTensor:
            view = self.parts.view(stored)
            return view if share is None else _contiguous(share.of(view))
        if modes.any_is_on():
            with modes.set_aside():
                return self._load_tensor(stored, share)
        if self._hands_out_views and share is None:
            return self.parts.view(stored)
        return self._load_tensor(stored, share)

    def load_string(self, stored: StoredBytes | StoredStr) -> Any:
        data = self.parts.read(stored.offset, stored.size)
        try:
            return bytes(data) if type(stored) is StoredBytes else str(data, "utf-8")
        except UnicodeDecodeError:
            raise damaged("a string is not UTF-8") from None

    def view_for_pages(self, stored: Stored, share: Share | None, pages: Selection) -> Any:
        """The view that `copy_to_pages` is to copy. Raises if it does not fit the pages."""
        cache = pages.cache
        parts = self._pinned if gpu.holds(cache) else self.parts
        view = parts.view(stored)
        if share:
            view = share.of(view)
        if view.dtype != cache.dtype or tuple(view.shape) != pages.shape:
            raise PayloadError(
                f"the input is {tuple(view.shape)} of {view.dtype}, "
                f"and the pages are {pages.shape} of {cache.dtype}"
            )
        return view

    def copy_to_pages(self, copies: Sequence[tuple[Selection, Any]]) -> None:
        """Takes each layer's pages, with the view that is to fill them."""
        by_device: dict[Any, list[tuple[Selection, Any]]] = {}
        for selection, view in copies:
            if gpu.holds(selection.cache):
                by_device.setdefault(selection.cache.device, []).append((selection, view))
            else:
                self._copy_to_host_pages(selection, view)
        for device, layers in by_device.items():
            self._copy_with_torch(layers, device)

    def _copy_to_host_pages(self, selection: Selection, view: Any) -> None:
        into = as_host_array(selection)
        out_of = as_host_array(view)
        if into is not None and out_of is not None and not self.parts.has_tensors:
            copy_array(into, out_of)
        elif isinstance(view, np.ndarray):
            copy_array(selection, view)
        else:
            self._copy_with_torch([(selection, view)], view.device)
            self._side_copies().wait()

    def _copy_with_torch(self, layers: Sequence[tuple[Selection, Any]], device: Any) -> None:
        # The caller's kernels may still be reading what the pages held before.
        with (
            self._side_copies().on(device, after_caller=True, before_caller=True),
            sys.modules["torch"].inference_mode(),  # a cache made in this mode refuses writes outside it
        ):
            copy_all(layers, device)

    def _load_tensor(self, stored: Stored, share: Share | None) -> Any:
        if not self._hands_out_views:
            view = self._pinned.view(stored)
            return self._copy_to_device(share.of(view) if share else view)
        whole = self.parts.view(stored)
        if share is None:
            return whole
        part = share.of(whole)
        if not (part.nbytes and part.is_contiguous()):
            return _copy_of(part)
        # The part gets a storage of its own over the same bytes, or `torch.save` would write every rank's.
        offset = stored.offset + part.storage_offset() * part.itemsize
        return self.parts.view(StoredTensor(offset, part.nbytes, stored.dtype, tuple(part.shape)))

    def _copy_to_device(self, view: Any) -> Any:
        torch = sys.modules["torch"]
        device = gpu.input_device() if self._device == "cuda" else torch.device(self._device)
        on_gpu = device.type == "cuda"
        copying_device = device if on_gpu else view.device
        # Allocated on the side stream, the tensor need not wait for the kernels that the caller has queued.
        with self._side_copies().on(copying_device, after_caller=False, before_caller=True):
            tensor = torch.empty(view.shape, dtype=view.dtype, device=device)
            for into, block in blocks(tensor, view, DEVICE_BLOCK_BYTES):
                copy_tensor(into, block)
        if on_gpu:
            gpu.hand_to_caller(tensor)
        else:
            self._side_copies().wait()
        return tensor

    def _side_copies(self) -> gpu.SideCopies:
        if self.copies is None:
            self.copies = _Uploads(self.parts, self._pinned)
        return self.copies


def _contiguous(array: np.ndarray[Any, Any]) -> Any:
    return array if array.flags.c_contiguous else _copy_of(array)


def _copy_of(view: Any) -> Any:
    copy = ordinary_empty(view.shape, view.dtype)
    copy_array(as_host_array(copy), as_host_array(view))
    return copy
