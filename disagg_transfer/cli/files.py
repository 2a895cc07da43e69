"""A payload's values from and to JSON and files. No format here can carry code."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np

from disagg_transfer.errors import ConfigError, PayloadError
from disagg_transfer.payload.dtypes import imported_torch, is_tensor

_SHOWN_ELEMENTS = 16
_NAME_CHARACTERS = 100
_METADATA_NAME = "__metadata__"
_INDEX_SUFFIX = ".safetensors.index.json"


def read_object(text: str, what: str) -> dict[str, Any]:
    """Reads a JSON object from the text itself, from `@FILE`, or from standard input for `-`."""
    source: str | bytes = text
    try:
        if text == "-":
            source = sys.stdin.buffer.read()
        elif text.startswith("@"):
            source = Path(text[1:]).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{what}: {text[1:]} cannot be read: {_reason(error)}") from None
    return parse_object(source, what, expected="JSON, @FILE or -")


def parse_object(source: str | bytes, what: str, expected: str = "JSON") -> dict[str, Any]:
    try:
        found = json.loads(source, object_pairs_hook=partial(_without_repeats, what))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{what}: expected {expected}, and this is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ConfigError(f'{what}: expected a JSON object, such as {{"prompt": "a cat"}}')
    return found


def _without_repeats(what: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"{what}: an object has the key {key!r} twice")
        found[key] = value
    return found


def read_file(argument: str) -> tuple[str, Any]:
    """Reads `KEY=FILE` by its suffix."""
    key, _, name = argument.partition("=")
    if not key or not name:
        raise ConfigError(f"--file {argument!r}: expected KEY=FILE, such as latents=latents.npy")
    path = Path(name).expanduser()
    if path.suffix.lower() == ".safetensors":
        tensors = read_safetensors(path)
        return key, next(iter(tensors.values())) if len(tensors) == 1 else tensors
    with _reading(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return key, np.lib.format.read_array(file, allow_pickle=False)
        return key, path.read_bytes()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Reads a safetensors file, the index of a checkpoint in several, or a folder that has one of either."""
    if path.is_dir():
        path = _only_checkpoint_in(path)
    if not path.name.lower().endswith(_INDEX_SUFFIX):
        return read_safetensors(path)
    files_by_tensor = _read_index(path)
    shards = {file: read_safetensors(file) for file in set(files_by_tensor.values())}
    for name, file in files_by_tensor.items():
        if name not in shards[file]:
            raise ConfigError(f"{file}: it lacks the tensor {name!r}, which {path.name} says that it has")
    return {name: shards[file][name] for name, file in files_by_tensor.items()}


def _only_checkpoint_in(folder: Path) -> Path:
    """Guessing among several could publish the wrong weights."""
    with _reading(folder):
        files = sorted(folder.iterdir())
    indexes = [file for file in files if file.name.lower().endswith(_INDEX_SUFFIX)]
    shards = {shard for index in indexes for shard in _read_index(index).values()}
    found = indexes + [file for file in files if file.suffix.lower() == ".safetensors" and file not in shards]
    if not found:
        raise ConfigError(f"{folder}: this folder has no safetensors file")
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise ConfigError(f"{folder}: this folder has several checkpoints, so name one of {names}")
    return found[0]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _read_index(path: Path) -> dict[str, Path]:
    """The file that has each tensor."""
    with _reading(path):
        try:
            index = msgspec.json.decode(path.read_bytes(), type=_Index)
        except msgspec.DecodeError as error:
            raise ValueError(f"it is not a checkpoint's index ({error})") from None
    return {name: path.parent / file for name, file in index.weight_map.items()}


def read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    with _reading(path):
        path.open("rb").close()  # the library takes a folder or a forbidden file for something else
        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(f"it is not a valid safetensors file ({error})") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, MemoryError) as error:
        raise ConfigError(f"{path}: cannot be read: {_reason(error)}") from None


def as_tensors(value: Mapping[str, Any]) -> dict[str, Any]:
    """A stored value as safetensors takes it. Raises PayloadError rather than leave an entry out."""
    tensors = {}
    addresses = set()
    for name, item in value.items():
        tensor = _as_tensor(name, item)
        is_tied = tensor.data_ptr() in addresses  # the format needs separate bytes for each name
        addresses.add(tensor.data_ptr())
        tensors[name] = tensor.clone() if is_tied else tensor
    return tensors


