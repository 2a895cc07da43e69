"""An async handler's plain methods may use its event loop in any way that a program may."""

import asyncio

import pytest
import uvloop

from disagg_transfer import testing


async def own_loop():
    return asyncio.get_running_loop()


def on_a_new_loop():
    loop = asyncio.new_event_loop()
    loop.run_until_complete(own_loop())
    loop.close()


@pytest.fixture(params=[asyncio.DefaultEventLoopPolicy, uvloop.EventLoopPolicy])
def policy(request):
    before = asyncio.get_event_loop_policy()
    asyncio.set_event_loop_policy(request.param())
    yield
    asyncio.set_event_loop_policy(before)


@pytest.mark.parametrize("find_loop", ["get_event_loop", "get_running_loop"])
def test_init_and_close_may_run_the_loop_that_the_jobs_have(policy, find_loop):
    loops = []

    class Engine:
        def __init__(self):
            self.background = asyncio.create_task(own_loop())
            self.close()

        async def __call__(self, job):
            loops.extend([await self.background, asyncio.get_running_loop()])
            return {}

        def close(self):
            loops.append(getattr(asyncio, find_loop)().run_until_complete(own_loop()))

    testing.run([Engine], {})
    assert loops == [loops[0]] * 4


@pytest.mark.parametrize("run", [lambda: asyncio.run(own_loop()), on_a_new_loop], ids=["run", "new loop"])
def test_init_may_run_a_loop_of_its_own(policy, run):
    class Engine:
        def __init__(self):
            run()
            self.background = asyncio.create_task(own_loop())

        async def __call__(self, job):
            return {"same": await self.background is asyncio.get_running_loop()}

    assert testing.run([Engine], {}).result == {"same": True}


def test_the_callers_loop_stays_its_own(policy):
    class Engine:
        def __init__(self):
            asyncio.run(own_loop())

        async def __call__(self, job):
            return {}

    async def use():
        testing.run([Engine], {})
        return asyncio.get_running_loop()

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    assert loop.run_until_complete(use()) is loop
    assert asyncio.get_event_loop() is loop
    with pytest.raises(RuntimeError, match="no running event loop"):
        asyncio.get_running_loop()
    loop.close()
