"""Who gets what, on one diamond: a feeds b and c, which join in d."""

import json

import numpy as np
import pytest

from disagg_transfer import PayloadError, RequestFailed, Route, Spread
from tests.cli.commands import run
from tests.runner.helpers import KIB, MIB, noise
from tests.support.cluster import wait_until


@pytest.fixture(autouse=True)
def clean(diamond):
    yield
    diamond.ends_clean()


@pytest.mark.parametrize("size", [10, MIB, 20 * MIB], ids=["inline", "pool", "overflow"])
def test_a_dict_reaches_every_follower_and_the_join_sees_both(diamond, size):
    data = noise(size)
    request = diamond.submit({"data": data})
    b, c = diamond.take("b"), diamond.take("c")
    assert list(b.sources) == ["a"] and b.part is None
    b.inputs["data"][:] += 1
    b.finish({"left": b.inputs["data"], "both": "b"})
    wait_until(lambda: diamond.roles(request) == {"a": "done", "b": "done", "c": "running", "d": "pending"})
    assert diamond.client.status(request.request_id)["state"] == "c_running"
    c.finish({"right": c.inputs["data"], "both": "c"})
    d = diamond.take("d")
    assert set(d.inputs) == {"left", "right", "both"} and d.sources["c"]["both"] == "c"
    assert np.array_equal(d.inputs["left"], data + 1) and np.array_equal(
        d.shard("right", 0, source="c"), data
    )
    with pytest.raises(PayloadError, match="comes from b and c"):
        d.inputs["both"]
    with pytest.raises(PayloadError, match="no payload from 'cc'; the nearest is 'c'"):
        d.shard("right", 0, source="cc")
    d.finish({"n": 1})
    assert request.result() == {"n": 1}


def test_a_route_gives_each_its_own(diamond):
    request = diamond.submit(Route({"c": {"for": "c"}, "b": {"for": "b", "data": noise(MIB)}}))
    for name in "bc":
        job = diamond.take(name)
        job.finish({name: job.inputs["for"], f"{name} keys": len(job.inputs)})
    d = diamond.take("d")
    d.finish(d.inputs)
    assert request.result() == {"b": "b", "b keys": 2, "c": "c", "c keys": 1}


@pytest.mark.parametrize("to_b", [{}, {"b": Spread([])}], ids=["not named", "empty spread"])
def test_a_role_that_gets_nothing_is_skipped(diamond, to_b):
    request = diamond.submit(Route({"c": {}} | to_b))
    diamond.take("c").finish({"x": 1})
    d = diamond.take("d")
    d.finish({"sources": list(d.sources)})
    assert request.result() == {"sources": ["c"]}
    assert diamond.roles(request) == {"a": "done", "b": "skipped", "c": "done", "d": "done"}


def test_skipping_the_last_role_fails_and_says_why(diamond):
    with pytest.raises(
        RequestFailed, match=r"b, because it got no payload from a;.*d, because.*b or c"
    ) as failed:
        diamond.submit(Route({})).result()
    assert failed.value.kind == "invalid"


@pytest.mark.parametrize(("count", "size"), [(1, 8), (5, 300 * KIB), (1024, 8)])
def test_parts_reach_the_join_in_order(diamond, count, size):
    parts = [{"data": noise(size, seed)} for seed in range(count)]
    request = diamond.submit(Route({"b": Spread(parts), "c": {}}))
    for start in range(0, count, 8):
        for job in [diamond.take("b") for _ in parts[start : start + 8]][::-1]:
            job.finish({"part": job.part, "data": job.inputs["data"]})
    diamond.take("c").finish({"x": 1})
    d = diamond.take("d")
    assert d.inputs["x"] == 1 and [each["part"] for each in d.sources["b"]] == list(range(count))
    assert all(
        np.array_equal(got["data"], sent["data"]) for got, sent in zip(d.sources["b"], parts, strict=True)
    )
    d.finish({})
    request.result()


