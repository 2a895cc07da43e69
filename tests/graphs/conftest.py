import contextlib

import pytest

from tests.faults.pipeline import NEVER
from tests.runner.helpers import attach, books_are_clear, take_one
from tests.support.cluster import role, wait_until

DIAMOND = {"a": "@client", "b": "a", "c": "a", "d": ["b", "c"]}


class Attached:
    """A graph whose runners are the test's own process."""

    def __init__(self, cluster, stack):
        self.cluster, self._stack, self.runners = cluster, stack, {}

    def start(self, after=DIAMOND, same_host=False, canary=None, **by_role):
        roles = [
            role(name, None, after=sources, concurrency=8) | by_role.get(name, {})
            for name, sources in after.items()
        ]
        self.cluster.start(
            *roles,
            transfer={"same_host": same_host},
            controller={"worker_timeout": NEVER},
            canary=canary or {},
        )
        self.client = self.cluster.client
        for each in roles:
            self._attach(each["name"], each.get("ranks", 1))
        return self

    def restart(self, name):
        self.cluster.kill(f"{name}-0")
        self.cluster.start_worker(name, f"{name}-0")
        self.cluster.wait_for_state(f"{name}-0", "starting")
        self.runners[name][0].close()
        self._attach(name, 1)

    def take(self, name, rank=0):
        return take_one(self.runners[name][rank])

    def submit(self, output, inputs=None, **options):
        """A request for which role a has returned that."""
        request = self.client.submit(inputs or {}, **options)
        self.take("a").finish(output)
        return request

    def roles(self, request):
        return self.client.status(request.request_id)["roles"]

    def ends_clean(self):
        wait_until(lambda: books_are_clear(self.cluster), "empty pools")
        assert self.client.violations() == []

    def _attach(self, name, ranks):
        self.runners[name] = [
            self._stack.enter_context(attach(self.cluster, f"{name}-0", rank)) for rank in range(ranks)
        ]
        self.cluster.wait_for_state(f"{name}-0", "ready")


@pytest.fixture
def graph(cluster):
    with contextlib.ExitStack() as stack:
        yield Attached(cluster, stack)


@pytest.fixture(scope="module")
def diamond(module_cluster):
    with contextlib.ExitStack() as stack:
        yield Attached(module_cluster, stack).start()
