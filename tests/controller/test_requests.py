from disagg_transfer.controller import requests
from disagg_transfer.wire.client import Cancel
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.worker import Ended
from tests.support.bare_controller import BareController


def test_a_request_passes_through_every_state_with_its_time():
    controller = BareController({"name": "a"}, {"name": "b"})
    controller.join("a-0", "a")
    controller.join("b-0", "b")
    sent = controller.submit("r")
    for controller.now in (1.0, 3.0):
        sent = controller.finish(*sent[0])
    assert [(step["state"], step["at_s"]) for step in controller.status("r")["history"]] == [
        *[("pending", 0), ("a_waiting", 0), ("a_transferring", 0), ("a_running", 1), ("a_done", 1)],
        *[("b_waiting", 1), ("b_transferring", 1), ("b_running", 3), ("b_done", 3), ("done", 3)],
    ]
    assert controller.status()["requests"] == {"total": 1, "active": 0, "by_state": {"done": 1}}


def test_deadlines_pass_in_their_own_order_and_name_the_role_without_a_worker():
    controller = BareController({"name": "a"})
    for request_id, timeout_s in (("late", 9.0), ("soon", 1.0)):
        controller.submit(request_id, timeout_s=timeout_s)
    controller.core.wake(1.0)
    ((_, failed),) = controller.sent()
    assert failed.failure.error == "timed_out" and "role a has no ready worker" in failed.failure.message
    assert [controller.status(id)["state"] for id in ("soon", "late")] == ["timed_out", "a_waiting"]


def test_a_failure_is_logged_with_its_type_and_place(caplog):
    controller = BareController({"name": "a"})
    controller.join("a-0", "a")
    ((_, assign),) = controller.submit("r")
    failure = Failure("failed", "'prompt'", "handler", error_type="KeyError", traceback="Traceback")
    controller.tell("a-0", Ended(assign.job, "no", failure))
    assert caplog.messages[-1] == "failed: handler failure in role a on a-0: KeyError: 'prompt'"


def test_an_id_is_refused_while_it_is_active_and_free_afterwards():
    controller = BareController({"name": "a"})
    controller.submit("r")
    assert controller.submit("r")[0][1].failure.error == "duplicate"
    controller.tell("client", Cancel(0, "r"))
    assert controller.submit("r") == []


def test_finished_requests_are_kept_for_a_bounded_count_and_time():
    controller = BareController({"name": "a"})
    for number in range(requests.KEPT_REQUESTS + 1):
        controller.submit(f"r{number}")
        controller.tell("client", Cancel(0, f"r{number}"))
    assert controller.status("r0") is None and controller.status("r1")["state"] == "cancelled"
    controller.core.tick(requests.KEPT_FOR_S + 1)
    assert not controller.core.requests.by_id
