"""No body gets a 5xx. The application is real, and its client packs what it is given and sends nothing."""

import copy
import gzip
import json
import struct

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from disagg_transfer.config.http import DATATYPES
from disagg_transfer.errors import Overloaded, RequestCancelled, RequestFailed, Unreachable
from disagg_transfer.http.errors import describe
from tests.http.in_process import App

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

PLAIN = App()
DECLARED = App(inputs={"x": {"datatype": "INT8", "shape": [-1, 2]}})
TAIL = struct.pack("<I2s", 2, b"hi") + b"\1\0"
INFER = {
    "id": "a",
    "parameters": {"timeout": 2000, "priority": 1, "affinity": "b", "binary_data_output": True},
    "inputs": [
        {"name": "x", "datatype": "INT8", "shape": [1, 2], "data": [[1, 2]]},
        {"name": "f", "datatype": "BF16", "shape": [1], "data": [0.5]},
        {"name": "s", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}},
        {"name": "b", "datatype": "BOOL", "shape": [2], "parameters": {"binary_data_size": 2}},
    ],
    "outputs": [{"name": "x", "parameters": {"binary_data": False}}],
}
GENERATE = {"id": "a", "x": [[1, 2]], "parameters": {"timeout": 2, "priority": 1, "affinity": "b"}}
FORM = b'--B\r\nContent-Disposition: form-data; name="x"\r\n\r\n[1, 2]\r\n--B--'
AS_FORM = {"content-type": "multipart/form-data; boundary=B"}
EDGES = [-1, 0, 2**31, 2**63, 2**64, 10**400, 1e300, float("nan"), "", "\ud800", "9" * 400 + "s", *DATATYPES]
values = st.recursive(
    st.sampled_from([None, True, *EDGES]) | st.integers(-2, 4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "\ud800"]), inner),
    max_leaves=4,
)


def post(route, body, headers=None, app=PLAIN):
    """Returns the status, the answer, and the client's arguments."""
    app.calls.clear()
    answer = app.post(route, body, headers)
    submitted = [(call.params, call.submission) for call in app.calls]
    calls = [(params, each.timeout_s, each._priority, each._affinity) for params, each in submitted]
    return answer.status, answer.body, calls


def infer(document, tail=TAIL):
    text = json.dumps(document).encode()
    return post("infer", text + tail, {"inference-header-content-length": str(len(text))})


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


def replaced(document, path, value):
    if not path:
        return value
    changed = copy.copy(document)
    changed[path[0]] = replaced(document[path[0]], path[1:], value)
    return changed


def check(status, answer, calls):
    assert status == 200 or (400 <= status < 500 and json.loads(answer)["error"]), answer


def test_the_unharmed_requests_reach_the_clients_arguments():
    assert infer(INFER)[::2] == (200, [({}, 0.002, 1, "b")])
    assert post("generate", json.dumps(GENERATE).encode(), app=DECLARED)[::2] == (200, [({}, 2.0, 1, "b")])
    assert post("generate", FORM, AS_FORM, DECLARED)[0] == 200


@seeded
@given(st.sampled_from(list(places(INFER))), values)
def test_any_value_anywhere_in_an_inference_request(path, value):
    check(*infer(replaced(INFER, path, value)))


@seeded
@given(st.sampled_from(list(places(GENERATE))), values, st.sampled_from([PLAIN, DECLARED]))
def test_any_value_anywhere_in_a_generate_request(path, value, app):
    check(*post("generate", json.dumps(replaced(GENERATE, path, value)).encode(), app=app))


@seeded
@given(st.sampled_from(DATATYPES), st.lists(st.sampled_from([0, 1, 2, 2**62])), st.binary(max_size=8))
@example("FP32", [2**62, 2**62, 0], b"")
@example("BYTES", [2**40, 0], b"")
def test_any_shape_over_any_binary_data(datatype, shape, tail):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(tail)}}
    check(*infer({"inputs": [entry]}, tail))


TEXT = json.dumps(INFER).encode()
WHOLE = [
    ("infer", TEXT + TAIL, {"inference-header-content-length": str(len(TEXT))}),
    ("generate", json.dumps(GENERATE).encode(), {}),
    ("generate", gzip.compress(json.dumps(GENERATE).encode(), mtime=0), {"content-encoding": "gzip"}),
    ("generate", FORM, AS_FORM),
]


@seeded
@given(st.sampled_from(WHOLE), st.integers(0, 500), st.binary(max_size=4), st.integers(0, 4))
def test_any_bytes_spliced_into_a_body(whole, place, inserted, removed):
    route, body, headers = whole
    place %= len(body)
    check(*post(route, body[:place] + inserted + body[place + removed :], headers))


@seeded
@given(st.sampled_from(WHOLE), st.integers(0, 500))
def test_a_cut_body_is_refused(whole, length):
    route, body, headers = whole
    assert post(route, body[: length % len(body)], headers)[::2] == (400, [])


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("inputs", 0, "data"), [1, 128], "a number that INT8 cannot"),
        (("inputs", 0, "data"), [1, 1.5], "1.5, which is not INT8"),
        (("inputs", 0, "data"), [[1], [2]], "does not fit its shape"),
        (("inputs", 1, "data"), [1e39], "a number that BF16 cannot"),
        (("inputs", 1, "name"), "x", "given twice"),
        (("inputs", 2, "datatype"), "FP16", "its shape takes 2"),
        (("inputs", 2, "shape"), [2], "not 2 strings"),
        (("inputs", 2, "shape"), [2**30], "that a payload holds"),
        (("inputs", 2), INFER["inputs"][3] | {"name": "c"}, "neither 0 nor 1"),
        (("inputs",), INFER["inputs"][:3], "2 bytes that belong to no input"),
        (("outputs", 0, "parameters"), {"classification": 3}, "not served"),
        (("parameters", "timeout"), 30, "microseconds"),
    ],
)
def test_what_would_arrive_changed_is_refused_with_its_cause(path, value, cause):
    status, answer, calls = infer(replaced(INFER, path, value))
    assert (status, calls) == (400, [])
    assert cause in json.loads(answer)["error"]


def test_json_is_bounded_in_depth_and_in_values_outside_strings():
    assert post("generate", b"[" * 100_000)[0] == 400
    assert post("generate", b'{"a": [' + b"[]," * 2_000_000 + b"0]}")[0] == 413
    assert post("generate", b'{"a": "' + b"[]," * 2_000_000 + b'"}')[0] == 200


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RequestFailed("no picture", "invalid"), 400),
        (RequestFailed("it died", "worker_lost"), 502),
        (Overloaded("full"), 429),
        (RequestCancelled("cancelled"), 499),
        (Unreachable("down"), 503),
    ],
)
def test_the_pipelines_errors_have_their_statuses(error, status):
    assert describe(error)[0] == status
