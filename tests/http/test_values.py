"""A value crosses the front end unchanged, or is refused with the cause."""

import json

import numpy as np
import pytest
import torch

from disagg_transfer.payload import registry
from tests.http.in_process import App

HEADING = {"model_name": "default", "model_version": "1"}
AS_FORM = {"Content-Type": "multipart/form-data; boundary=B"}


def form(data, headers=b"", name=b"x"):
    return b'--B\r\nContent-Disposition: form-data; name="%b"\r\n%b\r\n%b\r\n--B--' % (name, headers, data)


def streamed(*values):
    async def events():
        for value in values:
            yield value

    async def route(body, client):
        return events()

    return App(route=route).post("/own", {})


def as_a_browser_reads(body):
    """The data of each event, by the HTML standard's rules."""
    events = []
    lines = []
    for line in body.splitlines():
        if line.startswith(b"data: "):
            lines.append(line.removeprefix(b"data: ").decode())
        elif lines and not line:
            events.append("\n".join(lines))
            lines = []
    return events


def test_a_route_s_strings_keep_their_line_ends():
    texts = ["def f():\n", "\n", "", "\n\n a\n\nb", "a\x0b\u2028"]
    assert as_a_browser_reads(streamed(*texts).body) == texts


def test_a_carriage_return_which_no_event_can_hold_is_refused():
    answer = streamed("a\r\n")
    assert (answer.status, "carriage return" in answer.json["error"]) == (500, True)


@pytest.mark.parametrize(
    ("shape", "sent", "expected"),
    [
        ([-1], "hello", ["hello"]),
        ([1], "hello", ["hello"]),
        ([-1], ["a", "b"], ["a", "b"]),
        ([-1, -1], ["a", "b"], [["a", "b"]]),
        ([], "hello", "hello"),
    ],
)
def test_declared_text_has_its_declared_dimensions(shape, sent, expected):
    app = App(inputs={"x": {"datatype": "BYTES", "shape": shape}})
    app.post("generate", {"x": sent})
    assert app.calls[0].inputs == {"x": expected}


def test_empty_rows_of_text_keep_their_number():
    app = App()
    app.post("infer", {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [2, 0], "data": []}]})
    assert app.calls[0].inputs == {"x": [[], []]}


@pytest.mark.parametrize("key", ["final", "error", "pipeline_role", "model_name", "model_version"])
def test_a_handler_s_key_does_not_pass_for_the_front_end_s_in_a_stream(key):
    value = {key: False, "text": "a"}
    assert App(value, [value]).post("generate_stream", {}).events == [
        HEADING | {"pipeline_role": "a", "value": value},
        HEADING | {"final": True, "value": value},
    ]


def test_nor_does_it_in_a_whole_answer():
    assert App({"model_name": "b"}).post("generate", {}).json == HEADING | {"value": {"model_name": "b"}}
    assert App(HEADING | {"final": 1}).post("generate", {}).json == HEADING | {"final": 1}


def output(value, datatype=None, shape=(-1,)):
    declared = {"y": {"datatype": datatype, "shape": list(shape)}} if datatype else {}
    answer = App({"y": value}, outputs=declared).post("infer", {"inputs": []})
    if answer.status != 200:
        return answer.status, answer.json["error"]
    (entry,) = answer.json["outputs"]
    return entry["datatype"], entry["shape"], entry["data"]


@pytest.mark.parametrize(
    "value",
    [
        [np.float32(0.5), np.float64(2)],
        [torch.tensor(0.5), 2],
        np.array([0.5, 2]),
        torch.tensor([0.5, 2], dtype=torch.bfloat16),
    ],
)
def test_a_declared_output_has_its_datatype_and_dimensions(value):
    assert output(value, "FP32") == ("FP32", [2], [0.5, 2])
    assert output(value, "FP32", [-1, 2]) == ("FP32", [1, 2], [0.5, 2])
    assert output([value, value], "FP32", [-1, 2]) == ("FP32", [2, 2], [0.5, 2, 0.5, 2])


