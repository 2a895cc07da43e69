from collections import Counter

import pytest

from disagg_transfer.channel.credit.pushing import PushCredit
from disagg_transfer.channel.credit.writing import WriteCredit
from disagg_transfer.channel.reader import Readers
from disagg_transfer.config import parse_config
from disagg_transfer.controller import bindings, replays
from disagg_transfer.controller.bindings import Bindings
from disagg_transfer.controller.recalls import Recalls
from disagg_transfer.controller.recovery import Recovery
from disagg_transfer.controller.roll_call import RollCall
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.controller.stalls import Stalls
from disagg_transfer.daemon.jobs import outputs
from disagg_transfer.daemon.journals import Journals
from disagg_transfer.daemon.membership import Membership
from disagg_transfer.memory import checks
from disagg_transfer.memory.leases import Leases
from disagg_transfer.memory.slots import drop
from disagg_transfer.system.entities import Entity
from disagg_transfer.transport.client_files import ClientFiles
from disagg_transfer.transport.loan.lending import Lending
from disagg_transfer.transport.push import pushes
from disagg_transfer.transport.push.cipher import Decrypt
from disagg_transfer.transport.push.fence import Fence
from disagg_transfer.transport.push.grants import Grants
from tests.simulator.client import Client
from tests.simulator.controller import Controller
from tests.simulator.daemon import Daemon
from tests.simulator.runner import Runner
from tests.simulator.scenario import simulate
from tests.simulator.world import World

SEEDS_PER_TEST = 50

# The search for a planted bug may take hundreds of seeds.
pytestmark = [pytest.mark.usefixtures("quiet"), pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(count * SEEDS_PER_TEST, marks=pytest.mark.slow) for count in (1, 2))]
)
def test_the_promises_hold_through_storms_that_reach_every_path(first):
    seen = sum(map(simulate, range(first, first + SEEDS_PER_TEST)), Counter())
    assert set(seen) >= {"inline", "controller", "tcp", "same_host", "ahead", "overflows", "fences", "pinned"}
    assert set(seen) >= {"done", "cancelled", "timed_out", "overloaded", "handler", "violations", "returned"}
    assert set(seen) >= {"joins", "parts", "skipped", "early", "invalid"}
    assert set(seen) >= {"chunks", "streams", "cut", "refused", "resumed", "confirmed", "survived"}
    assert set(seen) >= {"bound", "binding recalled", "written on credit", "read unasked"}
    assert set(seen) >= {"written after a piece", "failed after a piece"}
    assert set(seen) >= {"batched", "deferred", "alone", "affinity_hit"}
    assert set(seen) >= {"misfit edit", "loaded beside", "reloaded in place", "undrained when drained"}
    assert set(seen) >= {"Client lent to Controller", "Controller lent to Daemon", "Client lent to Daemon"}
    assert set(seen) >= {"Daemon lent to Controller", "Controller lent to Client", "file out of reach"}
    assert set(seen) >= {"encrypted and written", "encrypted and failed", "ring used again"}
    assert set(seen) >= {"events went on", "restarted twice", "started afresh"}
    assert set(seen) >= {"start_over", "checked by a runner"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "path"), [(151, "uploaded"), (34, "not_started after a piece"), (154, "missing after a piece")]
)
def test_the_promises_hold_on_a_rare_path(first, path):
    assert any(simulate(seed)[path] for seed in range(first, first + 200))


def test_a_reload_does_not_wait_for_old_requests_while_a_role_waits_for_that_reload():
    assert simulate(1044)["survived"]


@pytest.mark.parametrize("seed", [8427, 9148])
def test_memory_is_freed_for_the_requests_that_a_draining_worker_stays_for(seed):
    assert simulate(seed)["survived"]


def test_no_queued_task_is_sent_to_new_code_while_the_requests_before_it_start_over():
    assert simulate(5241)["misfit edit"]


def test_a_job_that_is_cancelled_while_its_runner_defers_it_does_not_block_that_runner():
    assert simulate(1296)["deferred"]


def test_a_rank_may_die_before_the_other_has_attached():
    world, role = World(0), {"name": "a", "ranks": 2, "send_pool": 0, "receive_pool": 0}
    world.stormy, config = False, parse_config({"roles": [role]})
    Controller(world, config)
    daemon = Daemon(world, config, config.roles[0], "a-0", "here")
    daemon.runners = [first := Runner(daemon, 0)]
    world.run(1, until=lambda: daemon.core.parts.sets.ranks_by_link)
    first.kill()
    world.delay_s = lambda: 0.5  # so the daemon hears of the death before it hears of the other rank
    daemon.runners.append(Runner(daemon, 1))
    del world.delay_s
    client = Client(world)
    token = client.submit(20)
    world.run(30, until=lambda: not client.open)
    assert client.outcomes[token] == "done"


