"""Has the pipeline draw a prompt, and saves the image."""

import argparse
import contextlib
import sys
from pathlib import Path

from PIL import Image

from disagg_transfer import Client, DisaggError, Restarted
from disagg_transfer.config import load_config


def draw(prompt: str, steps: int, seed: int, output: Path) -> None:
    config = load_config(Path(__file__).with_name("pipeline.toml"))
    with Client(config.controller.address, pipeline=config.name) as client:
        request = client.submit({"prompt": prompt}, params={"steps": steps, "seed": seed})
        with contextlib.suppress(Restarted):  # the image comes all the same
            for event in request.events():
                print(f"\rStep {event.value['step']} of {event.value['steps']}", end="", flush=True)
        Image.fromarray(request.result()["image"]).save(output)
    print(f"\nSaved {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default="image.png")
    try:
        draw(**vars(parser.parse_args()))
    except DisaggError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("\nCancelled.")  # closing the client has cancelled the request
