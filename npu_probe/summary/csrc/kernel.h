/* The one-pass summary kernel. docs/internals/format.md defines what it computes. */
#ifndef NPU_PROBE_KERNEL_H
#define NPU_PROBE_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel reads memory as little-endian words"
#endif

#define BUCKETS 64
#define PAGE_ROWS 1024
#define PAGE (PAGE_ROWS * BUCKETS)
#define BLOCK 4096 /* bytes that the fingerprint hashes at a time */
#define TILE 4096  /* elements read at a time: whole blocks at any width, and small enough for L1 */
#define MASK_BELOW (-60000.0f)
#define MASK_ABOVE 0x1p100f
#define MAX_DIMS 64
#define MAX_LANES 8 /* of the passes that keep a set of the sketch's sums for each lane */
#define ROW_SUMS 16 /* in the sketch of a row, which has ROW_FIELDS numbers in all */
#define ROW_FIELDS 21
#define ROW_PERIOD 4096 /* columns after which its signs repeat */
#define GOLDEN 0x9E3779B97F4A7C15ull

#define ALIGNED __attribute__((aligned(64)))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* In the order of KIND_NAMES in arrays.py. */
typedef enum { F32, BF16, F16, F64, BOOL, U8, I8, U16, I16, U32, I32, U64, I64, KIND_COUNT } Kind;

enum { DRAW_KEY = 1, DRAW_ROW_SIGNS, DRAW_ROW_SHUFFLE, DRAW_PAGE_SIGNS, DRAW_PAGE_SHUFFLE, DRAW_COLUMN_SIGNS };

INLINE uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    return z ^ (z >> 31);
}

INLINE uint64_t draw(int purpose, uint64_t n) { return mix(GOLDEN * (8 * n + (uint64_t)purpose)); }

INLINE uint64_t pair_term(int32_t a, int32_t b) {
    return (uint64_t)((int64_t)a * b) + (((uint64_t)a + (uint64_t)b) << 32);
}

typedef struct {
    uint32_t keys[BLOCK / 4] ALIGNED;
    float signs[256][8] ALIGNED; /* the bits of a byte as +1 and -1 */
    float column_signs[ROW_PERIOD + TILE] ALIGNED;
    uint64_t row_signs[PAGE_ROWS];
    uint8_t row_shuffle[PAGE_ROWS];
    uint64_t zero_tail[BLOCK / 32 + 1]; /* what zeros add to a block from byte 32 * i on */
} Tables;

extern Tables tables;
void fill_tables(void);

typedef struct {
    float min, max;
    double sum, squares;
} Moments;

typedef struct {
    float min, max; /* of the finite elements */
    int64_t nan, finite, covered;
} Census;

/* The loops over one tile, compiled once for each instruction set. */
typedef struct {
    uint64_t (*hash)(const char *data, size_t bytes);
    void (*widen)(const char *data, size_t n, Kind kind, float *out);
    Moments (*moments)(const float *x, size_t n, const char *ahead);
    Census (*separate)(const float *x, size_t n, float *kept, float *masks, char *left_out);
    void (*sketch)(const float *x, size_t n, size_t row, float *partial, const char *ahead, size_t lines);
    void (*fold)(float *partial, uint64_t page, double *sketch);
    /* Of 16 x 16 elements of four bytes. It may be NULL. */
    void (*transpose)(char *to, size_t to_stride, const char *from, ptrdiff_t from_stride);
} Passes;

#define MASK_SCALE 0x1p-74f /* `separate` scales masks by this, so that float holds their squares */

extern const Passes portable_passes;
#ifdef __x86_64__
extern const Passes avx2_passes, avx512_passes;
#endif

/* A strided tensor. Strides are in bytes. */
typedef struct {
    const char *data;
    size_t width, count;
    int dims;
    ptrdiff_t shape[MAX_DIMS], stride[MAX_DIMS];
} Layout;

/* Receives the elements in row-major order, in whole tiles except at the end. */
typedef void (*Sink)(void *state, const char *data, size_t count);

/* Returns -1 when out of memory. */
int walk(const Passes *passes, Layout *layout, Sink sink, void *state);

typedef struct {
    uint64_t fingerprint, left_out;
    int64_t nan, inf, masked;
    double min, max, mean, norm, sketch_norm;
    int64_t int_min, int_max; /* for integer kinds; for U64, the unsigned value's bits */
    float sketch[BUCKETS];
} Result;

/* Where a shard lies in a larger tensor, whose indices its sketch is to use. Strides are in elements. */
typedef struct {
    uint64_t start, shape[MAX_DIMS], stride[MAX_DIMS];
    int dims;
} Box;

size_t kind_width(Kind kind);
/* `box` is NULL for a tensor that is no shard. */
int summarize(const Passes *passes, Layout *layout, Kind kind, const Box *box, Result *result);
int fingerprint(const Passes *passes, Layout *layout, uint64_t *result);
/* For F32, BF16 and F16. A row is `width` elements, which divides their count. */
int sketch_rows(const Passes *passes, Layout *layout, Kind kind, size_t width, float *out);

#endif
