"""The shipped images, and the compose file run by Docker Compose on Podman in the guest."""

import json
import re

import pytest

from tests.deployment import images
from tests.deployment.tools import tool

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(3000)]


def overrides_for_the_guest(image):
    """There, starting any health check takes over 10 s, and Mooncake's spinning workers starve soft-RoCE."""
    kind, command = json.loads(images.buildah("inspect", image))["Docker"]["config"]["Healthcheck"]["Test"]
    # Podman ignores new times unless the command is given with them.
    check = {
        "test": [kind, command.replace("$", "$$")],
        "interval": "1m",
        "timeout": "5m",
        "start_period": "30m",
    }
    settings = {"environment": {"MC_WORKERS_PER_CTX": "1"}, "healthcheck": check}
    services = dict.fromkeys(("controller", "encoder", "denoiser", "decoder"), settings)
    ready = ["CMD", "curl", "--fail", "--noproxy", "*", "http://127.0.0.1:8000/v2/health/ready"]
    return {"services": services | {"http": {"healthcheck": check | {"test": ready}}}}


@pytest.fixture(scope="module")
def compose(machine, cpu_image):
    machine.run(f"""
        mkdir /run/compose && cd /run/compose
        cp $repository/docker/{{compose.yaml,pipeline.toml}} .
        echo '{json.dumps(overrides_for_the_guest(cpu_image))}' >compose.override.yaml
        sed -i 's/^.controller.$/&\\nworker_timeout = "2m"/' pipeline.toml
        sed -i 's/^handler.*/&\\nsend_pool = "32MiB"\\nreceive_pool = "32MiB"/' pipeline.toml
        sed -i 's/^transport.*/&\\nsame_host = false/' pipeline.toml
        chmod 666 /dev/infiniband/uverbs0  # udev's job
        install -d -o 10001 keys
        podman run --rm --network none -v "$PWD/keys:/keys" {cpu_image} keygen /keys
        systemd-run --unit engine podman system service --time 0 unix:///run/engine.sock
        until [ -S /run/engine.sock ]; do sleep 1; done
    """)

    def compose(arguments):
        variables = f"DOCKER_HOST=unix:///run/engine.sock DISAGG_IMAGE={cpu_image}"
        return machine.run(f"cd /run/compose; {variables} {tool('docker-compose')} {arguments}")

    compose("up --detach --wait")
    yield compose
    print(compose("logs"))
    compose("down")


def test_healthy_containers_serve_requests_over_rdma(machine, compose):
    workers = json.loads(compose("exec -T controller disagg-transfer status --json"))["workers"]
    assert [(each["state"], each["transport"]) for each in workers] == [("ready", "rdma")] * 3
    before = machine.sent_packets()
    traffic = "python - /etc/disagg-transfer/pipeline.toml 2 <$repository/tests/deployment/traffic.py"
    for trace in json.loads(compose(f"exec -T controller {traffic}")):
        assert [job["path"] for job in trace["jobs"]] == ["inline", "rdma", "rdma"]
    assert machine.sent_packets() - before >= 4 * 256


def test_the_front_end_answers_those_who_have_its_token(compose):
    traffic = "python - /etc/disagg-transfer/pipeline.toml http://127.0.0.1:8000"
    assert compose(f"exec -T http {traffic} <$repository/tests/deployment/http_traffic.py") == "401"


def test_a_stopped_container_drains_and_exits_cleanly(compose):
    compose("stop encoder")
    assert compose("ps --all --format '{{.ExitCode}}' encoder") == "0"
    assert re.search("worker encoder.* has left", compose("logs controller"))


@pytest.mark.parametrize(
    ("kind", "driver", "build"),
    [
        ("cpu", False, "mooncake-transfer-engine-non-cuda"),
        ("cuda", False, "mooncake-transfer-engine-non-cuda"),
        ("cuda", True, "mooncake-transfer-engine"),
    ],
)
def test_an_image_is_not_root_and_shows_one_mooncake_build(kind, driver, build):
    stand_in = "ln -s /usr/lib/*/libm.so.6 /tmp/libcuda.so.1; export LD_LIBRARY_PATH=/tmp"
    first = stand_in if driver else "python -c 'import mooncake.engine'"
    script = f"set -e; {first}; id -u; pip freeze"
    user, *installed = images.run_in(images.build(kind), "sh", "-c", script).splitlines()
    assert user == "10001"
    assert [line.split("==")[0].replace("_", "-") for line in installed if "mooncake" in line] == [build]
