"""The requests and responses of `generate` and `generate_stream`: plain JSON, or a form."""

from collections.abc import Collection, Mapping
from typing import Any

from disagg_transfer.client.events import Event
from disagg_transfer.config import Config
from disagg_transfer.config.http import Declared
from disagg_transfer.http import documents
from disagg_transfer.http.call import Call, arguments_of, heading
from disagg_transfer.http.errors import HttpError, brief
from disagg_transfer.http.forms import Part, read_form
from disagg_transfer.http.tensors import Tensor, check_fit, check_names, flatten, nested

_STREAM_KEYS = ("pipeline_role", "final", "error")  # a caller tells the kinds of event apart by them


def parse(body: bytearray, headers: Mapping[str, str], config: Config) -> Call:
    declared, content_type = config.http.inputs, headers.get("Content-Type", "")
    # Any other type is read as JSON, because `curl -d` calls its body a form.
    if content_type.lower().startswith("multipart/form-data"):
        inputs = _fields(read_form(body, content_type), declared)
    elif not isinstance(inputs := documents.decode(body, "the body"), dict):
        raise HttpError('the body must be a JSON object, such as {"prompt": "a cat"}')
    request_id = None if "id" in declared else inputs.pop("id", None)
    arguments = arguments_of(request_id, inputs.pop("parameters", None))
    check_names(inputs, declared)
    if declared:
        inputs = {name: _fitted(name, value, declared[name]) for name, value in inputs.items()}
    return Call(inputs, arguments)


def _fields(parts: list[Part], declared: dict[str, Declared]) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for part in parts:
        what = f"the field {brief(part.name)}"
        is_numeric = part.name in declared and declared[part.name].datatype != "BYTES"
        if part.name == "parameters" or is_numeric or (part.is_json and not part.is_file):
            value = documents.decode(part.data, what)
        else:
            value = bytes(part.data) if part.is_file else part.text()
        found.setdefault(part.name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in found.items()}


def _fitted(name: str, value: Any, declared: Declared) -> Any:
    shape, items = flatten(value)
    shape = declared.padded(shape)
    try:
        check_fit(declared.datatype, shape, declared)
        tensor = Tensor.from_json(declared.datatype, shape, items)
    except ValueError as error:
        raise HttpError(f"input {name!r} {error}") from None
    return nested(items, shape) if declared.datatype == "BYTES" else tensor.to_payload()


def render(result: dict[str, Any], call: Call, config: Config) -> tuple[bytes, dict[str, str]]:
    return documents.encode(_beside(heading(config.name), result)), {"Content-Type": "application/json"}


def describe_event(event: Event, config: Config) -> dict[str, Any]:
    value = event.value
    if not isinstance(value, dict):
        is_answer = isinstance(value, str) and event.role == config.roles[-1].name
        value = {"text_output" if is_answer else "value": value}
    return _beside(heading(config.name) | {"pipeline_role": event.role}, value, _STREAM_KEYS)


def describe_result(result: dict[str, Any], config: Config) -> dict[str, Any]:
    """As a stream's last event."""
    return _beside(heading(config.name) | {"final": True}, result, _STREAM_KEYS)


def _beside(own: dict[str, Any], handlers: dict[str, Any], reserved: Collection[str] = ()) -> dict[str, Any]:
    """A handler's dict goes under `value` if one of its keys would pass for the front end's."""
    for key in (*own, *reserved):
        if key in handlers and not _repeats(handlers[key], own.get(key)):
            return own | {"value": handlers}
    return own | handlers


def _repeats(handlers: Any, own: Any) -> bool:
    return own is not None and type(handlers) is type(own) and bool(handlers == own)