def _as_tensor(name: str, item: Any) -> Any:
    if name == _METADATA_NAME:
        raise PayloadError(f"the value has an entry {name!r}, which is a name that safetensors reserves")
    if is_tensor(item):
        return item
    kind = f"of type {type(item).__name__}"
    if isinstance(item, np.ndarray):
        try:
            return imported_torch().from_numpy(item.astype(item.dtype.newbyteorder("="), copy=False))
        except TypeError:
            kind = f"an array of {item.dtype}"
    raise PayloadError(
        f"the value's entry {name!r} is {kind}, and a safetensors file holds only a flat dict of tensors; "
        "read this value with `Client.get`"
    )


def write_safetensors(file: Path, tensors: dict[str, Any]) -> None:
    """Replaces the file as a whole, or leaves it as it was."""
    from safetensors import SafetensorError
    from safetensors.torch import save, save_file

    for dtype in {tensor.dtype for tensor in tensors.values()}:
        try:
            save({"trial": imported_torch().empty(0, dtype=dtype)})
        except (SafetensorError, KeyError, ValueError):
            raise ConfigError(f"{file}: safetensors cannot hold a tensor of {dtype}") from None
    target = Path(os.path.realpath(file))
    try:
        if target.exists() and not target.is_file():
            raise ValueError("it is not a regular file")
        with TemporaryDirectory(prefix=".disagg-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            # `save` would copy the tensors twice, and transformers looks for this format.
            save_file(tensors, draft, metadata={"format": "pt"})
            draft.chmod(mode)  # the library puts a file in its place that only we may read
            draft.replace(target)
    except (OSError, SafetensorError, ValueError) as error:
        raise ConfigError(f"{file}: cannot be written: {_reason(error)}") from None


def _reason(error: Exception) -> object:
    return getattr(error, "strerror", None) or error


class Presenter:
    """Turns values into JSON's types. Tensors and bytes are described, and saved if there is a folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._taken: set[str] = set()
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--output {folder}: cannot be made a folder: {error.strerror}") from None

    def present(self, value: Any, *path: object) -> Any:
        if isinstance(value, Mapping):
            for key in value:
                if isinstance(key, int) and str(key) in value:
                    raise PayloadError(f"a dict has the keys {key} and '{key}', which are one key in JSON")
            return {key: self.present(item, *path, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.present(item, *path, index) for index, item in enumerate(value)]
        if isinstance(value, bytes):
            return {"bytes": len(value)} | self._save(value, path, ".bin")
        if isinstance(value, np.ndarray):
            return _describe(value) | self._save(value, path, ".npy")
        if is_tensor(value):
            return _describe(value) | self._save(value, path, ".safetensors")
        return _plain(value)

    def _save(self, value: Any, path: tuple[object, ...], suffix: str) -> dict[str, str]:
        if self._folder is None:
            return {}
        file = self._folder / (self._new_name(path) + suffix)
        try:
            if isinstance(value, bytes):
                file.write_bytes(value)
            elif isinstance(value, np.ndarray):
                np.save(file, value, allow_pickle=False)
            else:
                write_safetensors(file, {file.stem: value})
        except OSError as error:
            raise ConfigError(f"{file}: cannot be written: {error.strerror}") from None
        return {"file": str(file)}

    def _new_name(self, path: tuple[object, ...]) -> str:
        """Keys are the handler's to choose, and must not lead out of the folder or onto each other."""
        parts = (re.sub(r"[^A-Za-z0-9_]", "_", str(part)) or "_" for part in path)
        stem = ".".join(parts)[:_NAME_CHARACTERS]
        name = stem
        copy = 1
        while name.lower() in self._taken:
            copy += 1
            name = f"{stem}-{copy}"
        self._taken.add(name.lower())
        return name


def _describe(tensor: Any) -> dict[str, Any]:
    described = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    # Packed 4-bit floats have no Python value.
    if 0 < math.prod(tensor.shape) <= _SHOWN_ELEMENTS and "float4" not in described["dtype"]:
        described["values"] = _plain(tensor.tolist())
    return described


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    fits_json = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
    return value if fits_json else str(value)
