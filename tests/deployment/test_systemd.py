"""The shipped units, installed as docs/deployment.md says, under real systemd on soft-RoCE."""

import json
import re

import pytest

from tests.support import guest_image
from tests.support.cluster import ROOT

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(3000)]

ADDRESS, UNLISTED_ADDRESS = "10.78.0.1", "10.78.0.2"
CONTROLLER, LAST = "disagg-transfer-controller", "disagg-transfer-worker@last"
HTTP = "disagg-transfer-http"
PIPELINE = f"""
controller = {{ address = "tcp://{ADDRESS}:5570", worker_timeout = "2m" }}
transfer = {{ transport = "rdma", same_host = false }}
security = {{ key_file = "service.key", client_key_file = "client.key" }}
http = {{ token_file = "http.token" }}
""" + "".join(
    f"""[[roles]]
name = "{name}"
handler = "disagg_transfer.oracle:Oracle"
send_pool = "32MiB"
receive_pool = "32MiB"
"""
    for name in ("first", "last")
)


def documented(heading):
    page = (ROOT / "docs/deployment.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


@pytest.fixture(scope="module")
def host(machine, cpu_image):
    # The image's /opt/disagg-transfer is what the page's `pip install` makes, and took no emulated time.
    machine.run(f"""
        mkdir -p /opt/disagg-transfer
        mount --bind $(podman mount $(podman create {cpu_image}))/opt/disagg-transfer /opt/disagg-transfer
        cd $repository
        {documented("Install the units")}
        {documented("Make the keys")}
        cp {guest_image.retry_limit_library()} /usr/local/lib/retry-limit.so
        cd /etc/disagg-transfer
        echo '{PIPELINE}' >pipeline.toml
        printf '%s\\n' LD_PRELOAD=/usr/local/lib/retry-limit.so MC_WORKERS_PER_CTX=1 >>worker.env
        echo DISAGG_METRICS={ADDRESS}:9571 >worker-last.env
        echo DISAGG_LISTEN=0.0.0.0:8000 >http.env
        chmod 666 /dev/infiniband/uverbs0  # udev's job
        {documented("Fill in the allow-list").replace("192.0.2.0/24", ADDRESS)}
        systemctl enable {CONTROLLER} disagg-transfer-worker@first {LAST} {HTTP}
    """)
    machine.run("systemctl start disagg-transfer.target")
    yield machine
    print(machine.run("systemctl stop 'disagg-transfer*'; journalctl --no-pager --unit 'disagg-transfer*'"))


def traffic(host, count, command=""):
    script = "/opt/disagg-transfer/bin/python $repository/tests/deployment/traffic.py"
    return json.loads(host.run(f"{script} /etc/disagg-transfer/pipeline.toml {count} {command}"))


def shown(host, unit, name):
    return host.run(f"systemctl show --value --property {name} {unit}")


def test_once_the_target_has_started_every_worker_is_ready_and_unprivileged(host):
    status = host.run(
        "/opt/disagg-transfer/bin/disagg-transfer status --json -c /etc/disagg-transfer/pipeline.toml"
    )
    workers = json.loads(status)["workers"]
    assert [(each["state"], each["transport"]) for each in workers] == [("ready", "rdma")] * 2
    for pid in (workers[0]["pid"], *workers[0]["runner_pids"]):
        assert host.run(f"stat --format %U /proc/{pid}") == "disagg-transfer"
        assert re.search(r"CapEff:\s+0+\n.*Seccomp:\s+2\n", host.run(f"cat /proc/{pid}/status"), re.DOTALL)


def test_payloads_go_over_rdma(host):
    before = host.sent_packets()
    assert [trace["jobs"][-1]["path"] for trace in traffic(host, 3)] == ["rdma"] * 3
    assert host.sent_packets() - before >= 3 * 256


def test_the_front_end_answers_those_who_have_its_token(host):
    script = "/opt/disagg-transfer/bin/python $repository/tests/deployment/http_traffic.py"
    assert host.run(f"{script} /etc/disagg-transfer/pipeline.toml http://{ADDRESS}:8000") == "401"
    assert host.run(f"stat --format %U /proc/{shown(host, HTTP, 'MainPID')}") == "disagg-transfer"


def test_only_addresses_on_the_allow_list_get_an_answer(host):
    curl = f"curl --silent --noproxy '*' --connect-timeout 10 http://{ADDRESS}:9571/readyz --interface"
    host.run(f"ip address add {UNLISTED_ADDRESS}/24 dev roce0")
    assert host.run(f"{curl} {ADDRESS}") == "ok"
    assert host.run(f"{curl} {UNLISTED_ADDRESS} || echo $?") == "28", "curl's code for a timeout"


def test_the_watchdog_restarts_a_frozen_daemon_and_no_request_is_lost(host):
    assert shown(host, LAST, "NRestarts") == "0"
    interrupted, *_ = traffic(host, 3, f"kill -STOP {shown(host, LAST, 'MainPID')}")
    assert interrupted["attempts"]["last"] == 2
    assert "Watchdog timeout" in host.run(f"journalctl --no-pager --unit {LAST}")
    assert shown(host, LAST, "NRestarts") == "1"
    assert shown(host, "disagg-transfer-worker@first", "NRestarts") == "0"


def test_stopping_a_worker_lets_its_job_finish(host):
    (trace,) = traffic(host, 1, f"systemctl stop {LAST}")
    assert trace["attempts"] == {"first": 1, "last": 1}
    assert shown(host, LAST, "Result") == "success"


def test_stopping_the_target_stops_the_workers_before_the_controller(host):
    host.run("""
        systemctl stop disagg-transfer.target
        while systemctl list-jobs | grep disagg-transfer; do sleep 1; done
    """)
    assert shown(host, CONTROLLER, "ActiveState") == "inactive"
    assert (shown(host, HTTP, "ActiveState"), shown(host, HTTP, "Result")) == ("inactive", "success")
    assert re.search("worker first-.* has left", host.run(f"journalctl --no-pager --unit {CONTROLLER}"))


def test_systemd_finds_nothing_wrong_with_the_units(host):
    units = f"disagg-transfer.target {CONTROLLER}.service {LAST}.service {HTTP}.service"
    assert host.run(f"systemd-analyze verify {units}") == ""
