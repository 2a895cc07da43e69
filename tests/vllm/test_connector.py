"""vLLM split in two gives one engine's greedy tokens, whatever happens to the transfer."""

import contextlib
import inspect
import random
import re
import shutil
import signal
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg_transfer import Client
from tests.support.cluster import COMMAND, PATIENCE_S, ROOT, Cluster, reserved_port, wait_until
from tests.vllm.engines import (
    BLOCK_TOKENS,
    ENV,
    LOADING_S,
    MODEL,
    STEP_TOKENS,
    TOKEN_BYTES,
    Api,
    Engine,
    Split,
    connector,
    tokens_of,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def make_prompts(model):
    """Fifty passages of prose. Twenty share one of four prefixes, and some end at the edge of a block."""
    from transformers import AutoTokenizer

    text = " ".join(
        " ".join(inspect.getdoc(each) for each in (random, re, contextlib.ExitStack, uuid)).split()
    )
    tokens, source = AutoTokenizer.from_pretrained(model)(textwrap.fill(text))["input_ids"], random.Random(1)

    def passage(length):
        return tokens[(start := source.randrange(len(tokens) - length)) : start + length]

    prefixes = [passage(length) for length in (40, 64, 100, 130)]
    edges = [2 * BLOCK_TOKENS + more for more in (0, 1, 2)] + [STEP_TOKENS + more for more in (1, 2)]
    prompts = [passage(length) for length in edges + [source.randrange(40, 120) for _ in range(24)]]
    prompts += [prefixes[index % 4] + passage(source.randrange(40, 80)) for index in range(20)]
    source.shuffle(prompts)
    return [*prompts, passage(3 * STEP_TOKENS + 9)]


@contextlib.contextmanager
def new_cluster(folder):
    with contextlib.ExitStack() as stack:
        stack.callback((cluster := Cluster(folder)).stop)
        yield cluster, stack


def answers(api, prompts):
    """With a new salt, so that no engine has any of them cached."""
    salt = uuid.uuid4().hex
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda prompt: api.tokens(prompt, cache_salt=salt), prompts))


def of_one_engine(folder, model):
    with new_cluster(folder) as (cluster, stack):
        prompts = make_prompts(model)
        expected = answers(Engine(cluster, "alone", stack).start(model=model).wait(), prompts)
    assert len(prompts) == 50 and len(set(map(tuple, expected))) > 40
    return prompts, expected


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return of_one_engine(tmp_path_factory.mktemp("alone"), MODEL)


class TestOneSplit:
    @pytest.fixture(scope="class")
    @staticmethod
    def engines(tmp_path_factory, cases):
        with new_cluster(tmp_path_factory.mktemp("split")) as (cluster, stack):
            yield Split(cluster, stack).start()

    @pytest.fixture
    def split(self, engines):
        yield engines.wait()
        engines.wait_until_empty()

    def half_loaded(self, split, cases):
        """The long prompt, once its first layers are at decode. Prefill has three more steps to go."""
        connection = split.decode.begin(cases[0][-1], cache_salt=uuid.uuid4().hex)
        wait_until(lambda: split.cluster.client.status()["roles"][1]["running"], "the first layers")
        return connection

    def test_fifty_prompts_get_the_tokens_of_one_engine_and_decode_computes_none(self, split, cases):
        def computed():
            return split.decode.metric("prompt_tokens_by_source_total", source="local_compute")

        before, loaded = computed(), split.loaded()
        assert answers(split.decode, cases[0]) == cases[1]
        split.wait_until_empty()
        local = 50 - (split.loaded() - loaded)  # those that lacked fewer than `min_tokens`
        assert local < 5 and computed() - before <= 50 + 32 * local
        assert not split.cluster.client.violations()
        assert split.cluster.worker("decode-0")["cache_verified_bytes"] > 0

    def test_only_the_blocks_that_decode_lacks_are_sent(self, split, cases):
        def blocks_sent_for(prompt):
            before = split.cluster.worker("decode-0")["received_bytes"].get("tcp", 0)
            tokens = split.decode.tokens(prompt, cache_salt=salt)
            split.wait_until_empty()
            size = split.cluster.worker("decode-0")["received_bytes"].get("tcp", 0) - before
            return size // (BLOCK_TOKENS * TOKEN_BYTES), tokens

        prompt, salt = cases[0][-1], uuid.uuid4().hex
        assert blocks_sent_for(prompt[: 20 * BLOCK_TOKENS + 1])[0] == 20
        assert blocks_sent_for(prompt) == (5, cases[1][-1])
        assert blocks_sent_for(prompt) == (0, cases[1][-1])

    def test_an_abort_on_decode_ends_the_work_on_both(self, split, cases):
        finished = split.prefill.metric("request_success_total", finished_reason="length")
        self.half_loaded(split, cases).close()
        split.wait_until_empty()
        assert split.prefill.metric("request_success_total", finished_reason="length") == finished
        assert split.cluster.client.requests(limit=1)[0]["state"] == "cancelled"

    def test_an_abort_on_prefill_has_decode_compute_the_prompt(self, split, cases):
        loaded, connection = split.loaded(), self.half_loaded(split, cases)
        split.prefill.call("/abort_requests", {})
        assert tokens_of(connection) == cases[1][-1]
        assert split.loaded() == loaded and "vLLM sent not all of the cache" in split.decode.log

    def test_fifty_prompts_among_aborts_on_both_sides(self, split, cases):
        source = random.Random(2)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(answers, split.decode, cases[0])
            while not running.done():
                with (
                    contextlib.closing(
                        split.decode.begin(source.choice(cases[0]), cache_salt=uuid.uuid4().hex)
                    ),
                    contextlib.suppress(TimeoutError),
                ):
                    running.result(source.uniform(0, 2))
                if source.random() < 0.2:
                    split.prefill.call("/abort_requests", {})
        assert running.result() == cases[1]
        assert {"done", "cancelled"} <= {each["state"] for each in split.cluster.client.requests(limit=100)}

    def test_fifty_prompts_while_prefill_is_killed_and_restarted(self, split, cases):
        with ThreadPoolExecutor(1) as pool:
            connection = self.half_loaded(split, cases)
            running = pool.submit(answers, split.decode, cases[0])
            split.prefill.kill()
            split.start_prefill()
            assert tokens_of(connection) == cases[1][-1]
            assert running.result() == cases[1]
        assert "computing prompts here, since no worker of role prefill is ready" in split.decode.log
        loaded = split.wait().loaded()
        assert answers(split.decode, cases[0][:8]) == cases[1][:8]
        wait_until(lambda: split.loaded() > loaded + 5, "decode to use the new prefill")

    def test_a_frozen_prefill_costs_the_timeout(self, split, cases):
        connection = self.half_loaded(split, cases)
        split.prefill.signal(signal.SIGSTOP)
        try:
            assert tokens_of(connection) == cases[1][-1]
        finally:
            split.prefill.signal(signal.SIGCONT)

    @pytest.mark.parametrize("victim", ["prefill-0", "decode-0", "controller"])
    def test_a_process_of_the_service_is_killed_and_restarted(self, split, cases, victim):
        connection, cluster = self.half_loaded(split, cases), split.cluster
        cluster.kill(victim)
        assert tokens_of(connection) == cases[1][-1]
        cluster.start_controller() if victim == "controller" else cluster.start_worker(victim[:-2], victim)
        loaded = split.wait().loaded()
        assert answers(split.decode, cases[0][:1]) == cases[1][:1]
        wait_until(lambda: split.loaded() == loaded + 1, "decode to load again")

    def test_a_drained_prefill_serves_again_after_undrain(self, split, cases):
        split.cluster.client.drain("prefill-0")
        split.cluster.wait_for_state("prefill-0", "drained")
        assert answers(split.decode, cases[0][:1]) == cases[1][:1]
        split.cluster.client.undrain("prefill-0")
        loaded = split.wait().loaded()
        assert answers(split.decode, cases[0][:1]) == cases[1][:1]
        wait_until(lambda: split.loaded() == loaded + 1, "decode to load again")

    def test_a_prefill_of_another_model_is_refused(self, split, cases):
        split.prefill.kill()
        split.start_prefill("--hf-overrides", '{"rms_norm_eps": 0.5}')
        split.wait()
        assert answers(split.decode, cases[0][:2]) == cases[1][:2]
        assert "the engines differ in model config" in split.decode.log


