"""Generator handlers in a chain of streams, and what the tools show of them."""

import subprocess

import pytest

from disagg_transfer import RequestFailed
from tests.cli.commands import run
from tests.monitoring.scraping import total
from tests.runner.helpers import MIB
from tests.streams.handlers import BEFORE_THE_GATE, CHUNKS, notes
from tests.support.cluster import COMMAND, PATIENCE_S, Cluster, reserved_port, role, wait_until


def handler(name):
    return f"tests.streams.handlers:{name}"


@pytest.fixture(scope="module")
def chain(module_cluster):
    cluster = module_cluster.configure(
        role("a", handler("write")),
        role("b", handler("relay"), stream_from="a", stream_window=0),
        role("c", handler("read"), stream_from="b"),
        transfer={"same_host": True},
    )
    with reserved_port() as cluster.metrics_port:
        cluster.start_controller("--metrics", f"127.0.0.1:{cluster.metrics_port}")
        for name in "abc":
            cluster.start_worker(name, f"{name}-0")
        for name in "abc":
            cluster.wait_for_state(f"{name}-0", "ready")
    return cluster


def test_three_roles_run_at_once_and_submit_prints_events_as_they_come(chain):
    (chain.folder / "gate").touch()
    params = f'{{"folder": "{chain.folder}", "sizes": [10, {MIB}]}}'
    command = [*COMMAND, "submit", "-c", chain.config_file, "--id", "chained", "--params", params]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as submit:
        lines = [submit.stderr.readline() for _ in range(1 + BEFORE_THE_GATE)]
        roles = chain.client.status("chained")["roles"]
        (chain.folder / "gate").unlink()
        assert submit.stdout.read() == f'{{"chunks": {CHUNKS}}}\n'
    assert lines[1:] == [f"c (attempt 1): {number}\n" for number in range(BEFORE_THE_GATE)]
    assert roles == dict.fromkeys("abc", "running")
    assert notes(chain.folder, "chained").count(f"whole after {CHUNKS}") == 2
    chain.wait_until_empty()

    shown = run("trace", "-c", chain.config_file, "chained").out
    rows = [line.split()[:2] for line in shown[shown.index("stream of") :].splitlines()]
    assert [row for row in rows if row[0].endswith("-0")] == [[f"{name}-0", str(CHUNKS)] for name in "abc"]
    assert "c streams: first chunk after" in run("top", "-c", chain.config_file, "-n1", "--interval=0.1").out
    assert total(chain.metrics_port, "disagg_first_chunk_seconds_count", role="c") == 1
    assert total(chain.metrics_port, "disagg_worker_stream_wait_seconds_total", role="a", reader="b") > 0
    assert "b (streams from a)" in run("graph", "-c", chain.config_file).out


class TestTheLastRole:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        cluster = Cluster(tmp_path_factory.mktemp("last")).start(role("a", handler("generate")))
        yield cluster
        cluster.stop()

    def test_run_fails_and_names_submit_if_the_answer_was_only_yielded(self, cluster):
        request = cluster.client.submit({}, params={"how": "nothing"})
        assert ([event.value for event in request.events()], request.result()) == (["token"], {})
        with pytest.raises(RequestFailed, match="use `submit`") as failure:
            cluster.client.run({}, params={"how": "nothing"})
        assert failure.value.kind == "invalid"

    def test_a_chunk_s_error_is_raised_at_its_yield(self, cluster):
        with pytest.raises(RequestFailed, match=r"(?s)type object cannot be sent.*yield object\(\)"):
            cluster.client.run({}, params={"how": "bad chunk"})
        assert [each.value for each in cluster.client.submit({}, params={"how": "caught"}).events()] == [
            "caught"
        ]

    def test_a_cancel_closes_the_generator(self, cluster):
        request = cluster.client.submit({}, params={"how": "endless", "folder": str(cluster.folder)})
        next(request.events())
        request.cancel()
        wait_until(lambda: notes(cluster.folder, request.request_id) == ["closed"])

    def test_a_sampling_decoder_that_is_killed_resumes_with_no_token_twice(self, cluster):
        request = cluster.client.submit({}, params={"how": "sample"}, timeout=PATIENCE_S)
        events, tokens = list(request.events()), request.result()["tokens"]
        assert [event.value for event in events] == tokens and len(set(tokens)) == 10
        assert {event.attempt for event in events} == {1}
        assert cluster.client.status(request.request_id)["attempts"] == {"a": 2}
