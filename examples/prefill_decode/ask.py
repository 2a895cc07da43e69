"""Asks the pipeline a question, and prints the answer as it is written."""

import argparse
import sys
from pathlib import Path

from disagg_transfer import Client, DisaggError, Restarted
from disagg_transfer.config import load_config


def ask(prompt: str, max_tokens: int) -> None:
    config = load_config(Path(__file__).with_name("pipeline.toml"))
    with Client(config.controller.address, pipeline=config.name) as client:
        request = client.submit({"prompt": prompt}, params={"max_tokens": max_tokens})
        try:
            for event in request.events():
                print(event.value["text"], end="", flush=True)
        except Restarted:
            print("\n[a worker was lost, and the next one answers differently]")
            print(request.result()["text"], end="")
        result = request.result()
    print(f"\n[{len(result['tokens'])} tokens, in batches of up to {result['largest_batch']}]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=64)
    try:
        ask(**vars(parser.parse_args()))
    except DisaggError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("\nCancelled.")  # closing the client has cancelled the request
