"""Torch keeps its modes by thread. Each task of an async handler has its own all the same."""

import asyncio
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from disagg_transfer import testing
from disagg_transfer.runner.calls import Calls
from disagg_transfer.runner.handler import Handler

WEIGHT = torch.ones(2, 2, requires_grad=True)


class MarkedOnes(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        return result + 1 if function is torch.ones else result


class MarkedZeros(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would take seconds to import

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        return result + 1 if function is torch.ops.aten.zeros.default else result


MODES = {
    "none": nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "bfloat16": partial(torch.autocast, "cpu"),
    "float16": partial(torch.autocast, "cpu", torch.float16),
    "device": partial(torch.device, "meta"),
    "function": MarkedOnes,
    "dispatch": MarkedZeros,
}


def seen():
    """What the modes do to some operations."""
    product = WEIGHT @ WEIGHT
    return (
        product.requires_grad,
        product.is_inference(),
        product.dtype,
        torch.empty(0).device,
        torch.get_default_device(),
        torch.ones(1, device="cpu").item(),
        torch.zeros(1, device="cpu").item(),
        _python_dispatch.is_in_torch_dispatch_mode(),
    )


def seen_under(name):
    with MODES[name]():
        return seen()


async def seen_later():
    await asyncio.sleep(0)
    return seen()


def run_together(function, *params):
    handler = Handler(function, {}, None)
    calls = Calls(handler, nullcontext(), len(params))

    async def call_all():
        await asyncio.gather(*(calls.call_async([testing.job({}, each)]) for each in params))

    handler.wait(call_all())
    handler.close()


@pytest.mark.parametrize("second", MODES)
@pytest.mark.parametrize("first", list(MODES)[1:])
def test_jobs_that_overlap_keep_their_own_modes_and_leave_none_on(first, second):
    plain = seen()
    expected = [[plain, seen_under(first), plain], [plain, seen_under(second), plain]]
    found = [[], []]

    async def handler(job):
        mine = found[job.params["index"]]
        mine.append(seen())
        with MODES[job.params["mode"]]():
            seen()  # fills autocast's cache of weights
            mine.append(await seen_later())
        mine.append(await seen_later())

    run_together(handler, {"index": 0, "mode": first}, {"index": 1, "mode": second})
    assert found == expected
    assert seen() == plain


@pytest.mark.parametrize("mode", list(MODES)[1:])
def test_a_task_begins_with_its_creators_modes_and_keeps_its_own_to_itself(mode):
    found = {}

    async def child():
        with MODES[mode]():
            await asyncio.Event().wait()

    async def handler(job):
        with MODES[mode]():
            heir = asyncio.create_task(seen_later())
        found["heir"] = await heir
        waiting = asyncio.create_task(child())
        found["beside"] = await seen_later()
        waiting.cancel()
        await asyncio.wait([waiting])
        found["cancelled"] = waiting.cancelled()
        return {}

    expected = {"heir": seen_under(mode), "beside": seen(), "cancelled": True}
    testing.run([handler], {})
    assert found == expected


def test_a_handler_that_yields_keeps_its_modes_from_chunk_to_chunk():
    found = {"inference": [], "none": []}

    async def handler(job):
        with MODES[job.params["mode"]]():
            for _ in range(2):
                yield 1
                found[job.params["mode"]].append(seen())

    expected = {name: [seen_under(name)] * 2 for name in found}
    run_together(handler, {"mode": "inference"}, {"mode": "none"})
    assert found == expected


@pytest.mark.parametrize("mode", ["inference", "dispatch"])
def test_a_generator_keeps_its_modes_though_each_step_is_a_task(mode):
    found = []

    async def steps():
        with MODES[mode]():
            yield seen()
            yield seen()
        yield seen()

    async def handler(job):
        generator = steps()
        for _ in range(3):
            found.append(await asyncio.ensure_future(anext(generator)))  # as `wait_for` does
            found.append(seen())
        return {}

    plain = seen()
    expected = [seen_under(mode), plain, seen_under(mode), plain, plain, plain]
    testing.run([handler], {})
    assert found == expected


@pytest.mark.parametrize("inside_a_loop", [False, True])
def test_what_init_sets_holds_for_every_job_and_what_a_job_sets_for_itself(inside_a_loop):
    found = []

    class Model:
        def __init__(self):
            self.background = asyncio.create_task(seen_later())
            torch.set_grad_enabled(False)
            torch.set_default_device("meta")
            found.append(seen())

        async def __call__(self, job):
            found.extend([await self.background, seen()])
            torch.set_grad_enabled(True)
            torch.set_default_device("cpu")
            return {}

    def use():
        with testing.Pipeline([Model]) as pipeline:
            pipeline.run({})
            pipeline.run({})

    async def use_inside_a_loop():
        use()

    plain = seen()
    if inside_a_loop:
        asyncio.run(use_inside_a_loop())
    else:
        use()
    assert found == [found[0]] * 5
    assert found[0] != plain
    assert seen() == plain


@pytest.mark.parametrize("mode", list(MODES)[1:])
def test_the_modes_of_a_test_do_not_reach_the_roles_of_a_file(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(torch, "look", lambda: str(seen()), raising=False)
    (tmp_path / "looking.py").write_text("import torch\ndef look(job): return {'seen': torch.look()}")
    (tmp_path / "pipeline.toml").write_text('[[roles]]\nname = "a"\nhandler = "looking:look"')
    plain = str(seen())
    inside = seen_under(mode)
    with MODES[mode]():
        assert testing.run(tmp_path / "pipeline.toml", {}).result == {"seen": plain}
        assert seen() == inside


def test_a_handlers_own_task_factory_is_used_and_mixes_no_modes():
    made = []
    found = []

    def factory(loop, coroutine, **options):
        async def wrapped():
            return await coroutine

        made.append(asyncio.Task(wrapped(), loop=loop, **options))
        return made[-1]

    class Model:
        def __init__(self):
            asyncio.get_running_loop().set_task_factory(factory)

        async def __call__(self, job):
            with MODES[job.params["mode"]]():
                found.append((await seen_later(), asyncio.current_task() in made))

    expected = [(seen_under("no_grad"), True), (seen_under("bfloat16"), True)]
    run_together(Model, {"mode": "no_grad"}, {"mode": "bfloat16"})
    assert found == expected


@pytest.mark.parametrize("mode", list(MODES)[1:])
def test_a_tensor_that_is_yielded_under_a_mode_arrives_as_it_is(mode):
    tensor = torch.arange(100_000.0)

    async def writer(job):
        with MODES[mode]():
            yield {"x": tensor}

    (event,) = testing.run([writer], {}).events
    assert torch.equal(event.value["x"], tensor)


def test_a_task_can_be_inspected_as_any_other():
    async def handler(job):
        task = asyncio.create_task(seen_later())
        described = [repr(task), task.get_stack()[0].f_code.co_name]
        await task
        return {"described": described}

    assert all("seen_later" in each for each in testing.run([handler], {}).result["described"])


@pytest.mark.gpu
def test_jobs_that_overlap_keep_their_own_cuda_streams():
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    default = torch.cuda.current_stream()
    found = [[], []]

    async def handler(job):
        mine = found[job.params["index"]]
        mine.append(torch.cuda.current_stream())
        with torch.cuda.stream(streams[job.params["index"]]):
            await asyncio.sleep(0)
            mine.append(torch.cuda.current_stream())

    run_together(handler, {"index": 0}, {"index": 1})
    assert found == [[default, stream] for stream in streams]
    assert torch.cuda.current_stream() == default


def test_jobs_keep_their_own_device_and_streams_on_a_stand_in_for_cuda(monkeypatch):
    state = {"device": 0, 0: 0, 1: 0}  # and each device's stream

    def set_stream(stream_id, device_index, device_type):
        state.update({"device": device_index, device_index: stream_id})

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: state.update(device=index))
    calls = {
        "_cuda_getDevice": lambda: state["device"],
        "_cuda_getCurrentStream": lambda index: (state[index], index, 1),
        "_cuda_setStream": set_stream,
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch._C, name, call, raising=False)
    found = []

    async def use(stream, device):
        set_stream(stream, device, 1)
        await asyncio.sleep(0)
        found.append(state.copy())

    async def use_both():
        await asyncio.gather(use(7, 0), use(9, 1))

    handler = Handler(lambda job: {}, {}, None)
    handler.wait(use_both())
    handler.close()
    assert found == [{"device": 0, 0: 7, 1: 0}, {"device": 1, 0: 0, 1: 9}]
    assert state == {"device": 0, 0: 0, 1: 0}


@pytest.mark.parametrize("mode", ["no_grad", "inference", "bfloat16"])
def test_a_mode_that_decorates_an_async_handler_is_refused(mode):
    @MODES[mode]()
    async def function(job): ...

    class Yielding:
        @MODES[mode]()
        async def __call__(self, job):
            yield

    for found in (function, Yielding):
        with pytest.raises(TypeError, match=r"does nothing on an `async def`.*`with"):
            Handler(found, {}, None)


def test_a_mode_that_decorates_another_async_method_is_named(caplog):
    class Model:
        @torch.no_grad()
        async def generate(self): ...

        @torch.no_grad()
        def step(self): ...

        async def __call__(self, job): ...

    Handler(Model, {}, None).close()
    (warning,) = caplog.messages
    assert "Model.generate" in warning
