"""Serves the pipeline as OpenAI's /v1/chat/completions and /v1/models."""

import argparse
import json
import sys
import time
import uuid
import zlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from disagg_transfer import AsyncClient, DisaggError, InvalidRequest
from disagg_transfer.config import load_config
from disagg_transfer.http import serve_routes

Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]
Empty = Annotated[list[Any], msgspec.Meta(max_length=0)]
DEFAULT_MAX_TOKENS = 256
# OpenAI's defaults, which many clients spell out, and other values that change nothing here.
SAME_AS_ABSENT: dict[str, list[Any]] = {
    "temperature": [1, 0],
    "top_p": [1],
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "stop": [[]],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "metadata": [{}],
}
CONFIG_FILE = Path(__file__).with_name("pipeline.toml")
MODEL = load_config(CONFIG_FILE).role("prefill").options["model"]
STARTED_AT = int(time.time())


class Part(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]
    # An earlier answer may come back with these.
    annotations: Empty = []
    tool_calls: Empty = []

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(x.text for x in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool = False
    include_obfuscation: bool = True  # it only pads the chunks


class Chat(msgspec.Struct, forbid_unknown_fields=True):
    """All that is supported. To ignore `tools` or `stop` would give an answer that only looks right."""

    model: str
    messages: list[Message]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    seed: int = 0  # decode is greedy, so every seed gives the same answer
    user: str = ""

    def __post_init__(self) -> None:
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens differ")


def without_nulls(value: Any, depth: int = 3) -> Any:
    """To OpenAI, null is the default. A message lies three deep."""
    if isinstance(value, dict) and depth:
        return {key: without_nulls(item, depth - 1) for key, item in value.items() if item is not None}
    if isinstance(value, list) and depth:
        return [without_nulls(item, depth - 1) for item in value]
    return value


def chat_of(body: Any) -> Chat:
    body = without_nulls(body)
    if isinstance(body, dict):
        for name, allowed in SAME_AS_ABSENT.items():
            if body.pop(name, allowed[0]) not in allowed:
                raise InvalidRequest(
                    f"not supported: `{name}` other than {' or '.join(map(json.dumps, allowed))}"
                )
    try:
        return msgspec.convert(body, Chat)
    except ValueError as error:
        raise InvalidRequest(f"invalid or not supported: {error}") from None


async def model(body: None, client: AsyncClient) -> Json:
    return {"id": MODEL, "object": "model", "created": STARTED_AT, "owned_by": "disagg-transfer"}


async def models(body: None, client: AsyncClient) -> Json:
    return {"object": "list", "data": [await model(body, client)]}


async def completions(body: Any, client: AsyncClient) -> Json | AsyncGenerator[Json | str, None]:
    chat = chat_of(body)
    messages = [message.plain() for message in chat.messages]
    # Each turn repeats the first question, which so leads to the workers that have the conversation's pages.
    opening = next((message for message in messages if message["role"] == "user"), None)
    call: Json = {
        "inputs": {"messages": messages},
        "params": {"max_tokens": chat.max_completion_tokens or chat.max_tokens or DEFAULT_MAX_TOKENS},
        "affinity": str(zlib.crc32(ascii(opening).encode())),
        "request_id": f"chatcmpl-{uuid.uuid4().hex}",
    }
    heading = {"id": call["request_id"], "created": int(time.time()), "model": MODEL}
    if chat.stream:
        return chunks(client, call, heading | {"object": "chat.completion.chunk"}, chat.stream_options)
    result = await client.run(**call)
    message = {"role": "assistant", "content": result["text"]}
    choice = {"index": 0, "message": message, "finish_reason": result["finish_reason"]}
    return heading | {"object": "chat.completion", "choices": [choice], "usage": usage(result)}


async def chunks(
    client: AsyncClient, call: Json, heading: Json, options: StreamOptions
) -> AsyncGenerator[Json | str, None]:
    def chunk(delta: Json, finish_reason: str | None = None) -> Json:
        return heading | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    request = await client.submit(**call)
    # The role waits for the first token, since an error before any chunk still gets its own status.
    first = {"role": "assistant"}
    async for event in request.events():
        yield chunk(first | {"content": event.value["text"]})
        first = {}
    result = await request.result()
    yield chunk({}, result["finish_reason"])
    if options.include_usage:
        yield heading | {"choices": [], "usage": usage(result)}
    yield "[DONE]"


def usage(result: Json) -> Json:
    prompt, completion = result["prompt_tokens"], len(result["tokens"])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": result["reused_tokens"]},
    }


def error_body(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 429 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    routes: dict[str, Any] = {
        "/v1/chat/completions": completions,
        "GET /v1/models": models,
        f"GET /v1/models/{MODEL}": model,
    }
    try:
        serve_routes(CONFIG_FILE, routes, error_body=error_body, **vars(parser.parse_args()))
    except DisaggError as error:
        sys.exit(str(error))
