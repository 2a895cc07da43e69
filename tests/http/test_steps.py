"""JSON that is read and written in steps equals JSON that is not, and no step holds the event loop up."""

import asyncio
import base64
import gc
import json
import time
import zlib

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from disagg_transfer.http import content, decoding
from disagg_transfer.http.errors import HttpError
from disagg_transfer.http.memory import Memory, Share
from disagg_transfer.http.workspace import Workspace
from disagg_transfer.limits import GIB
from tests.http.in_process import App
from tests.support.cluster import PATIENCE_S

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

texts = st.text('"\\/u_,:[]{}\n aé€😀', max_size=40)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=15,
)


def decoded_in_windows(text, window_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "WINDOW_BYTES", window_bytes)
        return decoding.Decoder(Workspace(Share(Memory(GIB))), GIB, stand_ins=False).decode(text, "it")


@seeded
@given(documents, st.integers(20, 60), st.booleans(), st.sampled_from([None, 0, 30]))
@example(["😀" * 30], 20, True, None)
def test_a_document_is_read_alike_wherever_the_windows_end(document, window_bytes, is_ascii, indent):
    text = json.dumps(document, ensure_ascii=is_ascii, indent=indent).encode()
    assert repr(decoded_in_windows(text, window_bytes)) == repr(document)


@seeded
@given(
    st.integers(0, 200), st.sampled_from([b"", *(bytes([mark]) for mark in b',:"[]{}\\1 \xff')]), st.data()
)
def test_damaged_text_is_refused_if_the_standard_parser_refuses_it(place, inserted, data):
    text = b'{"a": [1, 2.5, [], {}, [[3], "x\\"y"], "a long \\u00e9 string, [and] longer"], "b": {"e": null}}'
    place = 1 + place % len(text)
    text = text[:place] + inserted + text[place + data.draw(st.integers(0, 2)) :]
    window_bytes = data.draw(st.integers(20, 40))
    try:
        expected = json.loads(text.decode())
    except ValueError:
        with pytest.raises(HttpError):
            decoded_in_windows(text, window_bytes)
    else:
        assert decoded_in_windows(text, window_bytes) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"a": "%b", "a": 1}' % (b"x" * 50), "the key 'a' twice"),
        (b"[1,%b]" % (b" " * 50), "Expecting value"),
        (b"[1,%b,2]" % (b" " * 50), "Expecting value"),
        (b'{"a": 1,%b}' % (b" " * 50), "Expecting property name"),
        (b"[" * 200 + b"]" * 200, "too deeply"),
    ],
)
def test_a_fault_between_two_windows_is_found(text, cause):
    with pytest.raises(HttpError, match=cause):
        decoded_in_windows(text, 20)


@pytest.mark.parametrize("shape", [(40_000,), (3, 20_000), (20_000, 1, 3), (2, 2, 17_000), (20_000, 0)])
@pytest.mark.parametrize("coding", ["identity", "deflate"])
def test_a_large_result_is_written_whole(shape, coding):
    tensor = torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape)
    text = 'é\u2028"' * 100_000
    result = {
        "tensor": tensor,
        "list": [*range(20_000), float("inf"), None],
        "text": text,
        "raw": text.encode(),
    }
    body = App(result).post("generate", {}, {"Accept-Encoding": coding}).body
    answer = json.loads(zlib.decompress(body) if coding == "deflate" else body)
    assert answer["tensor"] == tensor.tolist()
    assert answer["list"] == [*range(20_000), "Infinity", None]
    assert answer["text"] == base64.b64decode(answer["raw"]).decode() == text


def test_the_json_before_binary_data_has_its_length_with_a_large_tensor_in_it():
    outputs = [{"name": "a"}, {"name": "b", "parameters": {"binary_data": True}}]
    app = App({"a": np.ones(40_000), "b": np.ones(300_000, np.uint8), "c": 1})
    answer = app.post("infer", {"inputs": [], "outputs": outputs})
    length = int(answer.headers["inference-header-content-length"])
    assert json.loads(answer.body[:length])["outputs"][0]["data"] == [1] * 40_000
    assert answer.body[length:] == b"\1" * 300_000


def test_a_route_may_overwrite_a_large_tensor_that_it_has_yielded():
    async def count(body, client):
        buffer = np.zeros(2 * content.STEP_VALUES, np.int8)
        for number in range(3):
            buffer[:] = number
            yield {"numbers": buffer}

    events = App(route=count).post("/own", {}).events
    assert [set(event["numbers"]) for event in events] == [{0}, {1}, {2}]


def test_the_objects_that_a_route_keeps_count_towards_the_limit():
    async def check():
        entered = asyncio.Event()

        async def keep(body, client):
            entered.set()
            await asyncio.Future()

        app = App(route=keep, max_held="8MiB")
        body = {"lists": [[0]] * 50_000}
        first = asyncio.create_task(app.ask("/own", body))
        await entered.wait()
        assert (await asyncio.wait_for(app.ask("/own", body), PATIENCE_S)).status == 429
        first.cancel()

    asyncio.run(check())


FLOATS = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [3000000], "data": [%b0.5]}]}'


@pytest.mark.parametrize(
    ("route", "template", "item", "count"),
    [("infer", FLOATS, b"0.5,", 2_999_999), ("generate", b'{"x": [%b[0]]}', b"[0],", 400_000)],
    ids=["floats", "lists"],
)
def test_a_health_check_never_waits_for_a_tenth_of_a_second_of_other_work(route, template, item, count):
    """In the process's own CPU time, to which a busy machine adds nothing."""

    async def longest_wait_s():
        app = App({})
        request = asyncio.create_task(app.ask(route, body))
        waits = []
        while not request.done():
            began = time.process_time()
            await asyncio.sleep(0.001)
            assert (await app.ask("/v2/health/live")).status == 200
            waits.append(time.process_time() - began)
        assert request.result().status == 200
        return max(waits)

    body = template % (item * count)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these two as in a front end's process
    gc.freeze()
    try:
        assert asyncio.run(longest_wait_s()) < 0.1
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)
