"""A front end whose file names another pipeline than the one at its address."""

import sys

import pytest

from tests.http.calling import FrontEnd, wait_for_log
from tests.support.cluster import COMMAND, role

OWN_ROUTES = (
    "import sys; from disagg_transfer.http import serve_routes; serve_routes(sys.argv[1], {}, port=0)"
)


@pytest.mark.parametrize("command", ["http", "serve_routes"])
def test_it_sends_that_pipeline_nothing_and_says_why(cluster, command):
    cluster.configure(role("only"), name="staging", controller={"request_timeout": "1s"}).start_controller()
    file = cluster.folder / "production.toml"
    file.write_text(cluster.config_file.read_text().replace("staging", "production"))
    if command == "http":
        cluster.spawn("http", [*COMMAND, "http", "-c", file, "--listen", "127.0.0.1:0"])
    else:
        cluster.spawn("http", [sys.executable, "-c", OWN_ROUTES, file])
    front = FrontEnd(int(wait_for_log(cluster, "http", r"serving http://127.0.0.1:(\d+)")[1]))
    cluster.client.status()
    answer = front.ask("/v2/models/production/generate", {"prompt": "a cat"})
    assert answer.status == 503
    assert "'staging', not 'production'" in answer.json["error"]
    assert cluster.client.requests() == []
