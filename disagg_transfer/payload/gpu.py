"""Pinned memory, and the streams on which payloads move to and from a GPU."""

import ctypes
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from disagg_transfer.errors import ConfigError, DisaggError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_UNIFIED = 4  # CU_MEMORYTYPE_UNIFIED: the address says where the memory lies
_COPY_END = struct.Struct("16xI12xQ8xQ")  # one end of a CUDA_MEMCPY2D: kind of memory, address and pitch
_SHORTEST_ROW_BYTES = 64  # the bus moves each row by itself, so the host gathers shorter ones
_POLLING_S = 0.002  # a thread that sleeps on an event wakes some tenths of a millisecond late

_freed_with_cuda: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id
_kept_in_child: list[Any] = []
os.register_at_fork(after_in_child=lambda: _kept_in_child.extend(_freed_with_cuda.values()))


class _DeviceRange:
    """GPU memory as torch can view it. The tensor's storage keeps this object, and so `owner`, alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def is_present() -> bool:
    import torch

    return torch.cuda.is_available()


def require(setting: str) -> None:
    """Raises if there is no CUDA device. `setting` is the role's setting that asks for one."""
    if not is_present():
        raise ConfigError(f"the role has {setting}, and torch finds no CUDA device")


def own_device() -> int:
    """The calling thread's GPU, or the rank's if the thread has chosen none.

    Every thread starts on GPU 0, and one call there leaves a context on what may be another rank's GPU.
    """
    torch = sys.modules["torch"]
    index: int = torch.cuda.current_device()
    has_context = torch._C._cuda_hasPrimaryContext  # torch has no public way to ask
    if index != 0 or (threading.current_thread() is threading.main_thread() and has_context(0)):
        return index
    visible = range(torch.cuda.device_count())
    candidates = [each for each in visible if has_context(each)] or visible
    for candidate in candidates:
        if str(candidate) == os.environ.get("LOCAL_RANK"):
            return candidate
    return candidates[0]


def input_device() -> Any:
    """Where the calling thread gets its inputs, if its role has them on a GPU."""
    return sys.modules["torch"].device("cuda", own_device())


def has_free(device: Any, size: float) -> bool:
    """Whether so many bytes of that GPU are free, or idle in torch's cache."""
    cuda = sys.modules["torch"].cuda
    free_bytes: int = cuda.mem_get_info(device.index)[0]
    if size > free_bytes:  # torch's statistics take long to gather
        free_bytes += cuda.memory_reserved(device.index) - cuda.memory_allocated(device.index)
    return size <= free_bytes


def holds(data: Any) -> bool:
    """Whether this tensor or array lies on a GPU."""
    return bool(getattr(data, "is_cuda", False))


def tensor_at(address: int, size: int, device: str, owner: object) -> Any:
    """A uint8 tensor over GPU memory that torch did not allocate."""
    torch = sys.modules["torch"]
    with torch.cuda.device(device):
        tensor = torch.as_tensor(_DeviceRange(address, size, owner), device=device)
    if tensor.data_ptr() != address:
        # Older releases take the device from the address, and silently copy if that is another.
        raise DisaggError(f"this release of torch cannot view another GPU's pool from {device}; upgrade it")
    return tensor


def pin(address: int, size: int) -> None:
    """Page-locks host memory, so that copies run at the bus's rate and do not block."""
    if size:
        _call_runtime(f"pin {size} bytes", "cudaHostRegister", address, size, _PORTABLE)


def unpin(address: int) -> None:
    _call_runtime("unpin memory", "cudaHostUnregister", address)


def copy(target: Any, source: Any) -> Any:
    """Returns `target`. Only a copy to or from CUDA is left running, on the current stream."""
    on_gpu = target if target.is_cuda else source
    other = source if target.is_cuda else target
    is_strided_on_host = on_gpu.is_cuda and other.is_cpu and not other.is_contiguous()
    if is_strided_on_host and _copy_rows(target, source, on_host=other):
        return target
    return target.copy_(source, non_blocking=on_gpu.is_cuda)


def uploaded(array: Any, device: Any) -> Any:
    """A small array as a tensor for the current stream. By way of pinned memory, the host need not wait."""
    tensor = sys.modules["torch"].from_numpy(array)
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def downloaded(tensor: Any) -> bytes:
    """A small tensor's bytes, once the current stream has made them."""
    data: bytes = tensor.cpu().numpy().tobytes()
    return data


