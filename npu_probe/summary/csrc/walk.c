/* Delivers a strided tensor's elements in row-major order. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

#define MAX_WIDTH 16
#define CACHE_LINE 64
#define PANEL_BYTES (128 << 10)
#define MAX_PANEL_BYTES (16 << 20)

/* Collects runs of any length into whole tiles. */
typedef struct {
    const Passes *passes;
    Sink sink;
    void *state;
    size_t width, held;
    char tile[TILE * MAX_WIDTH] ALIGNED;
} Collector;

/* The switch gives each copy a constant size. */
#define FOR_WIDTH(width, statement)                          \
    switch (width) {                                         \
    case 1: { enum { W = 1 }; statement; } break;            \
    case 2: { enum { W = 2 }; statement; } break;            \
    case 4: { enum { W = 4 }; statement; } break;            \
    case 8: { enum { W = 8 }; statement; } break;            \
    default: { enum { W = MAX_WIDTH }; statement; }          \
    }

static void gather(char *restrict to, const char *restrict from, ptrdiff_t stride, size_t n, size_t width) {
    if (stride == (ptrdiff_t)width)
        memcpy(to, from, n * width);
    else if (stride == 0)
        FOR_WIDTH(width, for (size_t i = 0; i < n; i++) memcpy(to + i * W, from, W))
    else
        FOR_WIDTH(width, for (size_t i = 0; i < n; i++, from += stride) memcpy(to + i * W, from, W))
}

static void collect(Collector *c, const char *data, ptrdiff_t stride, size_t count) {
    while (count) {
        size_t n = MIN(count, TILE - c->held);
        if (n == TILE && stride == (ptrdiff_t)c->width) {
            n = count - count % TILE;
            c->sink(c->state, data, n);
        } else {
            gather(c->tile + c->held * c->width, data, stride, n, c->width);
            c->held = (c->held + n) % TILE;
            if (!c->held) c->sink(c->state, c->tile, TILE);
        }
        data += (ptrdiff_t)n * stride;
        count -= n;
    }
}

/* Such as a head of attention, or half of one. Calling `collect` for each would take longer than the copy. */
static int is_short_row(const Layout *l) {
    size_t bytes = (size_t)l->shape[l->dims - 1] * l->width;
    return bytes % 32 == 0 && bytes <= 8 * CACHE_LINE;
}

static void collect_rows(Collector *c, const char *data, ptrdiff_t stride, size_t rows, size_t length) {
    size_t bytes = length * c->width;
    while (rows) {
        size_t n = MIN(rows - 1, (TILE - 1 - c->held) / length); /* the last one may fill the tile */
        char *to = c->tile + c->held * c->width;
        for (size_t row = 0; row < n; row++, data += stride)
            for (size_t at = 0; at < bytes; at += 32, to += 32) {
                memcpy(to, data + at, 32);
                __asm__ volatile(""); /* or the compiler makes one call of memcpy out of this loop */
            }
        c->held += n * length;
        collect(c, data, (ptrdiff_t)c->width, length);
        if (rows -= n + 1) data += stride;
    }
}

/* Steps `index` through dimensions first to last - 1. Returns 0 after the last position, with all reset. */
INLINE int advance(const Layout *l, int first, int last, ptrdiff_t *index, const char **data) {
    for (int d = last - 1; d >= first; d--) {
        if (++index[d] < l->shape[d]) {
            *data += l->stride[d];
            return 1;
        }
        *data -= l->stride[d] * (l->shape[d] - 1);
        index[d] = 0;
    }
    return 0;
}

typedef uint32_t words __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) (words) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) (words) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

