"""Programs that import, or take jobs, in their own way."""

import os
import signal
import sys

from tests.support.cluster import PATIENCE_S, role, wait_until

BY_PATH = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("constants", __file__.replace("roles.py", "constants.py"))
constants = sys.modules["constants"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(constants)

def handle(job):
    return {"factor": constants.FACTOR}
"""
WITH_A_FORM_FEED = """
import inspect
\f
def other():
    return "\u2028\u2028"

def handle(job):
    return {"source": inspect.getsource(handle)}
"""
GENERATING = """
from pathlib import Path
from disagg_transfer import Runner
Path(__file__).with_name("generated.py").write_text("FACTOR = 3")
import generated
for job in Runner.attach():
    job.finish({"factor": generated.FACTOR})
"""
THREADED = """
import threading, time
from disagg_transfer import Client, Runner
runner, lock = Runner.attach(), threading.Lock()

def work():
    while not runner.closed:
        with lock:
            jobs = runner.take()
        for job in jobs:
            if address := job.params.get("address"):
                with Client(address) as client:
                    job.finish(client.run({}))
            else:
                time.sleep(1.5)  # the controller looks for deadlocks meanwhile
                job.finish({"inner": True})

threading.Thread(target=work).start()
work()
"""


def start_program(cluster, text, **settings):
    program = cluster.folder / "program.py"
    program.write_text(text)
    cluster.start(role("only", None, command=[sys.executable, str(program)], **settings))


def test_a_runner_does_not_come_back_with_an_edit_to_a_module_that_it_loads_by_path(cluster):
    (cluster.folder / "roles.py").write_text(BY_PATH)
    (cluster.folder / "constants.py").write_text("FACTOR = 1")
    cluster.start(role("only", "roles:handle"))
    (cluster.folder / "constants.py").write_text("FACTOR = 10")
    os.kill(wait_until(lambda: cluster.worker("only-0")["runner_pids"])[0], signal.SIGKILL)
    wait_until(lambda: "constants.py has changed" in (cluster.worker("only-0").get("problem") or ""))
    cluster.client.reload()
    assert cluster.client.run({}, timeout=PATIENCE_S) == {"factor": 10}


def test_inspect_finds_a_function_after_characters_that_are_no_line_ends(cluster):
    (cluster.folder / "roles.py").write_text(WITH_A_FORM_FEED, encoding="utf-8")
    cluster.start(role("only", "roles:handle"))
    assert cluster.client.run({})["source"].startswith("def handle(job):")


def test_a_command_may_generate_a_module_at_each_start(cluster):
    start_program(cluster, GENERATING)
    assert cluster.client.run({}, timeout=PATIENCE_S) == {"factor": 3}
    assert cluster.client.reload() == ["only-0"]


def test_a_job_may_wait_for_its_own_role_if_another_thread_takes_jobs(cluster):
    start_program(cluster, THREADED, concurrency=2)
    assert cluster.client.run({}, params={"address": cluster.address}, timeout=PATIENCE_S) == {"inner": True}
