import os
import signal
import subprocess
import sys

import openai
import pytest

from disagg_transfer import RequestCancelled, RequestFailed
from disagg_transfer.config import load_config
from tests.http.calling import FrontEnd, wait_for_log
from tests.security.test_other_users import STRANGER, said
from tests.support.cluster import wait_until

pytestmark = pytest.mark.timeout(400)  # includes the model's download

PROMPTS = [
    "What is the capital of France?",
    "Explain, to somebody who has never seen a computer before, what a network does and why it is useful.",
    "Say hello in Japanese: こんにちは",
]
STORY = "Write a very long story about a dragon."
MAX_TOKENS, LAYERS = 16, 30
ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def pipeline(start_example):
    cluster = start_example("prefill_decode")
    cluster.spawn("decode.py", [sys.executable, cluster.folder / "decode.py"])
    cluster.spawn("chat.py", [sys.executable, cluster.folder / "chat.py", "--port=0"])
    return cluster


@pytest.fixture(scope="module")
def front(pipeline):
    return FrontEnd(int(wait_for_log(pipeline, "chat.py", r"serving http://127.0.0.1:(\d+)")[1]))


@pytest.fixture(scope="module")
def api(front):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
    url = f"http://127.0.0.1:{front.port}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
        yield client


@pytest.fixture(scope="module")
def chat(api):
    return api.chat.completions


def asking(prompt, **options):
    return {"model": "smol", "messages": [{"role": "user", "content": prompt}], **options}


@pytest.fixture(scope="module")
def expected(pipeline):
    """By prompt: the tokens and text of transformers' own `generate`, in one process."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = load_config(pipeline.config_file).role("prefill").options["model"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.set_num_threads(1)
    answers = {}
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        answers[prompt] = tokens, tokenizer.decode(tokens, skip_special_tokens=True)
    return answers


def submit(pipeline, prompt, max_tokens=MAX_TOKENS):
    return pipeline.client.submit({"prompt": prompt}, params={"max_tokens": max_tokens}, timeout=300)


def test_requests_join_and_leave_a_running_batch_and_get_a_single_process_s_tokens(pipeline, expected):
    story = submit(pipeline, STORY, max_tokens=2000)
    next(story.events())

    requests = {prompt: submit(pipeline, prompt) for prompt in PROMPTS}
    for prompt, request in requests.items():
        streamed, result = [event.value for event in request.events()], request.result()
        assert (result["tokens"], result["text"]) == expected[prompt]
        assert [value["token"] for value in streamed] == result["tokens"]
        assert "".join(value["text"] for value in streamed) == result["text"]
        assert result["largest_batch"] > 1 and result["reused_tokens"] == 16  # of the system prompt
        assert pipeline.client.trace(request.request_id)["jobs"][0]["stream"]["chunks"] == 1 + LAYERS

    assert story.cancel()
    with pytest.raises(RequestCancelled):
        story.result()
    assert submit(pipeline, PROMPTS[0], max_tokens=3).result()["largest_batch"] == 1
    pipeline.wait_until_empty()
    assert pipeline.worker("decode-0")["received_bytes"]["tcp"]
    assert not pipeline.client.violations()
    assert all(pipeline.worker(name)["cache_verified_bytes"] for name in ("prefill-0", "decode-0"))


def test_a_request_for_more_tokens_than_fit_fails_alone(pipeline, expected):
    with pytest.raises(RequestFailed, match="max_tokens is 100000"):
        submit(pipeline, PROMPTS[0], max_tokens=100_000).result()
    assert submit(pipeline, PROMPTS[0], max_tokens=1).result()["tokens"] == expected[PROMPTS[0]][0][:1]


def test_the_client_script_prints_the_answer(pipeline, expected):
    command = [sys.executable, pipeline.folder / "ask.py", PROMPTS[0], f"--max-tokens={MAX_TOKENS}"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[0] == expected[PROMPTS[0]][1] == "The capital of France is Paris."


def test_openai_s_client_gets_a_whole_answer_and_goes_on_with_the_conversation(chat, expected):
    tokens, text = expected[PROMPTS[0]]
    first = chat.create(**asking(PROMPTS[0], temperature=0, stop=None))
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == (text, "stop")
    assert first.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (first.usage.completion_tokens, first.usage.prompt_tokens) == (len(tokens), 37)

    follow_up = {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]}
    messages = [*asking(PROMPTS[0])["messages"], first.choices[0].message, follow_up]
    second = chat.create(model="smol", messages=messages, max_tokens=8)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens > first.usage.total_tokens
    assert second.usage.prompt_tokens_details.cached_tokens == 32  # the first turn's full pages


def test_openai_s_client_gets_a_streamed_answer(chat, expected):
    options = {"max_completion_tokens": MAX_TOKENS, "stream_options": {"include_usage": True}}
    with chat.stream(**asking(PROMPTS[1], **options)) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        answer = stream.current_completion_snapshot
    (choice,) = answer.choices
    assert "".join(pieces) == choice.message.content == expected[PROMPTS[1]][1]
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert len(pieces) == answer.usage.completion_tokens == MAX_TOKENS


def test_openai_s_defaults_may_be_spelled_out(chat):
    defaults = {"temperature": 1, "top_p": 1.0, "frequency_penalty": 0, "presence_penalty": 0.0, "n": 1}
    defaults |= {"logprobs": False, "logit_bias": {}, "stop": [], "store": False, "modalities": ["text"]}
    defaults |= {"tools": [], "tool_choice": "none", "parallel_tool_calls": True, "service_tier": "auto"}
    defaults |= {"response_format": {"type": "text"}, "seed": 7}
    assert chat.create(**asking(PROMPTS[0], max_tokens=1, **defaults)).choices[0].message.content == "The"


def test_openai_s_client_finds_the_model(api):
    (model,) = api.models.list()
    assert api.models.retrieve(model.id).id == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_stream_ends_with_done(front):
    assert front.ask(ROUTE, asking("Hi", max_tokens=1, stream=True)).body.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"top_p": 0.5}, "top_p"),
        ({"stop": "."}, "stop"),
        ({"temperature": 0.7}, "temperature"),
        ({"n": 2}, "`n` other than 1"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"max_tokens": 100_000, "stream": True}, "leaves room"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": "Hi", "name": "Ada"}]}, "name"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (asking("a " * 5000), "the cache holds 4096"),
    ],
)
def test_what_is_not_supported_gets_an_error_in_openai_s_shape(chat, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        chat.create(**asking("Hi") | options)
    assert raised.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body", [b"{", b"[]", asking("\ud800"), {"\ud800": 1}, asking("Hi", max_tokens=10**30)]
)
def test_a_malformed_body_is_the_caller_s_fault(front, body):
    answer = front.ask(ROUTE, body)
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")


def test_the_front_end_s_guard_and_limit_hold_for_the_chat_route(front):
    for headers in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
        assert front.ask(ROUTE, asking("Hi"), headers).status == 403
    assert front.ask(ROUTE, b"", {"Content-Length": 2 << 20}).status == 413


def test_another_user_is_refused(front):
    program = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("POST", sys.argv[2], "{}")
print(connection.getresponse().status)
"""
    assert said(STRANGER, program, str(front.port), ROUTE).strip() == "403"


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_the_answer(pipeline, front, stream):
    def count(state):
        return pipeline.client.status()["requests"]["by_state"].get(state, 0)

    before = count("cancelled")
    with front.begin(ROUTE, asking(STORY, max_tokens=2000, stream=stream)):
        wait_until(lambda: count("decode_running"))
    wait_until(lambda: count("cancelled") == before + 1)