def test_a_record_is_shown_without_the_records_that_it_refers_to():
    """Or reporting a failure here would take all the machine's memory."""

    class Node(Entity):
        name: str
        others: list

    assert repr(Node("top", [Node("below", [])])) == "Node(name='top')"


def test_a_seed_always_gives_the_same_run():
    assert simulate(7) == simulate(7) != simulate(8)


def simulate_until_it_fails(first=0, step=1):
    """`first` only saves time. If a change to the cores gives that seed another run, a later one fails."""
    for seed in range(first, first + 300 * step, step):
        simulate(seed)


def test_it_fails_if_an_unconfirmed_slot_is_freed_without_a_fence(monkeypatch):
    monkeypatch.setattr(Fence, "quarantine", lambda fence, grant, slot, window: drop([slot]))
    with pytest.raises(AssertionError, match="landed in a slot that had been given back"):
        simulate_until_it_fails()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "release"),
    [
        (Leases, "on_link_closed"),
        (Lending, "on_link_closed"),
        (Membership, "drop_outputs"),
        (Journals, "forget"),
        (Grants, "tick"),
        (Readers, "stop"),
        (WriteCredit, "end"),
        (PushCredit, "_on_cleared"),
        (ClientFiles, "_give_back"),
        (ClientFiles, "_on_payload_changed"),
    ],
)
def test_it_fails_if_a_release_is_taken_out(monkeypatch, owner, release):
    monkeypatch.setattr(owner, release, lambda *arguments, **options: None)
    with pytest.raises(AssertionError, match=r"leaked|never true"):
        simulate_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_a_promise_outlives_its_job(monkeypatch):
    monkeypatch.setattr(Bindings, "end", lambda bindings, source: None)
    monkeypatch.setattr(Bindings, "review", lambda bindings, placement: None)  # it would trip over them first
    with pytest.raises(AssertionError, match="leaked"):
        simulate_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_credit_is_taken_back_before_its_sender_has_let_go(monkeypatch):
    def free_at_once(grants, crossing):
        if grant := grants._by_crossing.pop(crossing, None):
            grant.crossing = None
            grants._end(grant, "not_started", "")

    monkeypatch.setattr(Grants, "abandon", free_at_once)
    monkeypatch.setattr("tests.simulator.memory.Memory.is_shut_out", lambda *arguments: False)
    with pytest.raises(AssertionError, match="landed in a slot that had been given back"):
        simulate_until_it_fails()


def simulate_with_encryption_until_it_fails(first=0):
    simulate_until_it_fails(7 * first, step=7)


@pytest.mark.slow
def test_it_fails_if_a_tag_is_not_heeded(monkeypatch):
    run = Decrypt.run
    monkeypatch.setattr(Decrypt, "run", lambda work: run(work) or True)
    with pytest.raises(AssertionError, match="saw wrong bytes"):
        simulate_with_encryption_until_it_fails(first=56)


@pytest.mark.slow
def test_it_fails_if_a_sender_does_not_wait_for_room_in_its_ring(monkeypatch):
    monkeypatch.setattr(pushes, "_is_a_ring_ahead", lambda push: False)
    with pytest.raises(AssertionError, match="violations without damage"):
        simulate_until_it_fails(step=35)  # those with encryption and no faults


@pytest.mark.slow
def test_it_fails_if_a_ring_is_freed_without_a_fence(monkeypatch):
    monkeypatch.setattr(Fence, "quarantine", lambda fence, grant, slot, window: drop([slot]))
    with pytest.raises(AssertionError, match="landed in a slot that had been given back"):
        simulate_with_encryption_until_it_fails()


def test_it_fails_if_a_slot_of_credit_is_not_cut_to_its_payload(monkeypatch):
    monkeypatch.setattr(
        WriteCredit, "written", lambda credit, _, link, output: credit._leases.written(link, output)
    )
    with pytest.raises(AssertionError, match="saw wrong bytes"):
        simulate_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_a_bound_follower_is_sent_an_output_that_is_not_for_it(monkeypatch):
    monkeypatch.setattr(outputs, "runs_whole_on", lambda *arguments: True)
    with pytest.raises(AssertionError, match=r"not for it|other parts|should have been skipped"):
        simulate_until_it_fails(first=90)


