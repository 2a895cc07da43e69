"""Conditions, ranks, loans and the canary in graphs."""

import numpy as np
import pytest

from disagg_transfer import PayloadError, RequestFailed, Route, Shard, Spread
from tests.graphs.traffic import checking_roles, run_every_shape
from tests.runner.helpers import MIB, noise, on_each, wait_for_usage


def test_when_skips_a_role_and_a_later_source_wins_a_key(graph):
    after = {"a": "@client", "b": ["@client", "a"], "c": "b"}
    graph.start(after, a={"when": ["image", "video"]}, c={"when": "answer"})
    for inputs in ({"video": noise(MIB), "text": "old"}, {"image": 1, "text": "old"}, {"text": "old"}):
        request = graph.client.submit(inputs)
        if has_picture := len(inputs) > 1:
            graph.take("a").finish({"text": "new"})
        b = graph.take("b")
        assert b.sources["@client"]["text"] == "old"
        b.finish({"answer": b.inputs["text"]})
        c = graph.take("c")
        c.finish(c.inputs)
        assert request.result() == {"answer": "new" if has_picture else "old"}
    request = graph.client.submit({"imgae": 1})
    graph.take("b").finish({"anwser": 1})
    with pytest.raises(
        RequestFailed, match=r"'image' or 'video' \(the nearest is 'imgae'.*nearest is 'anwser'"
    ):
        request.result()


def test_only_one_source_may_spread(graph):
    graph.start({"a": "@client", "b": "@client", "c": ["a", "b"], "d": "c"}, d={"when": "sum"})
    request = graph.submit(Spread([{"n": 0}, {"n": 1}]))
    graph.take("b").finish({"base": 10})
    for _ in range(2):
        job = graph.take("c")
        job.finish({"sum": job.inputs["n"] + job.inputs["base"]})
    d = graph.take("d")
    with pytest.raises(PayloadError, match="role c, which ran in parts"):
        d.inputs["sum"]
    with pytest.raises(KeyError, match="this job has payloads from c"):
        d.sources["b"]
    d.finish({"sums": [each["sum"] for each in d.sources["c"]]})
    assert request.result() == {"sums": [10, 11]}
    request = graph.submit(Spread([{}]))
    graph.take("b").finish(Spread([{}]))
    with pytest.raises(RequestFailed, match="role c: a and b each gave it a Spread"):
        request.result()


def test_ranks_route_and_spread_shards(graph):
    graph.start(a={"ranks": 2}, d={"ranks": 2})
    data, request = noise(2 * MIB).reshape(4, -1), graph.client.submit({})

    def route(rank):
        rows = np.split(data, 2)[rank]
        parts = Spread([{"x": Shard(rows + part, 0)} for part in range(2)])
        outputs = {"b": parts, "c": {"y": Shard(rows, 0)}}
        graph.take("a", rank).finish(Route(dict(sorted(outputs.items(), reverse=bool(rank)))))

    def join(rank):
        job, columns = graph.take("d", rank), np.split(data, 2, axis=1)[rank]
        assert np.array_equal(job.shard("y", 1), columns)
        assert all(np.array_equal(job.sources["b"][part].shard("x", 1), columns + part) for part in range(2))
        job.finish({})

    on_each(range(2), route)
    for name in "bbc":
        job = graph.take(name)
        job.finish(job.inputs)
    on_each(range(2), join)
    request.result()
    graph.ends_clean()


def test_followers_on_one_host_read_the_one_copy_that_was_staged(graph):
    graph.start({"a": "@client", **dict.fromkeys("bcde", "a"), "f": list("bcde")}, same_host=True)
    data = noise(6 * MIB)
    request, jobs = graph.submit({"data": data}), [graph.take(name) for name in "bcde"]
    wait_for_usage(graph.cluster, "a-0", "send_used_bytes", lambda used: 6 * MIB < used < 7 * MIB)
    assert [graph.cluster.worker(f"{name}-0")["receive_used_bytes"] for name in "bcde"] == [0] * 4
    for job in jobs:
        assert np.array_equal(job.inputs["data"], data)
        job.inputs["data"][:] = 0
        job.finish({})
    graph.take("f").finish({})
    request.result()
    assert graph.cluster.paths(request.request_id)[1:5] == ["same_host"] * 4
    graph.ends_clean()


def test_the_canary_catches_damage_on_every_edge(cluster):
    cluster.start(
        *checking_roles(),
        controller={"max_attempts": 30},
        perturbation={"probability": 0.3, "once_per_request": True},
    )
    run_every_shape(cluster, MIB, rounds=4)
    assert {each["worker"] for each in cluster.client.violations()} >= {"b-0", "c-0", "d-0"}
