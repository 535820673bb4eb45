"""Drives a build of the C kernel with seeded layouts and contents. It imports no torch, so a sanitizer stays quick.

Usage: fuzz_kernel.py FOLDER_OF_THE_BUILD SEED CASES
"""

import ctypes
import itertools
import math
import random
import sys

WIDTHS = (4, 2, 2, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8)  # in the order of Kind in kernel.h
BOOL = 4
SIZES = (0, 1, 1, 2, 3, 7, 8, 9, 16, 17, 31, 64, 65, 130, 256, 1023, 4096, 4097, 70_000)
HUGE = (2**31, 2**32, 2**61, 2**62, 2**63 - 1)

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_size_t], [ctypes.c_void_p]


def random_layout(rng):
    """Permuted, with gaps and repeats. Also returns the number of elements that its storage needs."""
    while math.prod(shape := [rng.choice(SIZES) for _ in range(rng.randrange(5))]) > 150_000:
        continue
    stride, span = [0] * len(shape), 1
    for dim in rng.sample(range(len(shape)), len(shape)):
        stride[dim] = span * rng.choice((1, 1, 1, 1, 2, 0))
        span = max(span, stride[dim] * shape[dim] + rng.choice((0, 0, 0, 3)))
    offset = rng.choice((0, 0, 1, 5))
    needed = 0 if 0 in shape else offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return offset, tuple(shape), tuple(stride), needed


def random_bytes(rng, size, kind):
    """Noise holds NaN, infinities and subnormals; the other two take the kernel's paths for clean data."""
    table = rng.choice((bytes(range(256)), bytes(0x30 | byte & 15 for byte in range(256)), bytes(256)))
    return rng.randbytes(size).translate(bytes(byte & 1 for byte in table) if kind == BOOL else table)


def check(kernel, rng):
    kind = rng.randrange(len(WIDTHS))
    width, (offset, shape, stride, needed) = WIDTHS[kind], random_layout(rng)
    data = random_bytes(rng, needed * width, kind)
    size, address = len(data), libc.malloc(len(data))  # exact, so that one byte too far is caught
    ctypes.memmove(address, data, size)
    copy = kernel.copy(address, size, offset, width, shape, stride)
    if math.prod(shape) <= 2000 and 0 not in shape:
        places = itertools.product(
            *([n * step for n in range(length)] for length, step in zip(shape, stride, strict=True))
        )
        assert copy == b"".join(data[(offset + sum(place)) * width :][:width] for place in places)
    fingerprints = set()
    box = tuple(rng.choice((*SIZES, *HUGE)) for _ in shape), rng.choice((*SIZES, *HUGE))
    for instruction_set in ("avx512", "avx2", "portable"):
        kernel.select(instruction_set)
        fingerprints.add(kernel.summarize(address, size, offset, kind, shape, stride, lambda *fields: fields)[6])
        fingerprints.add(kernel.summarize(address, size, offset, kind, shape, stride, lambda *fields: fields, *box)[6])
        fingerprints.add(kernel.fingerprint(address, size, offset, width, shape, stride))
        if kind < 3 and shape and 0 not in shape:
            assert len(kernel.rows(address, size, offset, kind, shape, stride, shape[-1])) == 84 * math.prod(shape[:-1])
    assert len(fingerprints) == 1
    beyond = [
        (size - 1, offset, shape, stride),
        (size, offset + 1, shape, stride),
        (size, rng.choice(HUGE), shape, stride),
        (size, offset, (*shape, rng.choice((2, 5, *HUGE))), (*stride, rng.choice(HUGE))),
        (size, offset, (*shape, 2**62, rng.choice(HUGE)), (*stride, 0, 0)),
    ]
    for room, start, sizes, steps in beyond if needed else ():
        try:
            kernel.fingerprint(address, room, start, width, sizes, steps)
        except (BufferError, OverflowError):
            continue
        raise AssertionError(f"it read {sizes} by {steps} from {start}, in {room} bytes")
    libc.free(address)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    import _kernel

    generator = random.Random(int(sys.argv[2]))
    for _ in range(int(sys.argv[3])):
        check(_kernel, generator)
    print("clean")