def test_a_part_that_fails_runs_again_alone_and_may_not_emit_or_route(diamond):
    request = diamond.submit(Route({"b": Spread([{"data": noise(MIB, seed)} for seed in range(2)])}))
    first, second = diamond.take("b"), diamond.take("b")
    for call in (
        lambda: first.emit(1),
        lambda: first.finish(Route({"d": {}})),
        lambda: first.finish(Spread([])),
    ):
        with pytest.raises(PayloadError, match="role b runs in parts"):
            call()
    first.finish({"attempt": first.attempt})
    second.fail("again", retry=True)
    again = diamond.take("b")
    assert again.part == second.part and np.array_equal(again.inputs["data"], noise(MIB, again.part))
    again.finish({"attempt": again.attempt})
    d = diamond.take("d")
    d.finish({"attempts": sorted(each["attempt"] for each in d.sources["b"])})
    assert request.result() == {"attempts": [1, 2]}


@pytest.mark.parametrize("size", [10, 5 * MIB])
def test_an_early_result_cancels_the_other_branch(diamond, size):
    request = diamond.submit({})
    b, c = diamond.take("b"), diamond.take("c")
    c.finish(Route({"@client": {"data": noise(size)}}))
    assert np.array_equal(request.result()["data"], noise(size))
    wait_until(lambda: b.cancelled)
    b.finish({})
    assert diamond.roles(request) == {"a": "done", "b": "cancelled", "c": "done", "d": "cancelled"}


def test_a_failure_cancels_the_other_branch(diamond):
    request = diamond.submit({"data": noise(MIB)})
    b, c = diamond.take("b"), diamond.take("c")
    c.fail("broken")
    with pytest.raises(RequestFailed, match="broken"):
        request.result()
    wait_until(lambda: b.cancelled)
    b.finish({})
    assert diamond.roles(request) == {"a": "done", "b": "cancelled", "c": "failed", "d": "cancelled"}


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (
            Route({"bb": {}}),
            "role a has no follower 'bb'; the nearest is 'b', and a Route may name b, c, @client",
        ),
        (Route({"d": {}}), "role a has no follower 'd'"),
        (Route({"@client": {}, "b": {}}), "can name no other"),
        (Route([1]), "a Route takes a dict, not list"),
        (Route({"b": 1}), r"Route\['b'\]"),
        (Route({"b": Route({})}), r"Route\['b'\]"),
        (Route({"@client": Spread([{}])}), "cannot spread to @client"),
        (Spread({}), "a Spread takes a list"),
        (Spread([{}, {"x": object()}]), r"Spread\[1\]\['x'\]"),
        (Spread([{}] * 1025), "1025 parts, and the limit is 1024"),
        ({"x": Spread([{}])}, "a Spread that or a value of a Route"),
    ],
)
def test_a_mistake_is_refused_and_the_job_goes_on(diamond, output, message):
    request, job = diamond.client.submit({}), diamond.take("a")
    with pytest.raises(PayloadError, match=message):
        job.finish(output)
    job.finish(Route({"@client": {}}))
    assert request.result() == {}


def test_the_last_role_cannot_run_in_parts(diamond):
    request, job = diamond.submit(Route({"b": {}})), diamond.take("b")
    with pytest.raises(PayloadError, match="role b cannot spread to d"):
        job.finish(Spread([{}]))
    job.finish(Route({"@client": {}}))
    request.result()


def test_the_commands_show_branches_and_parts(diamond, tmp_path):
    request, file = diamond.submit(Route({"b": Spread([{}, {}])})), ("-c", diamond.cluster.config_file)
    jobs = [diamond.take("b"), diamond.take("b")]
    (view,) = run("top", *file, "--json", "-n", 1, "--interval", "10ms").lines
    assert [role["running"] for role in view["roles"]] == [0, 2, 0, 0]
    assert "roles: a done, b running, c skipped, d pending" in run("status", *file, request.request_id).out
    for job in jobs:
        job.finish({})
    diamond.take("d").finish({})
    request.result()
    assert "b-0 part 1" in run("trace", *file, request.request_id, "--chrome", tmp_path / "trace").out
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event.get("cat") == "b"}) == 2
    found = run("doctor", *file).out
    assert [pair for pair in ("ab", "ac", "bc", "bd", "cd") if "{}-0 to {}-0".format(*pair) in found] == [
        "ab",
        "ac",
        "bd",
        "cd",
    ]
