"""XXH3 of each block of some bytes, for blocks of over 240 bytes, with the default secret and no seed.

XXH3 adds each stripe of 64 bytes into eight lanes, and scrambles the lanes after each round of 16 stripes.
A round's sums do not depend on earlier ones, so `sum_rounds` makes all of them at once, at the memory's rate.
That leaves `finish_blocks` a sixteenth as much to walk through in order.

A block's last 64 bytes are a stripe with keys of its own, wherever they begin. No scramble follows that.
The lanes are held as four pairs, since XXH3 both swaps and merges neighbours.
"""

import struct

import triton
import triton.language as tl

LONGEST_SHORT_BYTES = 240  # XXH3 has other algorithms up to this length
ROUND_BYTES = 1024
LANES = 8
ROUNDS_PER_PROGRAM = 32  # the fastest of 32 to 128 on an H100

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_FIRST_LANES = (
    0xC2B2AE3D,
    0x9E3779B185EBCA87,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x85EBCA77,
    0x27D4EB2F165667C5,
    0x9E3779B1,
)
_FACTORS = (0x9E3779B1, 0x9E3779B185EBCA87, 0x165667919E3779F9)

# The kernels load their constants as 64-bit words, since Triton's releases differ on a large literal's type.
CONSTANTS = _SECRET + _SECRET[121:185] + _SECRET[11:75] + struct.pack("<11Q", *_FIRST_LANES, *_FACTORS)
_SCRAMBLE_KEYS_AT = tl.constexpr(16)
_LAST_STRIPE_KEYS_AT = tl.constexpr(24)
_MERGE_KEYS_AT = tl.constexpr(32)
_FIRST_LANES_AT = tl.constexpr(40)
_SCRAMBLE_FACTOR_AT = tl.constexpr(48)
_LENGTH_FACTOR_AT = tl.constexpr(49)
_AVALANCHE_FACTOR_AT = tl.constexpr(50)

_STRIPE_BYTES = tl.constexpr(64)
_STRIPES = tl.constexpr(16)
_ROUND_BYTES = tl.constexpr(ROUND_BYTES)
_LANES = tl.constexpr(LANES)
_ROUNDS_PER_PROGRAM = tl.constexpr(ROUNDS_PER_PROGRAM)
_ROUNDS_PER_STEP = tl.constexpr(32)  # their loads are issued together, so the walk seldom waits for memory


@triton.jit(do_not_specialize=["size", "block_bytes"])
def sum_rounds(
    data: tl.tensor, constants: tl.tensor, sums: tl.tensor, size: tl.tensor, block_bytes: tl.tensor
) -> None:
    """Writes eight sums for each round. Each thread keeps to one pair of lanes, so none talks to another."""
    words = data.to(tl.pointer_type(tl.uint64))
    keys = constants.to(tl.pointer_type(tl.uint64))
    rounds = tl.program_id(0) * _ROUNDS_PER_PROGRAM + tl.arange(0, _ROUNDS_PER_PROGRAM)[:, None, None]
    lane = _lane_numbers()[None, :, :]
    start = rounds * _ROUND_BYTES
    bytes_left = tl.minimum(block_bytes - start % block_bytes, size - start)
    products = tl.zeros((_ROUNDS_PER_PROGRAM, 4, 2), tl.uint64)
    plain = tl.zeros((_ROUNDS_PER_PROGRAM, 4, 2), tl.uint64)
    first_words = words + (rounds * (_STRIPES * _LANES) + lane)
    for stripe in tl.static_range(_STRIPES):
        is_before_last = bytes_left > (stripe + 1) * _STRIPE_BYTES
        word = tl.load(first_words + stripe * _LANES, mask=is_before_last, other=0)
        keyed = word ^ tl.load(keys + stripe + lane)
        product = keyed.to(tl.uint32).to(tl.uint64) * (keyed >> 32)
        products = tl.where(is_before_last, products + product, products)
        plain += word
    swapped = tl.sum(plain, 2)[:, :, None] - plain
    target = sums.to(tl.pointer_type(tl.uint64)) + (rounds * _LANES + lane)
    tl.store(target, products + swapped, mask=start < size)


