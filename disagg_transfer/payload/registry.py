"""Classes that travel in a plain form. A payload holds only their names, and a reader looks those up here."""

import dataclasses
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload import markers
from disagg_transfer.payload.plain_forms import name_of, named, unnamed

ITERATOR_ADVICE = (
    "make a list of it. To send items as they come, use `client.open` and `request.send`, or in a handler "
    "`job.stream`"
)
TYPE_KEY = "__registered_type__"
FORM_KEY = "value"

T = TypeVar("T")


class _Registration(NamedTuple):
    cls: type
    name: str
    to_payload: Callable[[Any], Any]
    from_payload: Callable[[Any], Any]
    subclasses: bool


by_class: dict[type, _Registration] = {}
by_name: dict[str, _Registration] = {}
_OWN_TYPES = (object, type(None), bool, int, float, str, bytes, list, tuple, dict, np.ndarray)


def register_type(
    cls: type[T],
    name: str,
    to_payload: Callable[[T], Any],
    from_payload: Callable[[Any], T],
    *,
    subclasses: bool = False,
) -> None:
    """Lets payloads hold instances of a class. Call it both where they are sent and where they are read.

    A process that has not registered `name` gets the plain form instead of an instance. If it passes that
    object on, a later reader can still restore it.

    Args:
        cls: The class.
        name: The name under which instances travel. It must be the same in every process.
        to_payload: Turns an instance into its plain form, which is anything that a payload can hold. Only
            None, a bool or a registered type cannot be the whole form.
        from_payload: Makes an instance from the plain form.
        subclasses: Also send instances of subclasses in this form. Otherwise they raise PayloadError until
            their own class is registered.

    Raises:
        ValueError: `name` is empty or belongs to another class, or `cls` needs no registration.
    """
    if not (
        isinstance(cls, type) and isinstance(name, str) and callable(to_payload) and callable(from_payload)
    ):
        raise TypeError("register_type takes a class, a name, and two functions")
    is_tensor = cls is getattr(sys.modules.get("torch"), "Tensor", None)
    if cls in _OWN_TYPES or is_tensor or cls.__module__ == markers.__name__:
        raise ValueError(f"{cls.__qualname__} travels as it is, so it cannot be registered")
    if not (name and name.isprintable()):
        raise ValueError(f"a type's name must be printable and not empty, and is {name!r}")
    holder = by_name.get(name)
    if holder and not _is_defined_again(holder.cls, cls):
        full_name = f"{holder.cls.__module__}.{holder.cls.__qualname__}"
        raise ValueError(f"the name {name!r} is registered already, for {full_name}")
    registration = _Registration(cls, name, to_payload, from_payload, subclasses)
    by_class[cls] = registration
    by_name[name] = registration


def _is_defined_again(old: type, new: type) -> bool:
    """Whether `new` repeats `old`, as when a notebook's cell runs twice or a script is also imported."""
    if old.__qualname__ != new.__qualname__:
        return False
    old_file = getattr(sys.modules.get(old.__module__), "__file__", None)
    new_file = getattr(sys.modules.get(new.__module__), "__file__", None)
    is_same_file = old_file is not None and old_file == new_file
    return is_same_file or old.__module__ == new.__module__


def tagged(value: Any) -> dict[str, Any] | None:
    """The dict that stands for the value in a payload, if its class is registered or it came with a name."""
    if name := name_of(value):
        return {TYPE_KEY: name, FORM_KEY: unnamed(value)}
    if not by_class:
        return None
    found = _registration(type(value))
    if found is None:
        return None
    try:
        form = found.to_payload(value)
    except Exception as error:
        raise PayloadError(f"to_payload of {found.name!r} raised {error!r}") from error
    if form is None or type(form) is bool or name_of(form) or _registration(type(form)):
        raise PayloadError(
            f"to_payload of {found.name!r} returned a {type(form).__qualname__}, which could not keep that "
            "name in a role that lacks the registration: put it in a list"
        )
    return {TYPE_KEY: found.name, FORM_KEY: form}


def _registration(kind: type) -> _Registration | None:
    bases = [by_class[base] for base in kind.__mro__ if base in by_class]
    for base in bases:
        if base.cls is kind or base.subclasses:
            return base
    if bases:
        raise PayloadError(
            f"this {kind.__qualname__} would arrive as a {bases[0].cls.__qualname__}: register it too, "
            f"or pass `subclasses=True` for {bases[0].name!r} if nothing is lost by that"
        )
    return None


def is_tagged(node: dict[Any, Any]) -> bool:
    return len(node) == 2 and type(node.get(TYPE_KEY)) is str and FORM_KEY in node


def restored(name: str, form: Any) -> Any:
    if name not in by_name:
        return named(form, name)
    try:
        return by_name[name].from_payload(form)
    except Exception as error:
        raise PayloadError(f"from_payload of {name!r} raised {error!r}") from error


def refusal(value: Any) -> PayloadError:
    """Says how a value that cannot travel could."""
    kind = type(value)
    to_payload = "to_payload"
    from_payload = "from_payload"
    name = kind.__name__
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    advice = "convert it to dicts, lists, numbers, strings, bytes, tensors or arrays"
    if isinstance(value, Enum):
        advice = "send its `value`"
        to_payload = "lambda member: member.value"
        from_payload = name
    elif isinstance(value, set | frozenset | range):
        advice = "send `list(value)`"
    elif isinstance(value, Iterator | AsyncIterator):
        return PayloadError(f"a value of type {kind.__qualname__} cannot be sent: {ITERATOR_ADVICE}")
    elif dataclasses.is_dataclass(value):
        advice = "send `vars(value)`"
        if not hasattr(kind, "__post_init__"):  # the constructor would run that a second time
            to_payload = "vars"
            from_payload = f"lambda fields: {name}(**fields)"
    elif "PIL" in packages:
        advice = "send its file's bytes"
    return PayloadError(
        f"a value of type {kind.__qualname__} cannot be sent: {advice}, or call "
        f'disagg_transfer.register_type({name}, "{name}", {to_payload}, {from_payload}) at both ends'
    )
