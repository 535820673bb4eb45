"""The whole summary as one Triton kernel, for CUDA and for Ascend. The only module that imports Triton.

`fused.py` plans its launches and finishes its results. A *tile* is the STEP consecutive elements, in row-major order,
that a program holds at a time. A *span* is a few tiles within one page, and has one record in the output.

It keeps to what triton-ascend offers: signed integers only, no atomics, no `where` or `%` on vectors of int64, and a
gather only of floats along the last axis. It gives the compiler no hint that it could not check: where a load may be
vectorised, the arithmetic shows it, as in `count // RUN * RUN`.
"""

import triton
import triton.language as tl

from npu_probe.summary import definition, fused_format

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))

# A kernel can read only those globals that are `constexpr`.
INF = tl.constexpr(float("inf"))
MASK_BELOW, MASK_ABOVE = tl.constexpr(definition.MASK_BELOW), tl.constexpr(definition.MASK_ABOVE)
PAGE, PAGE_ROWS, ROW_PERIOD = map(tl.constexpr, (definition.PAGE, definition.PAGE_ROWS, definition.ROW_PERIOD))
GOLDEN, MIX_FIRST, MIX_SECOND = (tl.constexpr(word - 2**64) for word in definition.MULTIPLIERS)
PAGE_SIGNS, PAGE_SHUFFLE = map(tl.constexpr, definition.PAGE_PURPOSES)
ENLARGE, SHRINK, SHRINK_MASKS = map(
    tl.constexpr, (fused_format.ENLARGE, fused_format.SHRINK, fused_format.SHRINK_MASKS)
)
SPAN_HEAD, ROW_RECORD = tl.constexpr(fused_format.SPAN_HEAD), tl.constexpr(fused_format.ROW_RECORD)
ROW_PIECE, SHARD_ROWS = tl.constexpr(fused_format.ROW_PIECE), tl.constexpr(fused_format.SHARD_ROWS)
# A tile whose sum of squares lies between these has no mask, NaN or Inf, and has lost nothing to underflow.
LEAST_PLAIN, GREATEST_PLAIN = tl.constexpr(2.0**-80), tl.constexpr(0.99 * definition.MASK_BELOW**2)


@triton.jit
def _divide(first, index, size):
    """Divides `first + index` by `size`, with only the scalar in 64 bits: both parts of the quotient, and the rest."""
    quotient = first // size
    index += (first - quotient * size).to(tl.int32)
    carry = index // size
    return quotient, carry, (index - carry * size).to(tl.int64)


@triton.jit
def _offsets(first, index, size0, size1, size2, stride0, stride1, stride2, stride3):
    """Where the elements `first + index` of four dimensions lie. Dimension 0 is the innermost."""
    first, index, at0 = _divide(first, index, size0)
    first, index, at1 = _divide(first, index, size1)
    first, index, at2 = _divide(first, index, size2)
    return at0 * stride0 + at1 * stride1 + at2 * stride2 + (first + index) * stride3


@triton.jit
def _keep(bits, inside):
    """Zeros where `inside` is false."""
    return bits & tl.where(inside, -1, 0).to(bits.dtype)