@triton.jit(do_not_specialize=["size", "block_bytes"])
def finish_blocks(
    data: tl.tensor,
    constants: tl.tensor,
    sums: tl.tensor,
    digests: tl.tensor,
    size: tl.tensor,
    block_bytes: tl.tensor,
) -> None:
    """One program for each block."""
    keys = constants.to(tl.pointer_type(tl.uint64))
    lane = _lane_numbers()
    start = tl.program_id(0) * block_bytes
    length = tl.minimum(block_bytes, size - start)
    next_sums = sums.to(tl.pointer_type(tl.uint64)) + (start // _ROUND_BYTES * _LANES + lane)
    scramble_keys = tl.load(keys + _SCRAMBLE_KEYS_AT + lane)
    factor = _low_half(tl.load(keys + _SCRAMBLE_FACTOR_AT))  # the compiler then knows that it is narrow
    lanes = tl.load(keys + _FIRST_LANES_AT + lane)

    scrambles_left = (length - 1) // _ROUND_BYTES
    while scrambles_left >= _ROUNDS_PER_STEP:
        for index in tl.static_range(_ROUNDS_PER_STEP):
            lanes += tl.load(next_sums + index * _LANES)
            lanes = (lanes ^ (lanes >> 47) ^ scramble_keys) * factor
        next_sums += _ROUNDS_PER_STEP * _LANES
        scrambles_left -= _ROUNDS_PER_STEP
    while scrambles_left > 0:
        lanes += tl.load(next_sums)
        lanes = (lanes ^ (lanes >> 47) ^ scramble_keys) * factor
        next_sums += _LANES
        scrambles_left -= 1
    lanes += tl.load(next_sums)

    word = _unaligned_words(data + (start + length - _STRIPE_BYTES) + lane * 8)
    keyed = word ^ tl.load(keys + _LAST_STRIPE_KEYS_AT + lane)
    lanes += _low_half(keyed) * (keyed >> 32)
    lanes += tl.sum(word, 1)[:, None] - word

    digest = _merged(lanes ^ tl.load(keys + _MERGE_KEYS_AT + lane))
    digest += length.to(tl.uint64) * tl.load(keys + _LENGTH_FACTOR_AT)
    digest = (digest ^ (digest >> 37)) * tl.load(keys + _AVALANCHE_FACTOR_AT)
    tl.store(digests.to(tl.pointer_type(tl.uint64)) + tl.program_id(0), digest ^ (digest >> 32))


@triton.jit
def _lane_numbers() -> tl.tensor:
    return tl.arange(0, 4)[:, None] * 2 + tl.arange(0, 2)[None, :]


@triton.jit
def _low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.uint32).to(tl.uint64)


@triton.jit
def _unaligned_words(first_bytes: tl.tensor) -> tl.tensor:
    """Byte by byte, since a GPU faults on a wide load from an odd address."""
    word = tl.load(first_bytes).to(tl.uint64)
    for index in tl.static_range(1, 8):
        word |= tl.load(first_bytes + index).to(tl.uint64) << (8 * index)
    return word


@triton.jit
def _merged(lanes: tl.tensor) -> tl.tensor:
    """Multiplies each pair to 128 bits, folds that to 64, and adds up the four."""
    is_left = tl.arange(0, 2)[None, :] == 0
    left = tl.sum(tl.where(is_left, lanes, tl.zeros((4, 2), tl.uint64)), 1)
    right = tl.sum(lanes, 1) - left
    lowest = _low_half(left) * _low_half(right)
    first_middle = (left >> 32) * _low_half(right)
    second_middle = _low_half(left) * (right >> 32)
    middle = (lowest >> 32) + _low_half(first_middle) + second_middle
    high = (left >> 32) * (right >> 32) + (first_middle >> 32) + (middle >> 32)
    return tl.sum(high ^ (left * right), 0)
