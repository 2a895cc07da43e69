import pytest

from benchmarks.soak_roles import is_right
from tests.faults.pipeline import MIB, NEVER
from tests.graphs.traffic import checking_roles, plan
from tests.rdma.starting import start_on

pytestmark = [pytest.mark.rdma, pytest.mark.slow]

WORKERS = ("a-0", "b-0", "c-0", "c-1", "d-0")


def test_a_killed_branch_does_not_run_the_other_again(cluster, soft_roce):
    sections = {"transfer": {"transport": "rdma"}, "security": {"insecure": True}}
    cluster.configure(*checking_roles(), controller={"worker_timeout": NEVER}, **sections)
    start_on(soft_roce, cluster, WORKERS)
    params, packets = plan("shared", MIB), soft_roce.sent_packets()
    for name in ("c-0", "c-1"):
        cluster.freeze(name)
    request = cluster.client.submit({}, params=params, timeout=200)
    status = cluster.wait_for_request(request.request_id, "c_transferring")
    assert status["roles"]["b"] == "done"
    cluster.kill(status["worker"])
    cluster.thaw("c-1" if status["worker"] == "c-0" else "c-0")
    assert is_right(request.request_id, params, request.result(), "d")
    jobs = [
        (job["role"], job["outcome"], job["path"]) for job in cluster.client.trace(request.request_id)["jobs"]
    ]
    assert jobs[1:] == [
        ("b", "done", "rdma"),
        ("c", "worker_lost", None),
        ("c", "done", "rdma"),
        ("d", "done", "rdma"),
    ]
    assert cluster.worker("b-0")["jobs_done"] == 1 and soft_roce.sent_packets() - packets >= 4 * 256
