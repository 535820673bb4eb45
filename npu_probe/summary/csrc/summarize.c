/* Runs the passes over each tile while it is in cache, and keeps the totals. */
#include <math.h>
#include <string.h>

#include "kernel.h"

/* The squares of doubles overflow and underflow, so masks and tiny values are summed at scales of their own. */
#define LARGE_SCALE 0x1p-520
#define TINY_SCALE 0x1p600
#define TINY 0x1p-400

Tables tables;

void fill_tables(void) {
    uint64_t tail = 0;
    for (int pair = BLOCK / 8 - 1; pair >= 0; pair--) {
        uint64_t key = draw(DRAW_KEY, (uint64_t)pair);
        tables.keys[2 * pair] = (uint32_t)key;
        tables.keys[2 * pair + 1] = (uint32_t)(key >> 32);
        tail += pair_term((int32_t)key, (int32_t)(key >> 32));
        tables.zero_tail[pair / 4] = tail;
    }
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0; bit < 8; bit++) tables.signs[byte][bit] = byte >> bit & 1 ? -1.0f : 1.0f;
    for (uint64_t column = 0; column < ROW_PERIOD + TILE; column++)
        tables.column_signs[column] = draw(DRAW_COLUMN_SIGNS, column % ROW_PERIOD) & 1 ? -1.0f : 1.0f;
    for (uint64_t row = 0; row < PAGE_ROWS; row++) {
        tables.row_signs[row] = draw(DRAW_ROW_SIGNS, row);
        tables.row_shuffle[row] = draw(DRAW_ROW_SHUFFLE, row) % BUCKETS;
    }
}

size_t kind_width(Kind kind) {
    static const uint8_t widths[KIND_COUNT] = {4, 2, 2, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8};
    return widths[kind];
}

typedef struct {
    const Passes *passes;
    size_t width;
    uint64_t blocks, sum;
} Hash;

INLINE void add_block(Hash *hash, uint64_t block) { hash->sum += mix(block + GOLDEN * ++hash->blocks); }

static void hash_elements(void *state, const char *data, size_t count) {
    Hash *hash = state;
    size_t bytes = count * hash->width;
    for (size_t at = 0; at < bytes; at += BLOCK) add_block(hash, hash->passes->hash(data + at, MIN(BLOCK, bytes - at)));
}

INLINE uint64_t digest(const Hash *hash, size_t count) { return mix(hash->sum + count * hash->width); }

int fingerprint(const Passes *passes, Layout *layout, uint64_t *result) {
    Hash hash = {passes, layout->width, 0, 0};
    int status = walk(passes, layout, hash_elements, &hash);
    *result = digest(&hash, layout->count);
    return status;
}

typedef struct {
    const Passes *passes;
    Kind kind;
    size_t seen;
    const Box *box;
    uint64_t page; /* of the larger tensor: the one that `partial` holds */
    Hash bits, left_out;
    int64_t nan, inf, masked, int_min, int_max;
    double min, max, sum, squares, tiny_squares, mask_sum, mask_squares;
    double sketch[BUCKETS];
    float partial[MAX_LANES * BUCKETS] ALIGNED;
} Totals;

typedef struct {
    float wide[TILE] ALIGNED, kept[TILE], masks[TILE];
    char left_out[TILE];
} Scratch;

/* Each add_* function takes one tile, and returns the floats to be sketched. */

