import itertools

import pytest
import torch

from npu_probe.recording.values.memory import geometry_of
from npu_probe.summary import native
from tests.summary.support import PATHS, needs_kernel, normal, random_bits, seeded, summary_of

BASES = {
    "normal": lambda: normal(64, 2048),
    "ones": lambda: torch.ones(64, 2048),
    "zeros": lambda: torch.zeros(64, 2048),
    "bfloat16": lambda: normal(64, 2048).bfloat16(),
}


def fingerprint(x):
    return native.fingerprint_memory(x.untyped_storage(), *geometry_of(x)) or summary_of(x).fingerprint


def assert_distinct(tensors):
    fingerprints = [fingerprint(x) for x in tensors]
    assert len(set(fingerprints)) == len(fingerprints)


@needs_kernel
@pytest.mark.parametrize("base", [torch.zeros(4100, dtype=torch.uint8), random_bits(4100, torch.uint8)])
def test_sees_every_flipped_bit(base):
    data = base.numpy()
    seen = {fingerprint(base)}
    for index, bit in itertools.product(range(len(data)), range(8)):
        data[index] ^= 1 << bit
        seen.add(fingerprint(base))
        data[index] ^= 1 << bit
    assert len(seen) == 1 + 8 * len(data)


def test_sees_swapped_elements():
    x = torch.arange(70000.0)

    def swapped(i, j):
        y = x.clone()
        y[i], y[j] = x[j], x[i]
        return y

    assert_distinct([x, *(swapped(i, i + 2**k) for i in (0, 1, 1023, 4095) for k in range(17))])


def test_sees_swapped_rows_and_halves():
    x = normal(8, 1024)  # each row is one block
    assert_distinct([x, x[[1, 0, *range(2, 8)]], x.roll(4, 0), x.roll(512, 1), x.flip(0), x.flip(1), x.t()])


@pytest.mark.parametrize("base", BASES)
def test_sees_flipped_signs(base):
    x = BASES[base]().view(-1)

    def flipped(where):
        y = x.clone()
        y[where] = -y[where]
        return y

    order = torch.randperm(len(x), generator=seeded(0))
    scattered = [order[: 2**k] for k in range(17)]
    regular = [slice(first, None, 2**k) for k in range(1, 13) for first in (0, 1)]
    assert_distinct([x, -x, *map(flipped, [*scattered, *regular, slice(2), slice(1024), slice(2048)])])


@needs_kernel
def test_sees_every_pattern_of_signs_in_a_constant_tensor():
    signs = 1.0 - 2 * (torch.arange(2**14)[:, None] >> torch.arange(14) & 1)
    assert_distinct(signs)


def test_sees_the_length_of_zeros():
    assert_distinct(torch.zeros(count, dtype=torch.uint8) for count in (0, 1, 2, 8, 32, 4095, 4096, 4097, 8192))


@pytest.mark.parametrize("path", PATHS)
def test_a_reshape_keeps_the_whole_summary(path):
    x = normal(6, 50, 300)
    assert summary_of(x, path) == summary_of(x.view(-1), path) == summary_of(x.view(900, 1, 100), path)


def test_ignores_the_thread_count():
    x, before = normal(300_000), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert summary_of(x, "operators").fingerprint == fingerprint(x)
    finally:
        torch.set_num_threads(before)
