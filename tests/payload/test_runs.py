"""A manifest that is encoded in runs has the same bytes as one that is encoded whole."""

import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload import registry, walk
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.values import Values

leaves = st.sampled_from([None, 0.5, 1, 2**70, "a", "long" * 300, np.arange(3)])
keys = st.text("ab", max_size=3) | st.sampled_from([0, 1, 2**70])
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner)
)


def packed(value, run_values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walk, "RUN_VALUES", run_values)
        return Packer({"x": value}).to_bytes(0)


@settings(derandomize=True, database=None, deadline=None)
@given(values, st.integers(2, 20))
@example([[0] * 15, [0] * 16, (0,) * 40], 16)
def test_wherever_the_runs_end(value, run_values):
    assert packed(value, run_values) == packed(value, sys.maxsize)


def test_a_list_that_shrinks_while_it_is_walked_is_refused(monkeypatch):
    class Shrinker:
        pass

    items = [Shrinker(), *range(1000)]
    monkeypatch.setattr(registry, "by_name", {})
    monkeypatch.setattr(registry, "by_class", {})
    registry.register_type(Shrinker, "shrinker", lambda _: [items.pop()], list)
    with pytest.raises(PayloadError, match="changed its length"):
        Packer({"x": items}).to_bytes(0)


def test_a_payload_of_many_megabytes_has_its_manifest():
    data = np.arange(1 << 20)
    assert np.array_equal(Values([Packer({"x": data}).to_bytes(0)])["x"], data)