static const float *add_floats(Totals *t, const float *x, size_t n, const char *ahead, Scratch *scratch) {
    Moments m = t->passes->moments(x, n, ahead);
    float low = m.min, high = m.max;
    if (isnan(m.squares) || low <= MASK_BELOW || high >= MASK_ABOVE) {
        Census census = t->passes->separate(x, n, scratch->kept, scratch->masks, scratch->left_out);
        low = census.min;
        high = census.max;
        t->nan += census.nan;
        t->inf += (int64_t)n - census.finite - census.nan;
        t->masked += census.finite - census.covered;
        hash_elements(&t->left_out, scratch->left_out, n);
        if (census.finite > census.covered) {
            const double rescale = LARGE_SCALE / MASK_SCALE;
            m = t->passes->moments(scratch->masks, n, NULL);
            t->mask_sum += m.sum * rescale;
            t->mask_squares += m.squares * rescale * rescale;
        }
        x = scratch->kept;
        m = t->passes->moments(x, n, NULL);
    } else
        add_block(&t->left_out, tables.zero_tail[0]);
    float top = MAX(-m.min, m.max);
    if (top > 0x1p50f || (top < 0x1p-40f && top > 0)) { /* float cannot hold these squares */
        float scale = top > 1 ? 0x1p-64f : 0x1p96f;
        for (size_t i = 0; i < n; i++) scratch->masks[i] = x[i] * scale;
        m.squares = t->passes->moments(scratch->masks, n, NULL).squares / scale / scale;
    }
    t->min = MIN(t->min, low);
    t->max = MAX(t->max, high);
    t->sum += m.sum;
    t->squares += m.squares;
    return x;
}

static const float *add_doubles(Totals *t, const char *data, size_t n, Scratch *scratch) {
    double sum = 0, squares = 0, low = t->min, high = t->max;
    for (size_t i = 0; i < n; i++) {
        double v;
        memcpy(&v, data + i * sizeof v, sizeof v);
        int covered = v > MASK_BELOW && v < MASK_ABOVE;
        scratch->left_out[i] = !covered;
        scratch->kept[i] = covered ? (float)v : 0;
        if (!isfinite(v)) {
            ++*(isnan(v) ? &t->nan : &t->inf);
            continue;
        }
        low = MIN(low, v);
        high = MAX(high, v);
        if (!covered) {
            t->masked++;
            t->mask_sum += v * LARGE_SCALE;
            t->mask_squares += (v * LARGE_SCALE) * (v * LARGE_SCALE);
            continue;
        }
        sum += v;
        if (fabs(v) < TINY)
            t->tiny_squares += (v * TINY_SCALE) * (v * TINY_SCALE);
        else
            squares += v * v;
    }
    t->min = low;
    t->max = high;
    t->sum += sum;
    t->squares += squares;
    hash_elements(&t->left_out, scratch->left_out, n);
    return scratch->kept;
}

#define ADD_INTEGERS(type, compared)                                          \
    do {                                                                      \
        compared low = (compared)t->int_min, high = (compared)t->int_max;     \
        for (size_t i = 0; i < n; i++) {                                      \
            type v;                                                           \
            memcpy(&v, data + i * sizeof v, sizeof v);                        \
            low = MIN(low, (compared)v);                                      \
            high = MAX(high, (compared)v);                                    \
            sum += (double)v;                                                 \
            squares += (double)v * (double)v;                                 \
            out[i] = (float)v;                                                \
        }                                                                     \
        t->int_min = (int64_t)low;                                            \
        t->int_max = (int64_t)high;                                           \
    } while (0)

static const float *add_wide_integers(Totals *t, const char *data, size_t n, float *out) {
    double sum = 0, squares = 0;
    switch (t->kind) {
    case U32: ADD_INTEGERS(uint32_t, int64_t); break;
    case I32: ADD_INTEGERS(int32_t, int64_t); break;
    case U64: ADD_INTEGERS(uint64_t, uint64_t); break;
    default: ADD_INTEGERS(int64_t, int64_t);
    }
    t->sum += sum;
    t->squares += squares;
    return out;
}

/* The index in the larger tensor of a shard's element, and how many from there on lie side by side in both. */
static uint64_t locate(const Box *box, uint64_t element, uint64_t *run) {
    uint64_t length = 1;
    int d = box->dims;
    while (d && (box->shape[d - 1] == 1 || box->stride[d - 1] == length)) length *= box->shape[--d];
    uint64_t index = box->start + element % length;
    *run = length - element % length;
    for (element /= length; d--; element /= box->shape[d]) index += element % box->shape[d] * box->stride[d];
    return index;
}

