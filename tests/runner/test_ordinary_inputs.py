"""Every tensor that comes out of a pipeline can be changed in place, wherever it was first read."""

import pytest
import torch

from tests.support.cluster import PATIENCE_S


@pytest.mark.parametrize("length", [4, 100_000])
def test_tensors_first_read_in_inference_mode_are_ordinary(pipeline, runner, length):
    small, sent = torch.zeros(2, 2), {"x": torch.zeros(2, length)}
    request = pipeline.client.submit(sent, params={"x": small})
    (job,) = runner.take(1, PATIENCE_S)
    runner.send("model-0", "key", sent, PATIENCE_S)
    with torch.inference_mode():
        read = [job.inputs["x"], job.params["x"], job.shard("x", 0), job.shard("x", 1, length=2)]
        read.append(runner.receive("key", PATIENCE_S)["x"])
        job.emit(small)
        job.finish(sent)
        read += [request.result(PATIENCE_S)["x"], *(event.value for event in request.events())]
    assert [tensor.add_(1).detach_().is_inference() for tensor in read] == [False] * 7
