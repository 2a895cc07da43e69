"""What the payload tests share: packing by every route, and comparing bit for bit."""

import struct
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch

from disagg_transfer.payload.format import FOOTER
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.values import Values

STALE = 0xA5  # what a slot holds before it is written


def stale_slot(size: int) -> bytearray:
    return bytearray([STALE]) * size


def pack(values: Mapping[str, Any]) -> bytearray:
    """Packs by all four routes, which must give the same bytes whatever the slot held."""
    packer = Packer(values)
    size = packer.lay_out()
    inline = packer.to_bytes(7)
    plain, hashed, seen = stale_slot(size), stale_slot(size), bytearray()
    packer.write(memoryview(plain), 7)
    packer.write(memoryview(hashed), 7, seen.extend)
    in_tensor = torch.full((size,), STALE, dtype=torch.uint8)
    packer.write(in_tensor, 7)
    routes = {"plain": plain, "hashed": hashed, "digest": seen, "tensor": in_tensor.numpy().tobytes()}
    assert [name for name, written in routes.items() if written != inline] == []
    return inline


def round_trip(value: Any) -> Any:
    return Values([pack({"value": value})])["value"]


def as_tensor(payload: bytearray) -> torch.Tensor:
    return torch.frombuffer(payload, dtype=torch.uint8)


def forge(manifest: Any, data_size: int = 0) -> bytearray:
    encoded = manifest if isinstance(manifest, bytes) else msgpack.packb(manifest)
    return bytearray(bytes(data_size) + encoded + FOOTER.pack(len(encoded), 0))


def tensor_bits(tensor: torch.Tensor) -> bytes:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
        dense.copy_(tensor.detach())
    elif tensor.itemsize < 16:
        integer = getattr(torch, f"int{8 * tensor.itemsize}")
        dense.view(integer).copy_(tensor.detach().view(integer))
    else:
        dense.copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def assert_arrived(got: Any, sent: Any) -> None:
    if isinstance(sent, torch.Tensor):
        assert type(got) is torch.Tensor
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        assert got.is_contiguous() and not (got.requires_grad or got.is_conj() or got.is_neg())
        assert tensor_bits(got) == tensor_bits(sent)
    elif isinstance(sent, np.ndarray | np.generic):
        sent = np.asarray(sent)
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        assert got.flags.c_contiguous and got.flags.writeable
        assert got.tobytes() == sent.tobytes()
    elif isinstance(sent, Mapping):
        assert type(got) is dict
        assert list(got) == list(sent)
        for key, value in sent.items():
            assert_arrived(got[key], value)
    elif isinstance(sent, list | tuple):
        assert type(got) is (list if isinstance(sent, list) else tuple)
        for got_item, sent_item in zip(got, sent, strict=True):
            assert_arrived(got_item, sent_item)
    elif isinstance(sent, float):
        assert struct.pack("d", got) == struct.pack("d", sent)
    else:
        assert (type(got), got) == (type(sent), sent)
