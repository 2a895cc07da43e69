"""What Triton's, KServe's and MLServer's clients send, and what callers get wrong."""

import json
import struct

import numpy as np
import pytest
import torch

from disagg_transfer import InvalidRequest
from tests.http.in_process import App

RAW = {"Inference-Header-Content-Length": "0"}
ODD = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.5])


def declaring(datatype, shape, result=None):
    return App(result, inputs={"x": {"datatype": datatype, "shape": shape}})


def infer(app, datatype, data):
    return app.post("infer", {"inputs": [{"name": "x", "datatype": datatype, "shape": [2], "data": data}]})


def test_null_is_nan_in_a_tensor_of_floats_and_nowhere_else():
    app = declaring("FP16", [-1])
    infer(app, "FP16", [None, 1])
    app.post("generate", {"x": [None, 1]})
    assert [call.inputs["x"].isnan().tolist() for call in app.calls] == [[True, False]] * 2
    assert app.post("generate", {"x": None}).status == 400
    assert infer(App(), "INT8", [None, 1]).status == infer(App(), "FP32", ["1", 1]).status == 400


@pytest.mark.parametrize(("tensor", "shape"), [(ODD, [-1]), (ODD[0], []), (torch.ones(0, 3), [-1, 3])])
def test_a_tensor_that_is_written_can_be_read(tensor, shape):
    app = declaring("FP32", shape, {"x": tensor})
    sent = {"name": "x", "datatype": "FP32", "shape": list(tensor.shape), "data": [0] * tensor.numel()}
    app.post("infer", {"inputs": app.post("infer", {"inputs": [sent]}).json["outputs"]})
    app.post("generate", {"x": App({"x": tensor}).post("generate", {}).json["x"]})
    assert [repr(call.inputs["x"]) for call in app.calls[1:]] == [repr(tensor)] * 2


def test_generate_returns_the_id_that_it_was_given():
    app = App({"n": 1}, ["a"])
    assert app.post("generate", {"id": "42"}).json["id"] == "42"
    assert [event["id"] for event in app.post("generate_stream", {"id": "42"}).events] == ["42", "42"]
    assert App({"id": 7}).post("generate", {}).json["id"] == 7
    answer = App({"id": 7}).post("generate", {"id": "42"}).json
    assert (answer["id"], answer["value"]) == ("42", {"id": 7})


def test_beside_declared_inputs_other_keys_are_parameters():
    app = declaring("BYTES", [])
    app.post("generate", {"x": "a", "max_tokens": 5, "stream": False, "parameters": {"stop": ["."]}})
    assert app.calls[0].inputs == {"x": "a"}
    assert app.calls[0].params == {"max_tokens": 5, "stream": False, "stop": ["."]}
    assert "no input 'y'" in app.post("generate", {"x": "a", "y": [1]}).json["error"]
    assert "twice" in app.post("generate", {"x": "a", "n": 1, "parameters": {"n": 2}}).json["error"]


def test_a_raw_binary_request_takes_its_shape_from_the_declaration():
    app = declaring("INT16", [-1, 2], {"y": np.int8([1, 2])})
    answer = app.post("infer", struct.pack("<4h", 1, 2, 3, 4), RAW)
    assert app.calls[0].inputs["x"].tolist() == [[1, 2], [3, 4]]
    assert answer.body[int(answer.headers["inference-header-content-length"]) :] == b"\1\2"
    app = declaring("BYTES", [1])
    app.post("infer", b"\xff\xd8", RAW)
    assert app.calls[0].inputs == {"x": [b"\xff\xd8"]}


@pytest.mark.parametrize(
    ("app", "cause"),
    [
        (App(), "exactly one input"),
        (declaring("INT8", [-1, -1]), "more than one"),
        (declaring("INT16", [-1]), "has 3 bytes"),
        (declaring("INT8", [-1, 0]), "has 3 bytes"),
        (declaring("BYTES", [2]), "takes BYTES [2]"),
    ],
)
def test_a_raw_binary_request_that_does_not_fit_is_told_why(app, cause):
    answer = app.post("infer", b"abc", RAW)
    assert (answer.status, cause in answer.json["error"]) == (400, True), answer.body


@pytest.mark.parametrize("route", ["generate", "infer", "/own"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{}".encode("utf-16"), "is UTF-16"),
        ("{}".encode("utf-16-le"), "is UTF-16"),
        ("{}".encode("utf-32"), "is UTF-32"),
        ('{"a": "é"}'.encode("latin-1"), "not UTF-8"),
        (b"", "is empty"),
        (b"prompt=a+cat&n=2", "form-encoded"),
        (b'{"a": 1e999}', "1e999"),
    ],
)
def test_a_body_that_is_not_utf_8_json_is_told_what_it_is(route, body, cause):
    answer = App(route=lambda body, client: pytest.fail("it was called")).post(route, body)
    assert (answer.status, cause in answer.json["error"]) == (400, True), answer.body


def test_a_route_may_itself_be_an_async_generator():
    async def count(body, client):
        if body["to"] < 0:
            raise InvalidRequest("too low")
        for number in range(body["to"]):
            yield {"number": number}

    app = App(route=count)
    assert app.post("/own", {"to": 2}).events == [{"number": 0}, {"number": 1}]
    answer = app.post("/own", {"to": -1})
    assert (answer.status, json.loads(answer.body)) == (400, {"error": "too low"})
