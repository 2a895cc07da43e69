import dataclasses
import enum
import re
from collections import namedtuple

import numpy as np
import pytest

from disagg_transfer import PayloadError, Shard, register_type, testing
from disagg_transfer.payload import registry
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.small import pack_value, unpack_value
from tests.support.cluster import ROOT

Pair = namedtuple("Pair", "keys values")


@pytest.fixture(autouse=True)
def own_registry():
    saved = {id(each): each.copy() for each in (registry.by_class, registry._by_name)}
    yield
    for each in (registry.by_class, registry._by_name):
        each.clear()
        each.update(saved[id(each)])


def arrived(value):
    return unpack_value(pack_value(value, "it"))


def register_pair():
    register_type(Pair, "Pair", list, Pair._make)


def test_a_reader_that_lacks_the_name_gets_the_plain_form():
    register_pair()
    packed = pack_value([Pair(1, Pair(2, 3))], "it")
    assert type(unpack_value(packed)[0].values) is Pair
    del registry._by_name["Pair"]
    assert unpack_value(packed) == [[1, [2, 3]]]


def test_shards_and_pages_reach_inside_a_registered_type():
    register_pair()
    value = {"kv": Pair(Shard(np.ones(2), 0), None)}
    assert Packer(value, shards_only=True).pieces == Packer(value).pieces != b""
    cache = Pair(np.zeros(3), None)
    testing.job({"kv": Pair(np.ones(2), None)}).load_pages("kv", cache, [0, 2])
    assert cache.keys.tolist() == [1, 0, 1]


def test_mistakes_name_their_cause():
    with pytest.raises(PayloadError, match="kept for `register_type`"):
        arrived({registry.TYPE_KEY: "Pair", "value": 1})
    with pytest.raises(PayloadError, match=r"send its `value`.*register_type\(Plain"):
        arrived(enum.Enum("Plain", "A").A)
    with pytest.raises(ValueError, match="travels as it is"):
        register_type(dict, "dict", list, dict)
    register_type(Pair, "Pair", lambda pair: pair[pair.keys], lambda form: {}["x"])
    with pytest.raises(ValueError, match="registered already"):
        register_type(set, "Pair", list, set)
    for keys, words in (
        (5, "to_payload of 'Pair' raised IndexError"),
        (0, "from_payload of 'Pair' raised Key"),
    ):
        with pytest.raises(PayloadError, match=words):
            arrived(Pair(keys, 0))
    register_type(Pair, "Pair", lambda pair: pair, list)
    with pytest.raises(PayloadError, match="contains itself"):
        arrived(Pair(0, 0))


def test_int_enums_travel_as_values_and_as_keys():
    one = enum.IntEnum("Number", "ONE").ONE
    ((key, value),) = arrived({one: one}).items()
    assert (type(key), type(value), key, value) == (int, int, 1, 1)


@pytest.mark.slow  # importing transformers takes seconds
def test_the_manual_s_registrations_work():
    import torch
    from PIL import Image
    from transformers import DynamicCache
    from transformers.modeling_outputs import BaseModelOutput

    box = dataclasses.make_dataclass("Box", ["label", "score"])
    names = {each.__name__: each for each in (box, DynamicCache, BaseModelOutput, register_type)}
    names |= {"Image": Image, "np": np}
    exec(
        re.search(r"(?s)## Your own types.*?```python\n(.*?)```", (ROOT / "docs/handlers.md").read_text())[1],
        names,
    )
    picture, cache = names["Image"].open(ROOT / "examples/vision_language/cat.jpg"), names["DynamicCache"]()
    for each in (picture, picture.convert("P"), picture.convert("CMYK")):
        assert arrived(each).convert("RGB").tobytes() == each.convert("RGB").tobytes()
    cache.update(keys := torch.rand(1, 2, 3, 4), -keys, 0)
    assert arrived(cache).get_seq_length() == 3 and arrived(cache).layers[0].values.equal(-keys)
    assert arrived(names["BaseModelOutput"](last_hidden_state=keys)).last_hidden_state.equal(keys)
    assert arrived(names["Box"]("cat", 0.5)) == names["Box"]("cat", 0.5)
