/* The loops over one tile. The including file defines LANES, PASSES, the types `floats` and `ints`, and
 * lesser, greater, multiply_add, hash_words and widen_halves. It may define TRANSPOSE, and OWN_SKETCH if it has
 * `sketch` and `fold`. */
#include <math.h>
#include <string.h>

INLINE floats load(const float *x) {
    floats v;
    memcpy(&v, x, sizeof v);
    return v;
}

INLINE void store(float *x, floats v) { memcpy(x, &v, sizeof v); }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats only(ints where, floats v) { return (floats)(where & (ints)v); }

static uint64_t hash(const char *data, size_t bytes) {
    size_t done = bytes / 32;
    uint64_t sum = hash_words(data, tables.keys, done * 8);
    if (bytes % 32) {
        char last[32] = {0};
        memcpy(last, data + done * 32, bytes % 32);
        sum += hash_words(last, tables.keys + done++ * 8, 8);
    }
    return sum + tables.zero_tail[done];
}

#define WIDEN(type, value)                          \
    for (size_t i = 0; i < n; i++) {                \
        type v;                                     \
        memcpy(&v, data + i * sizeof v, sizeof v);  \
        out[i] = (value);                           \
    }                                               \
    break

INLINE float from_bfloat(uint16_t bits) {
    union { uint32_t bits; float value; } wide = {(uint32_t)bits << 16};
    return wide.value;
}

/* For the kinds that float holds exactly. */
static void widen(const char *restrict data, size_t n, Kind kind, float *restrict out) {
    switch (kind) {
    case BF16: WIDEN(uint16_t, from_bfloat(v));
    case BOOL: WIDEN(uint8_t, (float)(int32_t)MIN(v, 1));
    case U8: WIDEN(uint8_t, v);
    case I8: WIDEN(int8_t, v);
    case U16: WIDEN(uint16_t, v);
    case I16: WIDEN(int16_t, v);
    default: widen_halves(data, n, out);
    }
}

/* A NaN shows in `squares`; `min` and `max` then mean nothing. Prefetches 2 * n bytes at `ahead`, if given. */
static Moments moments(const float *x, size_t n, const char *ahead) {
    floats low = splat(INFINITY), high = -low, sum = {0}, squares = {0};
    size_t i = 0, whole = n - n % (4 * LANES);
    while (i < whole) {
        /* Short runs keep the rounding of float sums near one unit, even for a constant tensor. */
        floats s = {0}, q0 = {0}, q1 = {0}, q2 = {0}, q3 = {0};
        for (size_t stop = MIN(whole, i + 64 * LANES); i < stop; i += 4 * LANES) {
            for (size_t at = 0; ahead && at < 8 * LANES; at += 64) __builtin_prefetch(ahead + 2 * i + at);
            floats a = load(x + i), b = load(x + i + LANES), c = load(x + i + 2 * LANES), d = load(x + i + 3 * LANES);
            low = lesser(low, lesser(lesser(a, b), lesser(c, d)));
            high = greater(high, greater(greater(a, b), greater(c, d)));
            s += (a + b) + (c + d);
            q0 = multiply_add(a, a, q0);
            q1 = multiply_add(b, b, q1);
            q2 = multiply_add(c, c, q2);
            q3 = multiply_add(d, d, q3);
        }
        sum += s;
        squares += (q0 + q1) + (q2 + q3);
    }
    Moments lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = (Moments){low[lane], high[lane], sum[lane], squares[lane]};
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2) /* as a tree: a chain would take a third of the tile's time */
#pragma GCC unroll 8
        for (int lane = 0; lane < half; lane++) {
            Moments a = lanes[lane], b = lanes[lane + half];
            lanes[lane] = (Moments){MIN(a.min, b.min), MAX(a.max, b.max), a.sum + b.sum, a.squares + b.squares};
        }
    Moments m = lanes[0];
    for (; i < n; i++) {
        m.min = MIN(m.min, x[i]);
        m.max = MAX(m.max, x[i]);
        m.sum += x[i];
        m.squares += (double)x[i] * x[i];
    }
    return m;
}