@triton.jit
def _load(
    X, first, count, size0, size1, size2, stride0, stride1, stride2, stride3, RUN: tl.constexpr, STEP: tl.constexpr
):
    """The bits of `count` elements from `first` on, then zeros up to STEP. With RUN, both are multiples of it.

    A scattered load has no mask, because triton-ascend would read every address and apply the mask afterwards. It
    reads the last element again instead.
    """
    index = tl.arange(0, STEP)
    if RUN == 0:
        if (first | count) & 15 == 0:
            bits = tl.load(X + first // 16 * 16 + index, index < count // 16 * 16, 0)
        else:
            bits = tl.load(X + first + index, index < count, 0)
    elif RUN == 1:
        offsets = _offsets(first, tl.minimum(index, count - 1), size0, size1, size2, stride0, stride1, stride2, stride3)
        bits = _keep(tl.load(X + offsets), index < count)
    else:
        run = tl.minimum(tl.arange(0, STEP // RUN), count // RUN - 1)
        starts = _offsets(
            first // RUN, run, size0 // RUN, size1, size2, 1, stride1 // RUN, stride2 // RUN, stride3 // RUN
        )
        bits = tl.reshape(tl.load(X + (starts * RUN)[:, None] + tl.arange(0, RUN)[None, :]), (STEP,))
        bits = _keep(bits, index < count // RUN * RUN)
    return bits


@triton.jit
def _integers(bits, KIND: tl.constexpr):
    if KIND == "uint8":
        values = bits.to(tl.int32) & 0xFF
    elif KIND == "int64":
        values = bits
    else:
        values = bits.to(tl.int32)
    return values


@triton.jit
def _floats(bits, KIND: tl.constexpr):
    if KIND == "float32":
        x = bits.to(tl.float32, bitcast=True)
    elif KIND == "bfloat16":
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == "float16":
        x = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = _integers(bits, KIND).to(tl.float32)
    return x


@triton.jit
def _pack(parts, BITS: tl.constexpr):
    """Joins each two neighbours of so many bits, the first in the low half."""
    low, high = tl.split(tl.reshape(parts, (parts.numel // 2, 2)))
    return (low.to(tl.int32) & ((1 << BITS) - 1)) | (high.to(tl.int32) << BITS)


@triton.jit
def _store_hashes(Out, bits, Keys, first, WIDTH: tl.constexpr):
    """Stores the fingerprint's sum for each block in a tile, or for the part of a block that the tile is."""
    WORDS: tl.constexpr = bits.numel * WIDTH // 8
    BLOCKS: tl.constexpr = (WORDS + 511) // 512
    SHARE: tl.constexpr = WORDS // BLOCKS
    if WIDTH == 8:
        a, b = bits.to(tl.int32), (bits >> 32).to(tl.int32)
    else:
        if WIDTH == 1:
            bits = _pack(bits, 8)
        if WIDTH <= 2:
            bits = _pack(bits, 16)
        a, b = tl.split(tl.reshape(bits, (WORDS, 2)))
    part = 0
    if SHARE < 512:
        part = ((first * WIDTH // (8 * SHARE)) & (512 // SHARE - 1)).to(tl.int32)
    key_a, key_b = tl.split(tl.reshape(tl.load(Keys + part * (2 * SHARE) + tl.arange(0, 2 * SHARE)), (SHARE, 2)))
    a = tl.reshape(a, (BLOCKS, SHARE)) ^ key_a[None, :]
    b = tl.reshape(b, (BLOCKS, SHARE)) ^ key_b[None, :]
    terms = a.to(tl.int64) * b.to(tl.int64) + ((a + b).to(tl.int64) << 32)
    tl.store(Out + tl.arange(0, BLOCKS), tl.sum(terms, 1))


@triton.jit
def _bucketed(x, Pattern, first, VECTOR: tl.constexpr):
    """Signs each element, and moves it within its row of 64 to its bucket in the page."""
    start = (first & (PAGE - 1)).to(tl.int32) // VECTOR * VECTOR  # so that each thread gets the entries of its elements
    entries = tl.load(Pattern + start + tl.arange(0, x.numel))
    x = tl.gather(x, entries.to(tl.int32) & (x.numel - 1), 0)
    return tl.where(entries < 0, -x, x)


@triton.jit
def _scramble(z, BITS: tl.constexpr):
    """`z ^ z >> BITS` with the shift of an unsigned integer."""
    return z ^ ((z >> BITS) & ((1 << (64 - BITS)) - 1))


@triton.jit
def _draw(PURPOSE: tl.constexpr, n):
    z = (8 * n + PURPOSE) * GOLDEN
    return _scramble(_scramble(_scramble(z, 30) * MIX_FIRST, 27) * MIX_SECOND, 31)


@triton.jit
def _page_pattern(page, bucket):
    """The page's own bucket that goes to this bucket of the sketch, and 1 if it is negated."""
    middle, signs = bucket ^ (_draw(PAGE_SHUFFLE, page) & 63).to(tl.int32), _draw(PAGE_SIGNS, page)
    half = tl.where(middle < 32, signs.to(tl.int32), (signs >> 32).to(tl.int32))
    return middle, (half >> (middle & 31)) & 1


@triton.jit
def _by_thread(x, VECTOR: tl.constexpr):
    """Axis 1 counts the 128 threads of a GPU's program, so a reduction over the others exchanges nothing."""
    return tl.reshape(x, (x.numel // (128 * VECTOR), 128, VECTOR))


@triton.jit
def _sums(x, VECTOR: tl.constexpr):
    return tl.sum(tl.sum(_by_thread(x, VECTOR), 0), 1)


@triton.jit
def _widen(low, high, lows, highs, VECTOR: tl.constexpr):
    low = tl.minimum(low, tl.min(tl.min(_by_thread(lows, VECTOR), 0), 1))
    return low, tl.maximum(high, tl.max(tl.max(_by_thread(highs, VECTOR), 0), 1))


@triton.jit
def _square(x):
    return x * x


@triton.jit
def _summarize_span(
    X, Longs, Floats, Keys, Pattern, origin, start, length, tiles,
    size0, size1, size2, stride0, stride1, stride2, stride3,
    KIND: tl.constexpr, WIDTH: tl.constexpr, REAL: tl.constexpr, RUN: tl.constexpr, STEP: tl.constexpr,
    VECTOR: tl.constexpr,
):  # fmt: skip
    """Writes the record of `length` elements from `start` on, as `fused_format.span_record` lays it out.

    The first loop hashes each whole tile, and finishes those that are *plain*: nearly all. The second reads the others
    again, 1024 elements at a time. In one loop, what they need would take twice the registers from every tile.
    """
    BLOCKS: tl.constexpr = (STEP * WIDTH + 4095) // 4096
    PARTS: tl.constexpr = STEP // 1024
    LeftOut = Longs + SPAN_HEAD
    Hashes = LeftOut + tiles * PARTS
    zero = tl.zeros((128,), tl.float32)
    total, sketch, plain = zero, tl.zeros((1024,), tl.float32), 0.0
    if REAL:
        low, high = zero + INF, zero - INF
    else:
        filler = _integers(tl.load(X), KIND)  # an element, so it cannot widen the range
        low = tl.zeros((128,), filler.dtype) + filler
        high = low
    whole, finished = length // STEP, 0  # a bit for each tile
    for tile in range(whole):
        first = start + tile * STEP
        if RUN == 0:
            bits = tl.load(X + first // STEP * STEP + tl.arange(0, STEP))
        else:
            bits = _load(X, first, STEP, size0, size1, size2, stride0, stride1, stride2, stride3, RUN, STEP)
        _store_hashes(Hashes + tile * BLOCKS, bits, Keys, first, WIDTH)
        x = _floats(bits, KIND)
        if REAL:
            squares, values = tl.sum(x * x), x
            is_plain = (squares > LEAST_PLAIN) & (squares < GREATEST_PLAIN)
        else:
            squares, values = tl.sum(_square(x * SHRINK)), _integers(bits, KIND)
            is_plain = True
        if is_plain:
            finished |= 1 << tile
            plain += squares
            low, high = _widen(low, high, values, values, VECTOR)
            total += _sums(x, VECTOR)
            sketch += tl.sum(tl.reshape(_bucketed(x, Pattern, first, VECTOR), (PARTS, 1024)), 0)
            tl.store(LeftOut + tile * PARTS + tl.arange(0, PARTS), 0)
    if whole * STEP < length:
        last = start + whole * STEP
        tail = _load(X, last, length - whole * STEP, size0, size1, size2, stride0, stride1, stride2, stride3, RUN, STEP)
        _store_hashes(Hashes + whole * BLOCKS, tail, Keys, last, WIDTH)

    enlarged, unscaled, shrunk, mask_total, mask_squares = zero, zero, zero, zero, zero
    nans, infs, masks = zero, zero, zero
    for part in range(tl.cdiv(length, 1024)):
        if (finished >> (part // PARTS)) & 1 == 0:
            at, count = start + part * 1024, tl.minimum(length - part * 1024, 1024)
            some = _load(X, at, count, size0, size1, size2, stride0, stride1, stride2, stride3, RUN, 1024)
            y, inside = _floats(some, KIND), tl.arange(0, 1024) < count
            if REAL:
                is_finite, is_covered = tl.abs(y) < INF, (y > MASK_BELOW) & (y < MASK_ABOVE)
                lows, highs = tl.where(is_finite & inside, y, INF), tl.where(is_finite & inside, y, -INF)
                _store_hashes(LeftOut + part, tl.where(is_covered, 0, 1), Keys, at, 1)
                nans += _sums(tl.where(tl.abs(y) <= INF, 0.0, 1.0), VECTOR)
                infs += _sums(tl.where(tl.abs(y) == INF, 1.0, 0.0), VECTOR)
                masks += _sums(tl.where(is_finite & ~is_covered, 1.0, 0.0), VECTOR)
                masked = tl.where(is_finite & ~is_covered, y * SHRINK_MASKS, 0.0)
                mask_total += _sums(masked, VECTOR)
                mask_squares += _sums(masked * masked, VECTOR)
                y = tl.where(is_covered, y, 0.0)
                enlarged += _sums(_square(y * ENLARGE), VECTOR)
                unscaled += _sums(y * y, VECTOR)
            else:
                lows = _integers(some, KIND) + filler * tl.where(inside, 0, 1)
                highs = lows
            low, high = _widen(low, high, lows, highs, VECTOR)
            shrunk += _sums(_square(y * SHRINK), VECTOR)
            total += _sums(y, VECTOR)
            sketch += _bucketed(y, Pattern, at, VECTOR)

    middle, negate = _page_pattern((origin + start) // PAGE, tl.arange(0, 64))
    buckets = tl.gather(tl.sum(tl.reshape(sketch, (16, 64)), 0), middle, 0)
    tl.store(Floats + tl.arange(0, 64), tl.where(negate != 0, -buckets, buckets))
    tl.store(Floats + 64, tl.sum(total))
    tl.store(Floats + 65, plain)
    if REAL:
        tl.store(Floats + 74, tl.min(low))
        tl.store(Floats + 76, tl.max(high))
    else:
        tl.store(Longs + 37, tl.min(low))
        tl.store(Longs + 38, tl.max(high))
    if finished == (1 << tiles) - 1:
        tl.store(Floats + 66 + tl.arange(0, 8), 0.0)
    else:
        tl.store(Floats + 66, tl.sum(enlarged))
        tl.store(Floats + 67, tl.sum(unscaled))
        tl.store(Floats + 68, tl.sum(shrunk))
        tl.store(Floats + 69, tl.sum(mask_total))
        tl.store(Floats + 70, tl.sum(mask_squares))
        tl.store(Floats + 71, tl.sum(nans))
        tl.store(Floats + 72, tl.sum(infs))
        tl.store(Floats + 73, tl.sum(masks))


@triton.jit
def _sketch_row(
    X, Out, ColumnSigns, start, length, size0, size1, size2, stride0, stride1, stride2, stride3,
    KIND: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Writes the record of a row, or of a piece of one, as `fused_format.finish_rows` reads it."""
    index = tl.arange(0, 1024)
    zero = tl.zeros((128,), tl.float32)
    enlarged, unscaled, shrunk, low, high = zero, zero, zero, zero + INF, zero - INF
    sums, counts = (
        tl.zeros((1024,), tl.float32),
        tl.zeros((128,), tl.int32),
    )  # NaN in the high half, left out in the low
    for part in range(tl.cdiv(length, 1024)):
        count = tl.minimum(length - part * 1024, 1024)
        bits = _load(X, start + part * 1024, count, size0, size1, size2, stride0, stride1, stride2, stride3, RUN, 1024)
        x = _floats(bits, KIND)
        is_covered = (x > MASK_BELOW) & (x < MASK_ABOVE)
        counts += _sums(tl.where(is_covered, 0, tl.where(tl.abs(x) <= INF, 1, (1 << 16) + 1)), VECTOR)
        x = tl.where(is_covered, x, 0.0)
        low, high = _widen(low, high, tl.where(index < count, x, INF), tl.where(index < count, x, -INF), VECTOR)
        sums += x * tl.load(ColumnSigns + (tl.cast(part, tl.int32) & (ROW_PERIOD // 1024 - 1)) * 1024 + index)
        enlarged += _sums(_square(x * ENLARGE), VECTOR)
        unscaled += _sums(x * x, VECTOR)
        shrunk += _sums(_square(x * SHRINK), VECTOR)
    tl.store(Out + tl.arange(0, 16), tl.sum(tl.reshape(sums, (64, 16)), 0))
    tl.store(Out + 16, tl.sum(enlarged))
    tl.store(Out + 17, tl.sum(unscaled))
    tl.store(Out + 18, tl.sum(shrunk))
    tl.store(Out + 19, tl.min(low))
    tl.store(Out + 20, tl.max(high))
    both = tl.sum(counts)
    tl.store(Out + 21, both >> 16)
    tl.store(Out + 22, both & 0xFFFF)


@triton.jit
def _sketch_shard(
    X, Out, Pattern, start, length, touched, size0, size1, size2, stride0, stride1, stride2, stride3,
    origin, outer1, outer2, outer3, KIND: tl.constexpr, REAL: tl.constexpr,
):  # fmt: skip
    """Writes the finished sketch of a part of a shard, by the indices of the larger tensor.

    Each line of the shard's dimension 0 touches at most `touched` of the larger tensor's rows of 64. This takes
    `length` of those rows from `start` on, and reads for each bucket the one element of the row that goes there.
    """
    index = tl.arange(0, 16)[None, :, None]  # in the middle, so that eight buckets in a thread share a row's arithmetic
    bucket = 8 * tl.arange(0, 8)[:, None, None] + tl.arange(0, 8)[None, None, :]
    sketch = tl.zeros((8, 16, 8), tl.float32)
    for done in range(0, length, 16):
        first, line, nth = _divide(start + done, tl.minimum(index, length - done - 1), touched)
        first, line, at1 = _divide(first, line, size1)
        first, line, at2 = _divide(first, line, size2)
        at3 = first + line
        begins = origin + at1 * outer1 + at2 * outer2 + at3 * outer3
        row = (begins >> 6) + nth
        in_page = (row & (PAGE_ROWS - 1)).to(tl.int32)
        middle, negate = _page_pattern(row // PAGE_ROWS, bucket)
        entry = tl.load(Pattern + 64 * in_page + middle).to(tl.int32)
        at0 = (64 * row - begins).to(tl.int32) + (entry & 63)
        inside = (at0 >= 0) & (at0 < size0) & (index < length - done)
        offsets = at1 * stride1 + at2 * stride2 + at3 * stride3 + tl.where(inside, at0, 0).to(tl.int64) * stride0
        x = tl.where(inside, _floats(tl.load(X + offsets), KIND), 0.0)
        if REAL:
            x = tl.where((x > MASK_BELOW) & (x < MASK_ABOVE), x, 0.0)
        sketch += tl.where(negate != (entry >> 15) & 1, -x, x)
    tl.store(Out + 8 * tl.arange(0, 8)[:, None] + tl.arange(0, 8)[None, :], tl.sum(sketch, 1))


@triton.jit(do_not_specialize=fused_format.Scalars._fields)
def summarize(
    X, Longs, Floats, Keys, Pattern, ColumnSigns,
    elements: tl.int64, tiles: tl.int32,
    size0: tl.int32, size1: tl.int32, size2: tl.int32,
    stride0: tl.int64, stride1: tl.int64, stride2: tl.int64, stride3: tl.int64,
    rows_at: tl.int64, width: tl.int64, swapped_width: tl.int64,
    shard_at: tl.int64, touched: tl.int32, origin: tl.int64, outer1: tl.int64, outer2: tl.int64, outer3: tl.int64,
    KIND: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, STEP: tl.constexpr, VECTOR: tl.constexpr,
    ROWS: tl.constexpr, SHARD: tl.constexpr,
):  # fmt: skip
    """`fused_format` describes the arguments. Each program takes every so many spans, rows and parts of a shard."""
    REAL: tl.constexpr = (KIND == "float32" or KIND == "bfloat16") or KIND == "float16"
    program, programs = tl.program_id(0), tl.num_programs(0)
    count = elements.to(tl.int64)
    record = SPAN_HEAD + tiles * (STEP // 1024 + (STEP * WIDTH + 4095) // 4096)
    for span in range(program, tl.cdiv(count, tiles * STEP).to(tl.int32), programs):
        start, at = tl.cast(span, tl.int64) * tiles * STEP, tl.cast(span, tl.int64) * record
        _summarize_span(
            X, Longs + at, Floats + 2 * at, Keys, Pattern, origin,
            start, tl.minimum(count - start, tiles * STEP).to(tl.int32), tiles,
            size0, size1, size2, stride0, stride1, stride2, stride3, KIND, WIDTH, REAL, RUN, STEP, VECTOR,
        )  # fmt: skip
    if ROWS:
        width, rows_at = width.to(tl.int64), rows_at.to(tl.int64)
        for _ in range(1 + (swapped_width > 0).to(tl.int32)):
            pieces = tl.cdiv(width, ROW_PIECE)
            items = count // width * pieces
            for item in range(program, items.to(tl.int32), programs):
                row = item // pieces
                column = (item - row * pieces) * ROW_PIECE
                _sketch_row(
                    X, Floats + rows_at + tl.cast(item, tl.int64) * ROW_RECORD, ColumnSigns,
                    row * width + column, tl.minimum(width - column, ROW_PIECE).to(tl.int32),
                    size0, size1, size2, stride0, stride1, stride2, stride3, KIND, RUN, VECTOR,
                )  # fmt: skip
            rows_at += items * ROW_RECORD
            width = swapped_width.to(tl.int64)
            size1, size2, stride1, stride2 = size2, size1, stride2, stride1
    if SHARD:
        rows = count // size0 * touched
        for part in range(program, tl.cdiv(rows, SHARD_ROWS).to(tl.int32), programs):
            first = tl.cast(part, tl.int64) * SHARD_ROWS
            _sketch_shard(
                X, Floats + shard_at + tl.cast(part, tl.int64) * 64, Pattern,
                first, tl.minimum(rows - first, SHARD_ROWS).to(tl.int32), touched,
                size0, size1, size2, stride0, stride1, stride2, stride3, origin, outer1, outer2, outer3, KIND, REAL,
            )  # fmt: skip