/* Sketches one tile of a shard, in pieces that lie within one page and either begin or end with a row. */
static void sketch_shard(Totals *t, const float *x, size_t count) {
    for (uint64_t done = 0, index = 0, run = 0, n; done < count; done += n, index += n, run -= n) {
        if (!run) index = locate(t->box, t->seen + done, &run);
        size_t lane = index % BUCKETS, row = index % PAGE / BUCKETS;
        n = MIN(MIN(run, count - done), lane ? BUCKETS - lane : PAGE - index % PAGE);
        if (index / PAGE != t->page) t->passes->fold(t->partial, t->page, t->sketch);
        t->page = index / PAGE;
        if (lane) {
            float padded[BUCKETS] = {0};
            memcpy(padded + lane, x + done, n * sizeof *x);
            t->passes->sketch(padded, BUCKETS, row, t->partial, NULL, 0);
        } else
            t->passes->sketch(x + done, n, row, t->partial, NULL, 0);
    }
}

static void add_elements(void *state, const char *data, size_t count) {
    Totals *t = state;
    Scratch scratch;
    size_t width = t->bits.width;
    while (count) {
        size_t n = MIN(count, TILE);
        const float *x;
        /* The passes that work in cache fetch the next tile meanwhile, so that memory is never idle. */
        const char *ahead = data + n * width;
        size_t lines = count > n ? width : 0;
        hash_elements(&t->bits, data, n);
        if (t->kind == F32) {
            x = add_floats(t, (const float *)data, n, lines ? ahead : NULL, &scratch);
            ahead += lines / 2 * TILE;
            lines /= 2;
        } else if (t->kind == F64)
            x = add_doubles(t, data, n, &scratch);
        else if (width >= 4)
            x = add_wide_integers(t, data, n, scratch.wide);
        else { /* no integer of 16 bits or fewer looks like a mask */
            t->passes->widen(data, n, t->kind, scratch.wide);
            x = add_floats(t, scratch.wide, n, NULL, &scratch);
        }
        data += n * width;
        count -= n;
        if (t->box)
            sketch_shard(t, x, n);
        else
            t->passes->sketch(x, n, t->seen % PAGE / BUCKETS, t->partial, ahead, lines);
        t->seen += n;
        if (!t->box && t->seen % PAGE == 0) t->passes->fold(t->partial, t->seen / PAGE - 1, t->sketch);
    }
}

int summarize(const Passes *passes, Layout *layout, Kind kind, const Box *box, Result *result) {
    Totals t = {
        .passes = passes,
        .kind = kind,
        .box = box,
        .bits = {passes, layout->width, 0, 0},
        .left_out = {passes, 1, 0, 0},
        .int_min = kind == U64 ? -1 : INT64_MAX,
        .int_max = kind == U64 ? 0 : INT64_MIN,
        .min = INFINITY,
        .max = -INFINITY,
    };
    if (walk(passes, layout, add_elements, &t) < 0) return -1;
    if (box || t.seen % PAGE) passes->fold(t.partial, box ? t.page : t.seen / PAGE, t.sketch);

    double finite = (double)((int64_t)t.seen - t.nan - t.inf);
    double covered = sqrt(t.squares);
    if (t.tiny_squares > 0) covered = hypot(covered, sqrt(t.tiny_squares) / TINY_SCALE);
    double mean = finite > 0 ? t.sum / finite + t.mask_sum / finite / LARGE_SCALE : 0;
    if (t.min <= t.max) mean = MIN(MAX(mean, t.min), t.max); /* rounding can carry it past them */
    int via_float = kind >= BOOL && layout->width < 4 && t.seen;
    *result = (Result){
        .fingerprint = digest(&t.bits, t.seen),
        .left_out = digest(&t.left_out, t.seen),
        .nan = t.nan,
        .inf = t.inf,
        .masked = t.masked,
        .min = t.min,
        .max = t.max,
        .mean = mean,
        .norm = t.masked ? hypot(covered, sqrt(t.mask_squares) / LARGE_SCALE) : covered,
        .sketch_norm = covered,
        .int_min = via_float ? (int64_t)t.min : t.int_min,
        .int_max = via_float ? (int64_t)t.max : t.int_max,
    };
    for (int bucket = 0; bucket < BUCKETS; bucket++) result->sketch[bucket] = (float)t.sketch[bucket];
    return 0;
}
