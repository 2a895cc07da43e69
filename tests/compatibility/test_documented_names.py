"""What the release's docs show stays as it is. Anything may be added, and nothing here may be edited."""

import inspect
import tomllib
from operator import attrgetter

import pytest
import typer

import disagg_transfer
import disagg_transfer.config
import disagg_transfer.oracle
from disagg_transfer import DisaggError, RequestFailed, Runner
from disagg_transfer.cli import app
from disagg_transfer.config import parse_config
from tests.support.cluster import PATIENCE_S, role

SUBMIT = "self, inputs, *, params=None, timeout=None, request_id=None, max_attempts=None"
CLIENT = {
    "Client": "address='tcp://127.0.0.1:5570', key_file=None, *, connect_timeout=10.0",
    "Client.run": SUBMIT,
    "Client.submit": SUBMIT,
    "Client.close": "self",
    "Client.cancel": "self, request_id",
    "Client.status": "self, request_id=None",
    "Client.trace": "self, request_id",
    "Client.flush": "self, timeout=None",
    "Client.drain": "self, worker",
    "Client.violations": "self",
    "Request.result": "self, timeout=None",
    "Request.events": "self",
    "Request.cancel": "self",
}
SIGNATURES = {
    **CLIENT,
    **{f"Async{name}": signature for name, signature in CLIENT.items()},
    "Event": "role, attempt, value",
    "Job.emit": "self, value",
    "Job.release": "self",
    "Job.empty": "self, shape, dtype",
    "Job.finish": "self, output=None",
    "Job.fail": "self, error, retry=False",
    "Job.shard": "self, key, dim, *, start=None, length=None",
    "Job.load_pages": "self, key, cache, pages, *, dim=0, shard_dim=None, start=None, length=None",
    "Runner.attach": "name=None, rank=None, runtime_dir=None, *, pipeline=None, timeout=60.0, on_flush=None",
    "Runner.take": "self, max_jobs=1, timeout=None",
    "Runner.close": "self",
    "Runner.send": "self, worker_name, key, payload, timeout=None",
    "Runner.receive": "self, key, timeout=None",
    "Pages": "cache, pages, *, dim=0",
    "Shard": "tensor, dim, *, start=None, total=None",
    "config.load_config": "path",
    "oracle.Plan.of_sizes": "sizes",
    "oracle.Plan.params": "self",
    "oracle.Plan.is_right": "self, request_id, result",
}
ERRORS = """
    RequestFailed RequestTimedOut RequestCancelled DuplicateRequest Overloaded Unreachable PayloadError
    ConfigError
"""

# FLAG=VARIABLE where the environment can give it too.
SERVING = "-c --config=DISAGG_CONFIG --metrics=DISAGG_METRICS --log-level=DISAGG_LOG_LEVEL"
SERVING += " --log-format=DISAGG_LOG_FORMAT"
PLACING = "--gpus=DISAGG_GPUS --runtime-dir=DISAGG_RUNTIME_DIR"
TALKING = "-c=DISAGG_CONFIG --address=DISAGG_ADDRESS --key-file=DISAGG_KEY_FILE --connect-timeout --json"
FLAGS = {
    "up": f"{SERVING} {PLACING}",
    "controller": SERVING,
    "worker": f"""{SERVING} {PLACING} --role=DISAGG_ROLE --name=DISAGG_NAME --host=DISAGG_HOST
        --control-port=DISAGG_CONTROL_PORT --data-ports=DISAGG_DATA_PORTS --rdma-device=DISAGG_RDMA_DEVICE""",
    "keygen": "folder",
    "submit": f"{TALKING} inputs --params --file --output -o --request-id --id --timeout --max-attempts",
    "status": f"{TALKING} request_id",
    "cancel": f"{TALKING} request_id",
    "flush": f"{TALKING} --timeout",
    "drain": f"{TALKING} worker --timeout --wait --no-wait",
    "violations": TALKING,
    "top": f"{TALKING} --interval --count -n",
    "trace": f"{TALKING} request_id --chrome",
    "demo": "--requests --transport",
    "doctor": f"{TALKING} --role --rdma-device --canary --injections",
    "bench": f"{TALKING} --transport --same-host --sizes --requests --in-flight",
}