@pytest.mark.slow
def test_it_fails_if_a_task_claims_a_job_that_was_bound_otherwise(monkeypatch):
    monkeypatch.setattr(bindings, "_is_as_bound", lambda *arguments: True)
    # The controller may also trip over an input that the job does not have.
    found = r"could have been served|no progress after healing|index out of range"
    with pytest.raises((AssertionError, IndexError), match=found):
        simulate_until_it_fails(first=199)


@pytest.mark.slow
def test_it_fails_if_what_a_bound_job_says_is_not_held_back(monkeypatch):
    monkeypatch.setattr(Bindings, "holds_back", lambda *arguments: False)
    with pytest.raises(AssertionError, match=r"could have been served|events out of order|never true|leaked"):
        simulate_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_a_binding_stays_at_a_worker_that_has_filled_up(monkeypatch):
    monkeypatch.setattr(Bindings, "_recall", lambda *arguments: None)
    with pytest.raises(AssertionError, match="waited too long: a job bound to a full worker"):
        simulate_until_it_fails(first=213)


@pytest.mark.slow
def test_it_fails_if_no_waiting_job_is_recalled(monkeypatch):
    monkeypatch.setattr(Recalls, "_choose_jobs", lambda *arguments: [])
    with pytest.raises(AssertionError, match="waited too long"):
        simulate_until_it_fails(first=14)


@pytest.mark.slow
def test_it_fails_if_checksums_are_not_compared(monkeypatch):
    monkeypatch.setattr(checks, "matches", lambda *arguments: True)
    with pytest.raises(AssertionError, match="saw wrong bytes"):
        simulate_until_it_fails(first=34)


@pytest.mark.slow
def test_it_fails_if_a_branch_keeps_what_it_made_from_a_replaced_attempt(monkeypatch):
    reset_role = Recovery._reset_role

    def spare_what_is_done(recovery, request, index):
        if request.tasks[index][0].state != "done" or not request.tasks[index][0].role.index:
            reset_role(recovery, request, index)

    monkeypatch.setattr(Recovery, "_reset_role", spare_what_is_done)
    monkeypatch.setattr("disagg_transfer.channel.inspection.check_identity", lambda *arguments: None)
    with pytest.raises(
        AssertionError,
        match=r"mixes two|not that of the last events|came from other inputs|other parts",
    ):
        simulate_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_a_stream_ends_with_its_writer_and_not_with_its_last_chunk(monkeypatch):
    end = Readers.end
    monkeypatch.setattr(
        Readers, "end", lambda readers, reader, _, last: end(readers, reader, reader.announced, last)
    )
    # The second, if a chunk is then taken for the writer's output.
    with pytest.raises(AssertionError, match=r"a cut stream was taken for whole|a runner saw wrong bytes"):
        simulate_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_a_request_may_change_its_generation(monkeypatch):
    advance = Scheduler.advance

    def bind_anew(scheduler, request, roles=None):
        if not any(task.state == "queued" for tasks in request.tasks for task in tasks):
            scheduler._generations.bind(request)
            request.versions = request.versions or scheduler._generations.current
        advance(scheduler, request, roles)

    monkeypatch.setattr(Scheduler, "advance", bind_anew)
    with pytest.raises(AssertionError, match="mixes two versions"):
        simulate_until_it_fails(first=48, step=3)  # those with reloads


def simulate_restarts_until_it_fails(first=0):
    simulate_until_it_fails(10 * first + 5, step=10)


@pytest.mark.slow
def test_it_fails_if_a_takeover_does_not_wait_for_every_daemon(monkeypatch):
    monkeypatch.setattr(RollCall, "_expects_more", lambda roll_call: False)
    with pytest.raises(AssertionError, match="again without cause"):
        simulate_restarts_until_it_fails()


@pytest.mark.slow
def test_it_fails_if_events_go_on_whatever_the_client_has(monkeypatch):
    monkeypatch.setattr(replays, "bytes_to_send", lambda *arguments: 0)
    with pytest.raises(AssertionError, match=r"events out of order|events are missing|last events"):
        simulate_until_it_fails(first=129)


@pytest.mark.slow
def test_it_fails_if_joins_may_deadlock(monkeypatch):
    monkeypatch.setattr(Stalls, "on_report", lambda *arguments: None)
    with pytest.raises(AssertionError, match=r"timed_out|never true"):
        simulate_until_it_fails(first=30, step=5)  # those without faults
