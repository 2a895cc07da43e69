import dataclasses
import enum
import sys
import types
from collections import namedtuple

import numpy as np
import pytest
import torch

from disagg_transfer import PayloadError, Shard, register_type, testing
from disagg_transfer.payload import registry
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.small import pack_value, unpack_value

pytestmark = pytest.mark.usefixtures("own_registry")

Pair = namedtuple("Pair", "keys values")


@dataclasses.dataclass
class Length:
    amount: object


class Feet(Length):
    pass


def arrived(value):
    return unpack_value(pack_value(value, "it"))


def register_pair():
    register_type(Pair, "Pair", list, Pair._make)


def test_a_reader_that_lacks_the_name_gets_the_plain_form():
    register_pair()
    packed = pack_value([Pair(1, Pair(2, 3))], "it")
    assert type(unpack_value(packed)[0].values) is Pair
    del registry.by_name["Pair"]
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
    with pytest.raises(PayloadError, match="put it in a list"):
        arrived(Pair(0, 0))
    register_type(Pair, "Pair", lambda pair: [pair], list)
    with pytest.raises(PayloadError, match="contains itself"):
        arrived(Pair(0, 0))


def test_int_enums_travel_as_values_and_as_keys():
    one = enum.IntEnum("Number", "ONE").ONE
    ((key, value),) = arrived({one: one}).items()
    assert (type(key), type(value), key, value) == (int, int, 1, 1)


def register_length(**options):
    register_type(Length, "Length", lambda length: length.amount, Length, **options)


@pytest.mark.parametrize("value", [Feet(10), type("Triple", (Pair,), {})(1, 2)])
def test_a_subclass_of_a_registered_class_is_refused(value):
    register_length()
    register_pair()
    with pytest.raises(PayloadError, match="subclasses=True"):
        arrived(value)


def test_a_subclass_travels_under_its_own_name_or_if_its_base_says_so():
    register_length(subclasses=True)
    assert arrived(Feet(10)) == Length(10)
    register_type(Feet, "Feet", lambda feet: feet.amount, Feet)
    assert arrived(Feet(10)) == Feet(10)


def test_a_name_passes_only_to_the_same_class_run_again(monkeypatch):
    def register_in(module, file):
        monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        sys.modules[module].__file__ = file
        register_type(type("Box", (), {"__module__": module}), "Box", vars, dict)

    register_in("detection", "/models/detection.py")
    register_in("detection", "/models/detection.py")
    register_in("__mp_main__", "/models/detection.py")
    with pytest.raises(ValueError, match=r"registered already, for __mp_main__\.Box"):
        register_in("shipping", "/models/shipping.py")


def passed_on(value, change=lambda form: form):
    """Through a reader that has registered nothing."""
    packed = pack_value(value, "it")
    names = registry.by_name.copy()
    classes = registry.by_class.copy()
    registry.by_name.clear()
    registry.by_class.clear()
    payload = Packer({"value": change(unpack_value(packed))}, for_pool=True).to_bytes(0)
    registry.by_name.update(names)
    registry.by_class.update(classes)
    return unpack_value(payload)


FORMS = [{"a": 1}, [1], (1,), "a", "a" * 2000, b"a", 1, 2**70, 0.5, np.ones(2), torch.ones(2)]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: type(form).__name__)
def test_a_reader_that_lacks_the_name_passes_it_on(form):
    register_length()
    length, other = passed_on([Length(form), form])
    assert (type(length), type(length.amount), type(other)) == (Length, type(form), type(form))
    assert repr(length.amount) == repr(form)


def test_a_long_list_of_tensors_keeps_its_names():
    register_length()
    assert set(map(type, passed_on([Length(torch.ones(16)) for _ in range(64)]))) == {Length}


def test_what_is_made_from_a_plain_form_has_no_name():
    register_length()
    assert type(passed_on(Length(np.ones(2)), lambda array: array * 2)) is np.ndarray
    assert type(passed_on(Length([1]), lambda items: type(items)(items))) is list
    assert passed_on(Length("a"), lambda text: {text: type(text)("b")}) == {"a": "b"}


@pytest.mark.parametrize("form", [None, True, Pair(1, 2)])
def test_a_form_that_could_not_keep_its_name_is_refused(form):
    register_length()
    register_pair()
    with pytest.raises(PayloadError, match="put it in a list"):
        arrived(Length(form))