/* Transposes a square of 16-byte rows, by interleaving its upper and lower half log2(side) times. */
INLINE void transpose_square(char *to, size_t to_stride, const char *from, ptrdiff_t from_stride, int side) {
    words rows[8], next[8];
    for (int i = 0; i < side; i++) memcpy(&rows[i], from + i * from_stride, 16);
#pragma GCC unroll 3
    for (int round = 1; round < side; round *= 2) {
        for (int i = 0; i < side / 2; i++) {
            words a = rows[i], b = rows[i + side / 2];
            next[2 * i] = side == 4 ? SHUFFLE(words, a, b, 0, 4, 1, 5) : SHUFFLE(halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * i + 1] =
                side == 4 ? SHUFFLE(words, a, b, 2, 6, 3, 7) : SHUFFLE(halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
        }
        for (int i = 0; i < side; i++) rows[i] = next[i];
    }
    for (int i = 0; i < side; i++) memcpy(to + (size_t)i * to_stride, &rows[i], 16);
}

/* Copies rows x columns elements whose rows are adjacent in `from`, a cache line of each row at a time. */
INLINE void transpose(const Passes *passes, char *to, size_t pitch, const char *from, ptrdiff_t stride, size_t rows,
                      size_t columns, size_t width) {
    size_t side = 16 / width, band = CACHE_LINE / width;
    for (size_t first = 0; first < columns; first += band) {
        size_t n = MIN(band, columns - first), row = 0;
        const char *source = from + (ptrdiff_t)first * stride;
        char *target = to + first * width;
        for (size_t column = band; column < MIN(2 * band, columns - first); column++)
            __builtin_prefetch(source + (ptrdiff_t)column * stride);
        if (width == 4 && n == band && passes->transpose)
            for (; row + band <= rows; row += band)
                passes->transpose(target + row * pitch, pitch, source + row * width, stride);
        if ((width == 2 || width == 4) && n % side == 0)
            for (; row + side <= rows; row += side)
                for (size_t column = 0; column < n; column += side)
                    transpose_square(target + row * pitch + column * width, pitch,
                                     source + (ptrdiff_t)column * stride + row * width, stride, (int)side);
        for (; row < rows; row++) gather(target + row * pitch, source + row * width, stride, n, width);
    }
}

/* For tensors whose dimension `dense`, not the last, is adjacent in memory. Reading those in row-major
 * order would use one element of each cache line, so several slices are rearranged at once. */
static int walk_panels(const Layout *l, int dense, size_t slice, Collector *c) {
    size_t width = l->width, pitch = slice * width, line = CACHE_LINE / width;
    size_t gap = pitch % 1024 ? 0 : CACHE_LINE; /* or the rows would evict each other from one cache set */
    pitch += gap;
    size_t size = (size_t)l->shape[dense], height = MIN(size, MAX(line, PANEL_BYTES / pitch / line * line));
    int last = l->dims - 1;
    size_t columns = (size_t)l->shape[last];
    char *panel = malloc(height * pitch);
    if (!panel) return -1;
    ptrdiff_t index[MAX_DIMS] = {0};
    const char *data = l->data;
    do {
        for (size_t first = 0; first < size; first += height) {
            size_t rows = MIN(height, size - first);
            const char *from = data + first * width;
            char *to = panel;
            do {
                FOR_WIDTH(width, transpose(c->passes, to, pitch, from, l->stride[last], rows, columns, W))
                to += columns * width;
            } while (advance(l, dense + 1, last, index, &from));
            for (size_t row = 0, run = gap ? 1 : rows; row < rows; row += run)
                collect(c, panel + row * pitch, (ptrdiff_t)width, run * slice);
        }
    } while (advance(l, 0, dense, index, &data));
    free(panel);
    return 0;
}

/* Drops dimensions of size 1, and merges neighbours that one stride describes. */
static void simplify(Layout *l) {
    int dims = 0;
    for (int d = 0; d < l->dims; d++) {
        if (l->shape[d] == 1) continue;
        if (dims && l->stride[dims - 1] == l->shape[d] * l->stride[d])
            l->shape[dims - 1] *= l->shape[d];
        else
            l->shape[dims++] = l->shape[d];
        l->stride[dims - 1] = l->stride[d];
    }
    l->dims = dims;
}

static int walk_strided(const Passes *passes, const Layout *l, Sink sink, void *state) {
    Collector c;
    c.passes = passes;
    c.sink = sink;
    c.state = state;
    c.width = l->width;
    c.held = 0;
    int last = l->dims - 1, dense = last;
    size_t slice = 1;
    while (dense >= 0 && l->stride[dense] != (ptrdiff_t)l->width) slice *= (size_t)l->shape[dense--];
    if (dense >= 0 && dense < last && l->stride[last] != 0 &&
        slice * MIN(CACHE_LINE, (size_t)l->shape[dense] * l->width) <= MAX_PANEL_BYTES) {
        if (walk_panels(l, dense, slice, &c) < 0) return -1;
    } else if (last > 0 && dense == last && is_short_row(l)) {
        ptrdiff_t index[MAX_DIMS] = {0};
        const char *data = l->data;
        do collect_rows(&c, data, l->stride[last - 1], (size_t)l->shape[last - 1], (size_t)l->shape[last]);
        while (advance(l, 0, last - 1, index, &data));
    } else {
        ptrdiff_t index[MAX_DIMS] = {0};
        const char *data = l->data;
        do collect(&c, data, l->stride[last], (size_t)l->shape[last]);
        while (advance(l, 0, last, index, &data));
    }
    if (c.held) sink(state, c.tile, c.held);
    return 0;
}

int walk(const Passes *passes, Layout *layout, Sink sink, void *state) {
    if (!layout->count) return 0;
    simplify(layout);
    if (layout->dims > 1 || (layout->dims == 1 && layout->stride[0] != (ptrdiff_t)layout->width))
        return walk_strided(passes, layout, sink, state);
    sink(state, layout->data, layout->count);
    return 0;
}