def test_a_stream_that_fails_midway_ends_with_an_error(pipeline, chat):
    chunks = chat.create(**asking(STORY, max_tokens=2000, stream=True))
    assert pipeline.client.cancel(next(chunks).id)
    with pytest.raises(openai.APIError, match="cancelled"):
        list(chunks)


@pytest.mark.slow  # and last, since it replaces the worker
def test_after_a_decode_worker_is_killed_the_next_goes_on_and_no_token_comes_twice(pipeline, chat):
    whole = submit(pipeline, STORY, max_tokens=100).result()
    beside = submit(pipeline, STORY, max_tokens=100)  # its result tells what the chat's answer does not
    chunks = chat.create(**asking(STORY, max_tokens=100, stream=True))
    received = [next(chunks) for _ in range(5)]
    daemon = pipeline.worker("decode-0")["pid"]
    pipeline.kill("decode.py")
    os.kill(daemon, signal.SIGKILL)
    pipeline.start_worker("decode", "decode-1")
    pipeline.spawn("decode.py", [sys.executable, pipeline.folder / "decode.py", "decode-1"])

    *pieces, last = (chunk.choices[0] for chunk in [*received, *chunks])
    assert "".join(piece.delta.content for piece in pieces) == whole["text"]
    assert (len(pieces), last.finish_reason) == (100, "length")
    assert pipeline.client.status(received[0].id)["attempts"]["decode"] > 1
    assert [event.value["token"] for event in beside.events()] == beside.result()["tokens"] == whole["tokens"]
    assert beside.result()["resumed_tokens"] == 0  # the canary had not read all the pages behind them
    assert not pipeline.client.violations()
