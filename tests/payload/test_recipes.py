"""The manual's `register_type` recipes, run as they stand on the page."""

import dataclasses
import io
import re

import pytest
import torch
import transformers
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from disagg_transfer import PayloadError, register_type
from disagg_transfer.payload.small import pack_value, unpack_value
from tests.support.cluster import ROOT

TINY = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 1.0, "eos_token_id": None}


@dataclasses.dataclass
class Box:
    width: float

    def __post_init__(self):
        self.width *= 2


@pytest.fixture(autouse=True)
def recipes(own_registry):
    section = re.search(r"(?s)## Your own types(.*?)\n## ", (ROOT / "docs/handlers.md").read_text())[1]
    for block in re.findall(r"(?s)```python\n(.*?)```", section):
        exec(block, {"Box": Box, "register_type": register_type})


def arrived(value):
    return unpack_value(pack_value(value, "it"))


def test_a_dataclass_is_not_initialized_twice():
    assert arrived(Box(1)) == Box(1)


def reopened(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


def described(image):
    colours = image.convert("RGBA").tobytes()
    return image.mode, image.size, image.tobytes(), colours, dict(image.getexif())


def test_an_image_keeps_its_mode_palette_transparency_and_orientation():
    cat = Image.open(ROOT / "examples/vision_language/cat.jpg").resize((9, 5))
    turned = Image.Exif()
    turned[0x0112] = 6
    translucent = cat.convert("RGBA")
    translucent.putalpha(cat.convert("L"))
    images = [
        *(cat.convert(mode) for mode in ("RGB", "1", "L", "P", "CMYK", "F")),
        Image.new("I;16", (2, 2), 40_000),
        translucent,
        translucent.quantize(4),
        reopened(cat.quantize(4), "PNG", transparency=1),
        reopened(cat.quantize(4), "GIF"),
        reopened(cat, "JPEG", exif=turned),
    ]
    for image in images:
        assert described(arrived(image)) == described(image)


def test_an_animation_is_refused():
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    with pytest.raises(PayloadError, match="frames"):
        arrived(reopened(red, "GIF", save_all=True, append_images=[blue]))


@pytest.mark.parametrize("window", [None, 8, 22])
@torch.no_grad()
def test_a_model_goes_on_from_a_cache_as_if_it_had_not_travelled(window):
    torch.manual_seed(0)
    model = transformers.MistralForCausalLM(
        transformers.MistralConfig(**TINY, **HEADS, sliding_window=window)
    )
    prompt = torch.randint(64, (1, 21))

    def tokens(carry):
        cache = transformers.DynamicCache(config=model.config)
        model(prompt[:, :-1], None, None, cache)
        logits = []
        cache = carry(cache)
        for _ in range(6):
            logits.append(model(prompt[:, -1:], None, None, cache).logits)
        return torch.cat(logits)

    assert tokens(arrived).equal(tokens(lambda cache: cache))


def test_a_cache_with_other_state_is_refused():
    recurrent = transformers.DynamicCache()
    recurrent.layers.append(transformers.cache_utils.LinearAttentionAndFullAttentionLayer())
    recording = transformers.DynamicCache(config=transformers.MistralConfig(**TINY, sliding_window=8))
    recording.layers[0].activate_past_recording()
    annotated = transformers.DynamicCache()
    annotated.position_offset = 3
    for cache in (recurrent, recording, annotated):
        with pytest.raises(PayloadError, match="cannot carry"):
            arrived(cache)


def test_a_model_s_output_arrives_whole_or_not_at_all():
    output = BaseModelOutput(torch.ones(2), attentions=(torch.zeros(1),))
    assert repr(arrived(output)) == repr(output)
    output.mask = torch.ones(2)
    with pytest.raises(PayloadError, match="mask"):
        arrived(output)
