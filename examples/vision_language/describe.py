"""Asks a question about any number of pictures. It starts the pipeline, unless that is running."""

import argparse
import contextlib
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from disagg_transfer import Client, DisaggError, Unreachable
from disagg_transfer.config import load_config

FILE = Path(__file__).with_name("pipeline.toml")


@contextlib.contextmanager
def pipeline() -> Iterator[Client]:
    config = load_config(FILE)
    address = config.controller.address
    with contextlib.ExitStack() as stack:
        try:
            with Client(address, connect_timeout=1, pipeline=config.name) as client:
                client.status()
        except Unreachable:
            print("Starting the pipeline...", file=sys.stderr)
            command = [sys.executable, "-m", "disagg_transfer", "up", "-c", str(FILE), "--log-level=warning"]
            up = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(up.send_signal, signal.SIGINT)
            if not (up.stdout and up.stdout.readline()):  # it prints a line when it is ready
                sys.exit("The pipeline did not start.")
        yield stack.enter_context(Client(address, pipeline=config.name))


def ask(question: str, pictures: list[Path], max_tokens: int) -> None:
    inputs = {"question": question, "pictures": [path.read_bytes() for path in pictures]}
    with pipeline() as client:
        print(client.run(inputs, params={"max_tokens": max_tokens})["text"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("pictures", nargs="*", type=Path)
    parser.add_argument("--max-tokens", type=int, default=48)
    try:
        ask(**vars(parser.parse_args()))
    except (DisaggError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("\nCancelled.")
