"""What would arrive with part of its data missing is refused. What loses nothing travels."""

import time
import warnings
from collections import ChainMap, Counter, OrderedDict, UserDict
from collections.abc import Mapping

import numpy as np
import pytest
import torch

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload.markers import Pages, Shard
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.small import pack_value
from tests.payload.helpers import assert_arrived, round_trip


def having(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def subclass(base, **members):
    return type("Special", (base,), members)


def parameter():
    return torch.nn.Parameter(torch.ones(2))


class Wrapper(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


SCALABLE = {
    "tensor": lambda: torch.ones(2),
    "tensor subclass": lambda: torch.ones(2).as_subclass(subclass(torch.Tensor)),
    "tensor with slots": lambda: torch.ones(2).as_subclass(subclass(torch.Tensor, __slots__=("scale",))),
    "parameter": parameter,
    "array subclass": lambda: np.ones(2).view(subclass(np.ndarray)),
    "array with slots": lambda: np.ones(2).view(subclass(np.ndarray, __slots__=("scale",))),
    "numpy scalar": lambda: subclass(np.float32)(1),
    "list": lambda: subclass(list)([1]),
    "list with slots": lambda: subclass(list, __slots__=("scale",))([1]),
    "tuple": lambda: subclass(tuple)([1]),
    "dict": lambda: subclass(dict)(a=1),
    "dict with that key": lambda: subclass(dict)(scale=2),
    "ordered dict": lambda: OrderedDict(a=1),
    "user dict": lambda: UserDict(a=1),
    "mapping": lambda: Wrapper(a=1),
}


@pytest.mark.parametrize("make", SCALABLE.values(), ids=SCALABLE)
def test_a_value_travels_until_it_has_an_attribute(make):
    assert_arrived(round_trip(make()), make())
    with pytest.raises(PayloadError, match=r"^payload\['a'\]\[1\]: .*scale"):
        Packer({"a": [0, having(make(), scale=1)]})


LOSSY = {
    "private attribute": lambda: having(parameter(), _scale=0.5),
    "public flag": lambda: having(parameter(), transposed=True),
    "shard": lambda: Shard(having(torch.ones(2), scale=2), 0),
    "pages": lambda: Pages(having(torch.ones(2), scale=2), [0]),
    "dtype metadata": lambda: np.ones(2, np.dtype("f4", metadata={"unit": "m"})),
    "a matrix's product": lambda: np.ones((2, 2)).view(np.matrix),
    "a chararray's comparison": lambda: np.char.array(["a "]),
    "a tensor's own product": lambda: torch.ones(2).as_subclass(subclass(torch.Tensor, __mul__=torch.dot)),
    "a tuple's own sum": lambda: subclass(tuple, __add__=lambda first, second: 0)([1]),
    "fields outside the tuple": time.gmtime,
    "a key twice": lambda: subclass(Wrapper, __iter__=lambda _: iter("aa"), __len__=lambda _: 2)(a=1),
}


@pytest.mark.parametrize("make", LOSSY.values(), ids=LOSSY)
def test_other_losses_are_refused(make):
    with pytest.raises(PayloadError, match=r"^payload\['a'\]: "):
        Packer({"a": make()})


def test_the_top_level_and_small_values_are_checked_too():
    with pytest.raises(PayloadError, match=r"^payload: .*scale"):
        Packer(having(OrderedDict(), scale=2))
    with pytest.raises(PayloadError, match=r"^params\['a'\]: .*scale"):
        pack_value({"a": having(torch.ones(1), scale=2)}, "params")


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
def test_a_named_tensor_is_refused():
    with warnings.catch_warnings(action="ignore"), pytest.raises(PayloadError, match="names"):
        Packer({"a": torch.ones(2, names=["batch"])})


def marked_for_the_compiler():
    torch._dynamo.mark_dynamic(tensor := torch.ones(2), 0)
    torch._dynamo.mark_static_address(tensor)
    return tensor


WHOLE = {
    "flagged parameter": lambda: having(parameter(), _is_hf_initialized=True, _no_weight_decay=True),
    "flagged buffer": lambda: having(
        torch.ones(2), _is_hf_initialized=True, _is_buffer=True, persistent=True
    ),
    "marked for the compiler": marked_for_the_compiler,
    "attribute that is None": lambda: having(torch.ones(2), scale=None),
    "state dict": lambda: torch.nn.BatchNorm1d(2).state_dict(),
    "result of max": lambda: torch.ones(2, 2).max(0),
    "items as attributes": lambda: having(subclass(dict)(a=1), a=1),
    "others": lambda: [Counter("aab"), ChainMap({"a": 1}, {"b": 2}), torch.Size([1])],
}


@pytest.mark.parametrize("make", WHOLE.values(), ids=WHOLE)
def test_bookkeeping_is_no_loss(make):
    assert_arrived(round_trip(make()), make())


def test_an_array_in_a_file_travels(tmp_path):
    array = np.memmap(tmp_path / "array", "u1", "w+", shape=4)
    assert_arrived(round_trip(array), array)


def test_what_transformers_and_diffusers_return_travels(tmp_path):
    transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")
    tokenizers = pytest.importorskip("tokenizers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=4)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    model = transformers.GPT2Model.from_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    encoding = transformers.PreTrainedTokenizerFast(tokenizer_object=words)(["a"], return_tensors="pt")
    sent = [
        encoding,
        model(encoding["input_ids"], use_cache=False, output_hidden_states=True),
        dict(model.named_parameters()),
        model.state_dict(),
        transformers.BatchFeature({"pixels": torch.ones(2)}, skip_tensor_conversion=["other"]),
        diffusers.configuration_utils.FrozenDict(steps=2),
        diffusers.ImagePipelineOutput(images=np.ones(2)),
    ]
    assert_arrived(round_trip(sent), sent)
