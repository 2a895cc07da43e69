import pytest

from tests.faults.pipeline import NEVER
from tests.rdma.starting import start_on
from tests.streams.handlers import CHUNKS
from tests.streams.test_faults import assert_right, reach_the_gate, streaming_roles

pytestmark = [pytest.mark.rdma, pytest.mark.slow]

WORKERS = ("a-0", "b-0", "b-1")
PACKETS_PER_MIB = 256


def test_a_reader_s_daemon_killed_mid_stream_costs_only_a_second_reading(cluster, soft_roce):
    sections = {"transfer": {"transport": "rdma"}, "security": {"insecure": True}}
    cluster.configure(*streaming_roles(), controller={"worker_timeout": NEVER}, **sections)
    start_on(soft_roce, cluster, WORKERS)
    packets = soft_roce.sent_packets()
    request = reach_the_gate(cluster, timeout=200)
    cluster.kill(cluster.client.trace(request.request_id)["jobs"][1]["worker"])
    assert_right(cluster, request)
    assert cluster.client.status(request.request_id)["attempts"] == {"a": 1, "b": 2}
    assert soft_roce.sent_packets() - packets >= (2 + CHUNKS // 2) * PACKETS_PER_MIB
    cluster.wait_until_empty()