DEFAULTS = """
name = "default"
[controller]
address = "tcp://127.0.0.1:5570"
request_timeout = "10m"
worker_timeout = "5s"
max_attempts = 3
max_requests = 10000
buffer = "4GiB"
[transfer]
transport = "auto"
same_host = true
max_sends = 4
max_receives = 4
unclaimed_timeout = "60s"
[canary]
mode = "raise"
checksum = "full"
sweep_rate = "16MiB"
[perturbation]
probability = 0
seed = 0
once_per_request = false
[security]
insecure = false
[[roles]]
name = "a"
options = {}
replicas = 1
ranks = 1
concurrency = 1
hang_grace = "60s"
policy = "shortest_queue"
device = "cpu"
pool_device = "cpu"
send_pool = "256MiB"
receive_pool = "256MiB"
overflow = "8GiB"
"""
KINDS_OF_DAMAGE = "after_seal after_arrival free_space wrong_slot truncate drop swap overrun"
OTHER_SETTINGS = [
    {"controller": {"bind": "tcp://0.0.0.0:5570"}},
    {"security": {"key_file": "service.key", "client_key_file": "client.key"}},
    {"perturbation": {"kinds": KINDS_OF_DAMAGE.split()}},
    {"transfer": {"transport": "tcp"}, "canary": {"mode": "log", "checksum": "sampled"}},
    {"transfer": {"transport": "rdma"}, "canary": {"mode": "off"}},
    {"roles": [{"name": "a", "handler": "model:Class", "options": {"steps": 3}, "policy": "round_robin"}]},
    {"roles": [{"name": "a", "policy": "max_free_bytes", "device": "cuda", "pool_device": "cuda"}]},
]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_takes_the_same_arguments(name):
    pinned = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    current = inspect.signature(attrgetter(name)(disagg_transfer)).parameters
    for index, was in enumerate(pinned.values()):
        now = current[was.name]
        assert was.default is was.empty or now.default == was.default, was
        assert now.kind in (was.kind, now.POSITIONAL_OR_KEYWORD), was
        assert was.kind is was.KEYWORD_ONLY or list(current).index(was.name) == index, was
    for added in (current[key] for key in current.keys() - pinned.keys()):
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)


def test_the_errors_keep_their_names_base_and_fields():
    assert all(issubclass(getattr(disagg_transfer, name), DisaggError) for name in ERRORS.split())
    attrgetter("kind", "role", "worker", "error_type", "message", "traceback")(RequestFailed("message"))


def test_a_request_a_runner_and_a_job_keep_their_attributes(cluster):
    cluster.start(role("only", None))
    request = cluster.client.submit({"n": 1}, params={"steps": 2})
    with Runner.attach("only-0", runtime_dir=cluster.runtime_dir, timeout=PATIENCE_S) as runner:
        job = next(iter(runner))
        assert (runner.name, runner.rank, runner.ranks, runner.closed) == ("only-0", 0, 1, False)
        assert (dict(job.inputs), dict(job.params)) == ({"n": 1}, {"steps": 2})
        assert (job.request_id, job.attempt, job.rank, job.ranks) == (request.request_id, 1, 0, 1)
        assert (job.cancelled, job.ended) == (False, False)


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_their_variables(command):
    parameters = typer.main.get_command(app).commands[command].params
    variables = {flag: each.envvar for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    for flag, _, variable in (pinned.partition("=") for pinned in FLAGS[command].split()):
        assert flag in variables
        assert not variable or variables[flag] == variable


def test_the_version_flag_stays():
    assert any("--version" in each.opts for each in typer.main.get_command(app).params)


def test_the_config_keys_keep_their_defaults():
    assert parse_config(tomllib.loads(DEFAULTS)) == parse_config({"roles": [{"name": "a"}]})


@pytest.mark.parametrize("settings", OTHER_SETTINGS)
def test_the_other_config_keys_and_choices_are_accepted(settings):
    parse_config({"roles": [{"name": "a"}]} | settings)
