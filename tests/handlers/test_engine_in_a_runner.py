"""A real runner, whose handler runs the loop, sets logging up, and imports torch late."""

import json

import pytest

from disagg_transfer import RequestFailed
from tests.handlers.engine_role import SET_UPS
from tests.support.cluster import PATIENCE_S, role, wait_until

WORKER = "engine-0"


@pytest.fixture(scope="module")
def engine(module_cluster):
    module_cluster.configure(
        role("engine", "tests.handlers.engine_role:Engine", concurrency=2), transfer={"same_host": True}
    )
    module_cluster.start_controller()
    module_cluster.start_worker("engine", WORKER, "--log-format", "json")
    module_cluster.wait_for_state(WORKER, "ready")
    return module_cluster


def submit(engine, **params):
    return engine.client.submit({}, params=params, timeout=PATIENCE_S)


def logged(engine, words, **params):
    """The records that end in these words, by the word before them."""
    with pytest.raises(RequestFailed):
        submit(engine, words=words, **params).result()
    wait_until(lambda: f"printed {words}" in engine.log(WORKER))
    found = {"debug": [], "error": [], "raised": [], "printed": []}
    for record in map(json.loads, engine.log(WORKER).split("\n")[:-1]):
        for kind, records in found.items():
            if record["message"].endswith(f"{kind} {words}"):
                records.append(record)
    return found


def test_a_plain_flush_may_run_the_loop_and_torch_stays_unimported(engine):
    engine.client.flush()
    assert submit(engine).result() == {"flushes": 1, "has_torch": False}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_our_traceback_is_logged_once_however_logging_is_set_up(engine, set_up):
    (record,) = logged(engine, f"after {set_up}", set_up=set_up)["raised"]
    assert (record["level"], record["process"]) == ("WARNING", f"{WORKER}/rank0")
    assert record["message"].startswith("the handler raised\nTraceback")


@pytest.mark.parametrize("set_up", ["nothing", "level", "record factory"])
def test_a_handlers_records_have_our_format_until_it_chooses_another(engine, set_up):
    found = logged(engine, f"in our format after {set_up}", set_up=set_up)
    assert [record["level"] for record in found["error"]] == ["ERROR"]
    assert [record["level"] for record in found["debug"]] == (["DEBUG"] if set_up == "level" else [])


@pytest.mark.parametrize(("set_up", "start"), [("format", "own format: error"), ("added handler", "error")])
def test_a_handler_that_prints_its_own_records_has_them_once(engine, set_up, start):
    (record,) = logged(engine, f"once after {set_up}", set_up=set_up)["error"]
    assert record["message"].startswith(start)


def test_a_log_file_gets_the_handlers_records_and_ours(engine, tmp_path):
    found = logged(engine, "to a file", file=str(tmp_path / "log"))
    assert (len(found["error"]), len(found["raised"])) == (0, 1)
    assert "ERROR:root:error to a file" in (tmp_path / "log").read_text()
    assert "ValueError: raised to a file" in (tmp_path / "log").read_text()


def test_jobs_keep_their_modes_though_the_first_of_them_imports_torch(engine):
    for wishes in ([True, False], [True, True], [False, False]):
        requests = [submit(engine, inference=wish) for wish in wishes]
        assert [each.result()["seen"] for each in requests] == [[False, wish, False] for wish in wishes]
