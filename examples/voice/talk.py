"""Answers a spoken question aloud, first with streaming and then without, and times the first audio."""

import argparse
import itertools
import sys
import time
import wave
from pathlib import Path

from disagg_transfer import Client, DisaggError, Request
from disagg_transfer.config import load_config


def record(request: Request, path: Path) -> float:
    """Writes each piece of audio as it arrives. Returns when the first did."""
    events = request.events()
    if (first := next(events, None)) is None:
        sys.exit("The model had nothing to say.")
    first_at = time.perf_counter()
    with path.open("wb", buffering=0) as file, wave.open(file, "wb") as audio:
        audio.setparams((1, 2, first.value["rate"], 0, "NONE", ""))
        for event in itertools.chain([first], events):
            audio.writeframes(event.value["samples"])
            print(event.value["text"], end="", flush=True)
    return first_at


def talk(question: Path, answer: Path, max_tokens: int) -> None:
    inputs, config = {"wav": question.read_bytes()}, load_config(Path(__file__).with_name("pipeline.toml"))
    with Client(config.controller.address, pipeline=config.name) as client:
        began = time.perf_counter()
        streamed = client.submit(inputs, params={"max_tokens": max_tokens, "streaming": True})
        streamed_s, result = record(streamed, answer) - began, streamed.result()
        print(
            f"\n\nheard: {result['question']}\nfirst audio with streaming:    {streamed_s:.1f} s", flush=True
        )

        began = time.perf_counter()
        whole = client.submit(inputs, params={"max_tokens": max_tokens, "streaming": False})
        next(whole.events(), None)
        print(f"first audio without streaming: {time.perf_counter() - began:.1f} s")
        if whole.result() != result:
            sys.exit(f"The text differs without streaming: {whole.result()['answer']}")
        print("The text is the same both ways.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", type=Path, help="a WAV file of up to 30 s")
    parser.add_argument("answer", type=Path, help="the WAV file to write")
    parser.add_argument("--max-tokens", type=int, default=120)
    try:
        talk(**vars(parser.parse_args()))
    except (DisaggError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("\nCancelled.")