def test_a_page_that_is_damaged_outside_the_pools_gives_no_wrong_token(tmp_path, cases):
    perturbation = {"probability": 0.3, "kinds": ["page_in_transit"], "seed": 1}
    with new_cluster(tmp_path) as (cluster, stack):
        split = Split(cluster, stack, perturbation=perturbation).start()
        assert answers(split.decode, cases[0][:16]) == cases[1][:16]
        split.wait_until_empty()
        assert {each["kind"] for each in cluster.client.violations()} == {"page_bytes"}


@pytest.mark.parametrize("ranks", [(2, 2), (1, 2), (2, 1)], ids=str)
def test_engines_with_several_ranks(tmp_path, small_cases, ranks):
    prompts, expected = small_cases
    with new_cluster(tmp_path) as (cluster, stack):
        split = Split(cluster, stack, ranks).start(model="distilbert/distilgpt2")
        for engine in (split.prefill, split.decode):  # its first step compiles, for longer than the timeout
            engine.tokens([1])
        assert answers(split.decode, prompts[-8:]) == expected[-8:]
        split.wait_until_empty()
        assert split.loaded() >= 6


@pytest.fixture(scope="module")
def small_cases(tmp_path_factory):
    """Of a model whose heads divide by two."""
    return of_one_engine(tmp_path_factory.mktemp("alone"), "distilbert/distilgpt2")


def test_a_misspelt_setting_stops_the_engine(tmp_path):
    with new_cluster(tmp_path) as (cluster, stack):
        engine = Engine(cluster, "decode", stack).start(
            transfer=connector("Decode", "kv_consumer", adress="x")
        )
        assert engine.process.wait(LOADING_S) != 0
        assert "kv_connector_extra_config: Object contains unknown field `adress`" in engine.log
        del cluster.processes[engine.name]  # its traceback is no fault


def test_the_example_answers_and_stops(cluster):
    with reserved_port() as prefill, reserved_port() as decode, Client(cluster.address) as client:
        shutil.copytree(ROOT / "examples" / "vllm", cluster.folder, dirs_exist_ok=True)
        text = cluster.config_file.read_text().replace("tcp://127.0.0.1:5570", cluster.address)
        cluster.config_file.write_text(text.replace("8100", str(prefill)).replace("8200", str(decode)))
        up, api = cluster.spawn("up", [*COMMAND, "up", "-c", cluster.config_file], ENV), Api(decode)
        wait_until(
            lambda: up.poll() or ("sending prompts" in cluster.log("up") and api.is_up()), "up", LOADING_S
        )
        question = {"role": "user", "content": "What is the capital of France?"}
        assert "Paris" in api.call("/v1/chat/completions", {"messages": [question], "temperature": 0})
        wait_until(lambda: [each["state"] for each in client.requests()] == ["done"], "its transfer")
        up.terminate()
        assert up.wait(PATIENCE_S) == 0 and not api.is_up()
