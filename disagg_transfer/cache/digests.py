"""Digests of tokens' bytes, made by torch operations where the cache lies, with no wait for a GPU."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from disagg_transfer.cache.layout import Layer
from disagg_transfer.payload import gpu
from disagg_transfer.system.limits import MIB

Numbers: TypeAlias = np.ndarray[Any, Any]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HOST_BLOCK_BYTES = MIB  # a block this small stays in the processor's cache
_DEVICE_BLOCK_BYTES = 16 * MIB  # a block this large needs few kernel launches


def weights(count: int) -> Numbers:
    """Factors for hashing. They are odd, so a change to one word always shows, and equal in all processes."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xD6E8FEB86659FD93)
    return mixed.view(np.int64) | 1


class Reading:
    """Digests by token and layer, which may still be on their way from a GPU."""

    def __init__(self, columns: Numbers, parts: list[torch.Tensor], events: list[Any]) -> None:
        self._columns = columns
        self._parts = parts
        self._events = events

    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> Numbers:
        for event in self._events:
            gpu.wait_for(event)
        if len(self._parts) == 1:
            return self._parts[0].numpy()
        return np.concatenate([part.numpy() for part in self._parts], axis=1)[:, self._columns]


class Digester:
    """Digests chosen tokens of these layers. The caller must keep the layers' memory alive."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        alike: dict[object, list[int]] = {}
        for index, layer in enumerate(layers):
            size, offsets = layer.runs()
            alike.setdefault((layer.device, size, len(offsets)), []).append(index)
        self._groups = [_Group([layers[index] for index in indices]) for indices in alike.values()]
        self._columns = np.argsort(np.concatenate(list(alike.values())))
        self.token_bytes = sum(group.token_bytes for group in self._groups)
        self.on_gpu = any(layer.device != "cpu" for layer in layers)

    def take(self, pages: Numbers, tokens: Numbers) -> None:
        """Copies those tokens' bytes as they are now, on the current stream and so after the model's work."""
        for group in self._groups:
            group.take(pages, tokens)

    def digest(self) -> Reading:
        """Digests all that was taken since the last call. One call for a batch saves most of the cost."""
        parts = []
        events = []
        for group in self._groups:
            digests = group.digest()
            if digests.is_cuda:
                on_host = torch.empty(digests.shape, dtype=digests.dtype, pin_memory=True)
                parts.append(on_host.copy_(digests, non_blocking=True))
                events.append(gpu.record_event(torch.cuda.current_stream(digests.device)))
            else:
                parts.append(digests)
        return Reading(self._columns, parts, events)


class _Group:
    """Layers that one gather reads, through a view of all addresses from the lowest to the highest.

    An operation for each layer and request would take longer than the model does.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._device = torch.device(layers[0].device)
        run_bytes, _ = layers[0].runs()
        low = min(layer.bounds()[0] for layer in layers)
        high = max(layer.bounds()[1] for layer in layers)
        starts = np.stack([layer.address - low + layer.runs()[1] for layer in layers])
        strides = np.array([(layer.page_stride, layer.token_stride) for layer in layers])
        # Bytes are gathered as the widest words that every address and size is a multiple of.
        word_bytes = math.gcd(8, low, high, run_bytes, *starts.ravel().tolist(), *strides.ravel().tolist())
        self._starts = starts.ravel() // word_bytes
        strides_by_run = np.repeat(strides // word_bytes, starts.shape[1], axis=0)
        self._page_strides = strides_by_run[:, 0].copy()
        self._token_strides = strides_by_run[:, 1].copy()
        self._layers = len(layers)
        words = memory_at(low, high - low, self._device).view(_WORDS[word_bytes])
        run_words = run_bytes // word_bytes
        self._runs = words.as_strided((len(words) - run_words + 1, run_words), (1, 1))
        self._layer_bytes = run_bytes * starts.shape[1]
        self._weights = self._upload(weights(math.ceil(self._layer_bytes / 8)))
        self.token_bytes = self._layer_bytes * len(layers)
        block_bytes = _HOST_BLOCK_BYTES if self._device.type == "cpu" else _DEVICE_BLOCK_BYTES
        self._block_tokens = max(block_bytes // self.token_bytes, 1)
        self._taken: torch.Tensor | None = None
        self._taken_tokens = 0
        self._digests: list[torch.Tensor] = []  # of the blocks that were filled earlier

    def take(self, pages: Numbers, tokens: Numbers) -> None:
        done = 0
        runs = len(self._starts)
        while done < len(pages):
            if self._taken is None:
                with torch.inference_mode(mode=False):  # a later call may write to it outside that mode
                    self._taken = self._runs.new_empty(self._block_tokens * runs, self._runs.shape[1])
            count = min(len(pages) - done, self._block_tokens - self._taken_tokens)
            end = done + count
            starts = pages[done:end, None] * self._page_strides + tokens[done:end, None] * self._token_strides
            room = self._taken[self._taken_tokens * runs : (self._taken_tokens + count) * runs]
            torch.index_select(self._runs, 0, self._upload((starts + self._starts).ravel()), out=room)
            done = end
            self._taken_tokens += count
            if self._taken_tokens == self._block_tokens:
                self._digests.append(self._digest_taken())

    def digest(self) -> torch.Tensor:
        blocks = self._digests
        if self._taken_tokens > 0:
            blocks.append(self._digest_taken())
        self._digests = []
        self._taken = None
        if not blocks:
            return torch.zeros(0, self._layers, dtype=torch.int64)
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)

    def _digest_taken(self) -> torch.Tensor:
        assert self._taken is not None
        words = self._taken[: self._taken_tokens * len(self._starts)].view(
            self._taken_tokens, self._layers, -1
        )
        self._taken_tokens = 0
        if padding := -self._layer_bytes % 8:
            words = torch.nn.functional.pad(words.view(torch.uint8), (0, padding))
        if words.dtype is not torch.int64:
            words = words.view(torch.int64)
        # Without the shift, changes to the top bits of two words, such as two signs, could cancel.
        return words.add_(words >> 32).mul_(self._weights).sum(2)

    def _upload(self, numbers: Numbers) -> torch.Tensor:
        tensor = torch.from_numpy(numbers)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)


def memory_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    view: torch.Tensor = gpu.tensor_at(address, size, str(device), owner=None)
    return view
