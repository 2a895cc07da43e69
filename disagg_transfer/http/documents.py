"""JSON, in and out."""

import json
import math
import re
from collections import Counter
from typing import Any

import msgspec
import numpy as np
import torch
from starlette.responses import Response

from disagg_transfer.http.errors import HttpError, brief, describe
from disagg_transfer.payload.plain_forms import Named, unnamed

_MAX_VALUES = 8_000_000  # decoded, each takes some 30 times the bytes that it may take in JSON
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def decode(data: bytes | bytearray | memoryview, what: str) -> Any:
    try:
        text = str(data, "utf-8-sig")
        if _count_values(text) > _MAX_VALUES and _count_values(_STRING.sub("", text)) > _MAX_VALUES:
            raise HttpError(f"{what} has over {_MAX_VALUES:,} values; send tensors as binary data", 413)
        return _decoder.decode(text)  # unlike msgspec it reads NaN, which Triton's client writes
    except KeyError as error:
        raise HttpError(f"{what} has the key {brief(error.args[0])} twice in one object") from None
    except RecursionError:
        raise HttpError(f"{what} nests too deeply") from None
    except ValueError as error:
        raise HttpError(f"{what} is not valid JSON: {error}") from None


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


_decoder = json.JSONDecoder(object_pairs_hook=_object_of)


def _count_values(text: str) -> int:
    return text.count(",") + 3 * (text.count("[") + text.count("{"))


def encode(value: Any) -> bytes:
    """Bytes go as base64."""
    return msgspec.json.encode(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, Named):
        value = unnamed(value)
    if isinstance(value, str | bytes | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # JSON has no such numbers
    if isinstance(value, dict):
        for key in value:
            if isinstance(key, int) and str(key) in value:
                raise HttpError(f"the answer has the keys {key} and '{key}', which are one key in JSON", 500)
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":  # `tolist` may drop the unit
        raise HttpError(f"the pipeline answered with {value.dtype}, which JSON cannot hold", 500)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist() if _is_real_and_finite(value) else _plain(value.tolist())
    raise HttpError(f"the pipeline answered with a {type(value).__name__}, which JSON cannot hold", 500)


def _is_real_and_finite(tensor: np.ndarray[Any, Any] | torch.Tensor) -> bool:
    """Then its elements need no look, which for millions would take seconds."""
    if isinstance(tensor, np.ndarray):
        return tensor.dtype.kind in "biuf" and bool(np.isfinite(tensor).all())
    if tensor.is_floating_point():
        return bool(tensor.double().isfinite().all())
    return not tensor.is_complex()


def response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(error: Exception) -> Response:
    status, document = describe(error)
    return response(document, status)
