import time

from tests.support.cluster import wait_until

EMULATED_START_S = 270


def start_on(soft_roce, cluster, workers):
    """The controller, and workers that are named for their role, as in a-0."""
    cluster.start_controller()
    for name in workers:
        cluster.start_worker(name[0], name, "--host", soft_roce.address, "--rdma-device", soft_roce.device)

    def all_ready():
        time.sleep(0.5)  # under emulation, looking often would slow the start
        for name, process in cluster.processes.items():
            assert process.poll() is None, cluster.log(name)
        return cluster.log("controller").count("is ready") == len(workers)

    wait_until(all_ready, "the workers", EMULATED_START_S)
