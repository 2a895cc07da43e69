"""vLLM's time to the first token: split by our connector, split by its own NIXL connector, and unsplit.

python -m benchmarks.vllm_split [--tokens 128 512 1024] [--rounds 9]
"""

import argparse
import contextlib
import json
import random
import signal
import time
from collections.abc import Callable
from functools import partial

from benchmarks.handoff.ratios import ratio, shown
from benchmarks.pipelines import quiet_cluster
from tests.support.cluster import Cluster, reserved_port
from tests.vllm.engines import Engine, Split

FLAGS = ("--max-num-batched-tokens", "2048")
Side = Callable[[list[int]], list[int]]  # from a prompt to its first token


def _nixl(cluster: Cluster, stack: contextlib.ExitStack) -> Side:
    """The caller does what vLLM's proxy would, so that this peer pays for no proxy.

    Each of its engines spins a core even when idle, so it is frozen while it is not needed.
    """
    prefill, decode = (Engine(cluster, name, stack) for name in ("nixl-prefill", "nixl-decode"))
    for engine, kv_role in ((prefill, "kv_producer"), (decode, "kv_consumer")):
        env = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(stack.enter_context(reserved_port())),
            "UCX_NET_DEVICES": "lo",
        }
        engine.start(*FLAGS, transfer={"kv_connector": "NixlConnector", "kv_role": kv_role}, env=env)
    for engine in (prefill, decode):
        engine.wait().signal(signal.SIGSTOP)

    def first_token(prompt: list[int]) -> list[int]:
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        prefill.signal(signal.SIGCONT)
        handed_on = json.loads(prefill.call("/v1/completions", body))["kv_transfer_params"]
        assert handed_on["do_remote_prefill"]
        decode.signal(signal.SIGCONT)
        tokens = decode.tokens(prompt, 1, kv_transfer_params=handed_on)
        for engine in (prefill, decode):
            engine.signal(signal.SIGSTOP)
        return tokens

    return first_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 1024])
    parser.add_argument("--rounds", type=int, default=9)
    arguments, source = parser.parse_args(), random.Random(1)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(quiet_cluster())
        split = Split(stack.enter_context(quiet_cluster()), stack, transfer={"same_host": True}).start(*FLAGS)
        ours = partial(split.decode.tokens, count=1)
        unsplit = partial(Engine(cluster, "alone", stack).start(*FLAGS).wait().tokens, count=1)
        sides, asked = {"ours": ours, "unsplit": unsplit, "NIXL": _nixl(cluster, stack)}, 0
        print(
            "| tokens | ours, ms | unsplit | NIXL | ours / unsplit | ours / NIXL |",
            "| --- " * 6 + "|",
            sep="\n",
        )
        for length in arguments.tokens:
            times: dict[str, list[float]] = {name: [] for name in sides}
            for _ in range(arguments.rounds + 1):
                prompt, tokens = source.choices(range(100, 40_000), k=length), set()
                for name in source.sample(list(sides), len(sides)):
                    time.sleep(0.2)  # for the last side to finish its books
                    began = time.perf_counter()
                    tokens.update(sides[name](prompt))
                    times[name].append(1000 * (time.perf_counter() - began))
                asked += 1
                assert len(tokens) == 1, "the engines disagree"
            alone, nixl = (ratio(name, times["ours"][1:], times[name][1:]) for name in ("unsplit", "NIXL"))
            medians = " | ".join(f"{each:.0f}" for each in (alone["ours"], alone["peer"], nixl["peer"]))
            print(f"| {length} | {medians} | {shown(alone)} | {shown(nixl)} |", flush=True)
        split.wait_until_empty()
        assert split.loaded() == asked, "decode computed a prompt itself"


if __name__ == "__main__":
    main()