@pytest.mark.parametrize(
    ("value", "datatype", "cause"),
    [
        ({"a": 1}, "FP32", "not FP32"),
        ([1, [2]], "FP32", "not FP32"),
        (np.array([0.5]), "INT32", "not INT32"),
        (np.array([300]), "UINT8", "UINT8 cannot"),
        (np.array([1e39]), "FP32", "FP32 cannot"),
        (np.ones((2, 2), np.float32), "FP32", "declared FP32 [-1]"),
    ],
)
def test_an_output_that_cannot_be_as_declared_is_an_error(value, datatype, cause):
    status, message = output(value, datatype)
    assert (status, cause in message) == (500, True), message


def test_an_integer_is_not_rounded_to_share_a_datatype():
    assert output([2**53, 0.5]) == ("FP64", [2], [2**53, 0.5])
    for numbers in ([2**53 + 1, 0.5], [2**64, 1]):
        datatype, _, (text,) = output(numbers)
        assert (datatype, json.loads(text)) == ("BYTES", numbers)


@pytest.mark.parametrize(
    ("route", "body", "headers"),
    [
        ("generate", b'{"x": 1, "x": 2}', {}),
        ("generate", b'{"a": [{"x": 1, "\\u0078": 2}]}', {}),
        ("generate", form(b'{"x": 1, "x": 2}', name=b"parameters"), AS_FORM),
        ("infer", b'{"inputs": [], "parameters": {"x": 1, "x": 2}}', {}),
        ("/own", b'{"x": 1, "x": 2}', {}),
    ],
)
def test_a_key_that_a_body_has_twice_is_refused(route, body, headers):
    answer = App(route=lambda body, client: pytest.fail("it was called")).post(route, body, headers)
    assert (answer.status, "the key 'x' twice" in answer.json["error"]) == (400, True)


@pytest.mark.parametrize("route", ["generate", "generate_stream", "infer"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [({1: "a", "1": "b"}, "keys 1 and '1'"), ({"at": np.zeros(1, "M8[ns]")}, "datetime64[ns]")],
)
def test_a_result_that_json_would_change_is_an_error(route, value, cause):
    answer = App({"y": value}).post(route, {"inputs": []})
    assert (answer.status, cause in answer.json["error"]) == (500, True)


@pytest.mark.parametrize("route", ["generate", "infer"])
@pytest.mark.parametrize("plain", ["a", b"a", 1, 0.5, [0.5], {"a": 1}])
def test_a_registered_type_is_answered_as_its_plain_form(route, plain):
    body = {"inputs": [], "id": "a"}
    app = App({"y": registry.restored("unknown here", plain)})
    assert app.post(route, body).json == App({"y": plain}).post(route, body).json


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        ("é".encode("utf-8-sig"), b""),
        ("é".encode("utf-8-sig"), b"Content-Type: text/plain; charset=UTF-8\r\n"),
        ("é".encode("latin-1"), b"Content-Type: text/plain; charset=ISO-8859-1\r\n"),
    ],
)
def test_a_form_s_field_arrives_as_the_text_that_was_meant(data, headers):
    app = App()
    app.post("generate", form(data, headers), AS_FORM)
    assert app.calls[0].inputs == {"x": "é"}


@pytest.mark.parametrize(
    ("data", "headers", "cause"),
    [
        (b"YQ==", b"Content-Transfer-Encoding: base64\r\n", "Content-Transfer-Encoding"),
        (b"a\0", b"Content-Type: text/plain; charset=utf-16le\r\n", "charset"),
    ],
)
def test_a_form_s_field_in_another_encoding_is_refused(data, headers, cause):
    answer = App().post("generate", form(data, headers), AS_FORM)
    assert (answer.status, cause in answer.json["error"]) == (400, True)
