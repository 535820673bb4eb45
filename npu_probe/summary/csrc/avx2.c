/* The passes for x86-64 processors with AVX2, FMA and F16C. Only this file may use those instructions. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define PASSES avx2_passes

typedef float floats __attribute__((vector_size(32)));
typedef int32_t ints __attribute__((vector_size(32)));

INLINE floats lesser(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats greater(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE uint64_t hash_words(const char *data, const uint32_t *keys, size_t n) {
    __m256i products = _mm256_setzero_si256(), words = products;
#pragma GCC unroll 4
    for (size_t i = 0; i < n; i += 8) {
        __m256i v = _mm256_loadu_si256((const __m256i *)(data + 4 * i)) ^ *(const __m256i *)(keys + i);
        products = _mm256_add_epi64(products, _mm256_mul_epi32(v, _mm256_srli_epi64(v, 32)));
        words = _mm256_add_epi32(words, v);
    }
    words = _mm256_slli_epi64(_mm256_add_epi32(words, _mm256_srli_epi64(words, 32)), 32);
    products = _mm256_add_epi64(products, words);
    return (uint64_t)products[0] + (uint64_t)products[1] + (uint64_t)products[2] + (uint64_t)products[3];
}

INLINE void widen_halves(const char *data, size_t n, float *out) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(data + 2 * i))));
    for (; i < n; i++) {
        uint16_t half;
        memcpy(&half, data + 2 * i, 2);
        out[i] = _cvtsh_ss(half);
    }
}

#include "passes.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
