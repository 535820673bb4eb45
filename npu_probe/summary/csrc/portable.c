/* The passes in 128-bit generic vectors, which become NEON on aarch64 and SSE2 on x86-64. */
#include <string.h>

#include "kernel.h"

#define LANES 4
#define PASSES portable_passes

typedef float floats __attribute__((vector_size(16)));
typedef int32_t ints __attribute__((vector_size(16)));

INLINE floats choose(ints where, floats a, floats b) { return (floats)((where & (ints)a) | (~where & (ints)b)); }
INLINE floats lesser(floats a, floats b) { return choose(a < b, a, b); }
INLINE floats greater(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

INLINE uint64_t hash_words(const char *data, const uint32_t *keys, size_t n) {
    uint64_t products = 0;
    uint32_t words = 0;
    for (size_t i = 0; i < n; i += 2) {
        uint32_t a, b;
        memcpy(&a, data + 4 * i, 4);
        memcpy(&b, data + 4 * i + 4, 4);
        a ^= keys[i];
        b ^= keys[i + 1];
        products += (uint64_t)((int64_t)(int32_t)a * (int32_t)b);
        words += a + b;
    }
    return products + ((uint64_t)words << 32);
}

INLINE void widen_halves(const char *restrict data, size_t n, float *restrict out) {
    for (size_t i = 0; i < n; i++) {
        uint16_t half;
        memcpy(&half, data + 2 * i, 2);
        int32_t size = half & 0x7FFF;
        union { float value; uint32_t bits; } subnormal = {(float)size * 0x1p-24f};
        uint32_t normal = ((uint32_t)size << 13) + ((size >= 0x7C00 ? 224u : 112u) << 23);
        uint32_t is_subnormal = -(uint32_t)(size < 0x400);
        uint32_t bits = (is_subnormal & subnormal.bits) | (~is_subnormal & normal) | (uint32_t)(half & 0x8000) << 16;
        memcpy(out + i, &bits, 4);
    }
}

#include "passes.h"
