"""The definitions in docs/internals/format.md are kept for good. If these fail, old dumps no longer compare."""

import struct

import numpy as np
import pytest
import torch

from npu_probe.summary.model import SUMMARY_VERSION, sketch_vector
from tests.summary.support import PATHS, summary_of

WORD = 2**64
G = 0x9E3779B97F4A7C15


def mix(z):
    z %= WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def draw(purpose, n):
    return mix(G * (8 * n + purpose))


def fingerprint(data):
    total = len(data)
    for number, start in enumerate(range(0, len(data), 4096), 1):
        block = 0
        for p, word in enumerate(struct.unpack("<512Q", data[start : start + 4096].ljust(4096, b"\0"))):
            a, b = struct.unpack("<ii", struct.pack("<Q", word ^ draw(1, p)))
            block += a * b + 2**32 * (a + b)
        total += mix(block + G * number)
    return f"{mix(total):016x}"


def is_covered(x):
    return -60000 < x < 2**100


def sketch(values):
    sums = [0.0] * 64
    for i, x in enumerate(values):
        if is_covered(x):
            lane, row, page = i % 64, i // 64 % 1024, i // 65536
            middle = lane ^ draw(3, row) % 64
            flips = (draw(2, row) >> lane) + (draw(4, page) >> middle)
            sums[middle ^ draw(5, page) % 64] += -x if flips % 2 else x
    return sums


def sample(count):
    """Small integers, so that every sum is exact."""
    x = (torch.arange(count) ** 2 % 251 - 125).float()
    x[5::9973] = -torch.inf
    x[6::7919] = -1e9
    return x


@pytest.fixture(scope="module", params=[1, 77, 4096, 70001])
def defined(request):
    x = sample(request.param)
    flags = bytes(not is_covered(value) for value in x.tolist())
    return x, fingerprint(x.numpy().tobytes()), sketch(x.tolist()), fingerprint(flags) if any(flags) else None


@pytest.mark.parametrize("path", PATHS)
def test_follows_the_documented_definition(defined, path):
    x, *expected = defined
    summary = summary_of(x, path)
    assert [summary.fingerprint, sketch_vector(summary).tolist(), summary.left_out] == expected


@pytest.mark.parametrize("path", PATHS)
def test_known_values(path):
    assert SUMMARY_VERSION == 1
    assert summary_of(torch.empty(0), path).fingerprint == fingerprint(b"") == "0000000000000000"
    small = summary_of(torch.tensor([1.0, 2.0, 3.0]), path)
    assert small.fingerprint == "7eaa9493fce6cbe5"
    vector = sketch_vector(small)
    assert {int(bucket): vector[bucket] for bucket in np.flatnonzero(vector)} == {20: -1.0, 21: 2.0, 22: -3.0}
    large = summary_of(sample(200_000), path)
    assert (large.fingerprint, large.left_out) == ("01380cfb67e8bc88", "317844440c2f8fbc")
    assert sketch_vector(large)[:4].tolist() == [1463.0, -4320.0, -3279.0, -1831.0]