/* Splits x into what the sketch covers and the finite rest, each with zeros elsewhere. */
static Census separate(const float *restrict x, size_t n, float *restrict kept, float *restrict masks,
                       char *restrict left_out) {
    floats inf = splat(INFINITY), low = inf, high = -inf;
    ints nan = {0}, finite = {0}, covered = {0};
    size_t i = 0;
    for (; i < n; i += LANES) {
        floats v;
        if (i + LANES <= n)
            v = load(x + i);
        else {
            float last[LANES];
            for (size_t lane = 0; lane < LANES; lane++) last[lane] = i + lane < n ? x[i + lane] : NAN;
            v = load(last);
        }
        ints is_finite = (v < inf) & (v > -inf), is_covered = (v > MASK_BELOW) & (v < MASK_ABOVE);
        ints value = is_finite & (ints)v;
        low = lesser(low, (floats)(value | (~is_finite & (ints)inf)));
        high = greater(high, (floats)(value | (~is_finite & (ints)-inf)));
        nan -= v != v;
        finite -= is_finite;
        covered -= is_covered;
        store(kept + i, only(is_covered, v));
        store(masks + i, only(~is_covered, (floats)value) * MASK_SCALE);
    }
    Census census = {INFINITY, -INFINITY, -(int64_t)(i - n), 0, 0}; /* the last vector was padded with NaN */
    for (int lane = 0; lane < LANES; lane++) {
        census.min = MIN(census.min, low[lane]);
        census.max = MAX(census.max, high[lane]);
        census.nan += nan[lane];
        census.finite += finite[lane];
        census.covered += covered[lane];
    }
    for (i = 0; i < n; i++) left_out[i] = kept[i] != x[i];
    return census;
}

#ifndef OWN_SKETCH
/* Lane shuffles are slow, so rows that need the same one share a set of sums, which `fold` shuffles once. */
INLINE void sketch_row(const float *x, size_t row, float *partial) {
    uint64_t signs = tables.row_signs[row];
    size_t shuffle = tables.row_shuffle[row], lanes = shuffle % LANES, vectors = shuffle - lanes;
    float *sums = partial + lanes * BUCKETS;
#pragma GCC unroll 16
    for (size_t j = 0; j < BUCKETS; j += LANES) {
        float *to = sums + (j ^ vectors);
        store(to, multiply_add(load(x + j), load(tables.signs[(signs >> j) & 255]), load(to)));
    }
}

/* Prefetches `lines` cache lines at `ahead` for each row. */
static void sketch(const float *x, size_t n, size_t row, float *partial, const char *ahead, size_t lines) {
    for (; n >= BUCKETS; n -= BUCKETS, x += BUCKETS, row++) {
        for (size_t line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead);
        sketch_row(x, row, partial);
    }
    if (n) {
        float last[BUCKETS] = {0};
        memcpy(last, x, n * sizeof *x);
        sketch_row(last, row, partial);
    }
}

/* Adds a finished page to the sketch, and clears its sums. */
static void fold(float *partial, uint64_t page, double *total) {
    uint64_t signs = draw(DRAW_PAGE_SIGNS, page);
    size_t shuffle = draw(DRAW_PAGE_SHUFFLE, page) % BUCKETS;
    for (size_t j = 0; j < BUCKETS; j += LANES) {
        floats sum = {0};
#pragma GCC unroll 8
        for (size_t lanes = 0; lanes < LANES; lanes++) {
            floats v = load(partial + lanes * BUCKETS + j), shuffled = {0};
#pragma GCC unroll 8
            for (size_t lane = 0; lane < LANES; lane++) shuffled[lane] = v[lane ^ lanes];
            sum += shuffled;
        }
        sum *= load(tables.signs[(signs >> j) & 255]);
        for (size_t lane = 0; lane < LANES; lane++) total[(j + lane) ^ shuffle] += sum[lane];
    }
    memset(partial, 0, LANES * BUCKETS * sizeof *partial);
}
#endif

#ifndef TRANSPOSE
#define TRANSPOSE NULL
#endif

const Passes PASSES = {hash, widen, moments, separate, sketch, fold, TRANSPOSE};