def _copy_rows(target: Any, source: Any, on_host: Any) -> bool:
    """Copies a shard's window as rows, where torch would first gather it in pageable memory.

    Returns False, having copied nothing, if the host's side is not evenly spaced rows.
    """
    row = on_host
    while not row.is_contiguous():
        row = row[0]
    try:
        rows = on_host.view(-1, row.numel())
        width = row.nbytes
    except RuntimeError:
        return False
    pitch = rows.stride(0) * rows.itemsize
    if not _SHORTEST_ROW_BYTES <= width <= pitch or (target.is_cuda and not target.is_contiguous()):
        return False
    if source.is_cuda:
        source = source.contiguous()
    device = target.device if target.is_cuda else source.device
    stream = sys.modules["torch"].cuda.current_stream(device)
    stream.query()  # gives a new thread its context, which the driver would not do
    request = (
        _COPY_END.pack(_UNIFIED, source.data_ptr(), width if source.is_cuda else pitch)
        + _COPY_END.pack(_UNIFIED, target.data_ptr(), width if target.is_cuda else pitch)
        + struct.pack("QQ", width, len(rows))
    )
    status: int = _driver().cuMemcpy2DAsync_v2(request, ctypes.c_void_p(stream.cuda_stream))
    return status == 0


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def is_pinned(tensor: Any) -> bool:
    """Torch is asked only once CUDA is in use, because the question would start it."""
    return bool(sys.modules["torch"].cuda.is_initialized() and tensor.is_pinned())


def is_usable() -> bool:
    """False before CUDA's first use, once its context has broken, and in a forked child."""
    return _cuda_in_use() is not None and not context_is_broken()


def context_is_broken() -> bool:
    """Whether a fault, such as an illegal access, has left CUDA unusable in this process."""
    cuda = _cuda_in_use()
    if cuda is None:
        return False
    try:
        cuda.current_stream(own_device()).query()  # a synchronize could hang behind a collective
    except RuntimeError:
        return True
    return False


def wait_for_caller() -> None:
    """Waits for what the caller has queued on its current stream, if it uses CUDA."""
    cuda = _cuda_in_use()
    if cuda is not None:
        cuda.current_stream(own_device()).synchronize()


class SideCopies:
    """Copies that run beside the caller's kernels. For devices other than CUDA it does nothing."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._last_events: dict[Any, Any] = {}

    @contextmanager
    def on(self, device: Any, *, after_caller: bool, before_caller: bool) -> Iterator[None]:
        """Makes the side stream current, ordered against the caller's stream as asked."""
        if device.type != "cuda":
            yield
            return
        cuda = sys.modules["torch"].cuda
        caller = cuda.current_stream(device)
        side = _side_stream(caller.device, self._purpose)
        if after_caller:
            side.wait_event(caller.record_event())
        try:
            # Alone, `stream` would go back to the thread's own device in a way that makes a context there.
            with cuda.device(caller.device), cuda.stream(side):
                yield
        finally:
            event = record_event(side)
            self._last_events[caller.device] = event
            if before_caller:
                caller.wait_event(event)

    def wait(self) -> None:
        while self._last_events:
            device, event = self._last_events.popitem()
            with sys.modules["torch"].cuda.device(device):
                wait_for(event)


def record_event(stream: Any) -> Any:
    # A thread that waits for a blocking event sleeps; for any other it spins.
    event = stream.record_event(sys.modules["torch"].cuda.Event(blocking=True))
    _keep_in_forked_children(event)
    return event


def wait_for(event: Any) -> None:
    """Polls through a short wait, and sleeps through a long one."""
    sleep_at = time.monotonic() + _POLLING_S
    while not event.query():
        if time.monotonic() > sleep_at:
            event.synchronize()
            return
        time.sleep(0)  # lets other threads have the GIL


def hand_to_caller(tensor: Any) -> None:
    """For a tensor of a side stream, whose memory must not be used again while the caller's kernels run."""
    tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.device))
    _keep_in_forked_children(tensor.untyped_storage())


def _keep_in_forked_children(resource: Any) -> None:
    """Freeing it calls CUDA, and in a forked child that aborts the process."""
    _freed_with_cuda[id(resource)] = resource


@cache
def _side_stream(device: Any, purpose: str) -> Any:
    """Each purpose has a stream of its own, since the bus carries both directions while kernels run."""
    return sys.modules["torch"].cuda.Stream(device)


def _cuda_in_use() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _call_runtime(action: str, name: str, *arguments: int) -> None:
    import torch

    cuda: Any = torch.cuda
    if not cuda.is_available():
        raise DisaggError("memory cannot be pinned: torch finds no CUDA device")
    with cuda.device(own_device()):
        status = getattr(cuda.cudart(), name)(*arguments)
        if int(status) != 0:
            # CUDA keeps the error for the next launch to report. Spend it here, and not in the model.
            with suppress(RuntimeError):
                torch.ones(1, device="cuda")
            raise DisaggError(f"CUDA could not {action}: {cuda.cudart().cudaGetErrorString(status)}")
