/* The passes for x86-64 processors with AVX-512. Only this file may use those instructions. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma")
#endif

#define LANES 16
#define PASSES avx512_passes
#define OWN_SKETCH
#define TRANSPOSE transpose

typedef float floats __attribute__((vector_size(64)));
typedef int32_t ints __attribute__((vector_size(64)));

INLINE floats lesser(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE floats greater(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE void add_words(__m512i v, __m512i *products, __m512i *words) {
    *products = _mm512_add_epi64(*products, _mm512_mul_epi32(v, _mm512_srli_epi64(v, 32)));
    *words = _mm512_add_epi32(*words, v);
}

INLINE __m512i keyed(const char *data, const uint32_t *keys, size_t i) {
    return _mm512_loadu_si512(data + 4 * i) ^ _mm512_loadu_si512(keys + i);
}

INLINE uint64_t hash_words(const char *data, const uint32_t *keys, size_t n) {
    __m512i products = _mm512_setzero_si512(), words = products, more_products = products, more_words = products;
    size_t i = 0;
#pragma GCC unroll 2
    for (; i + 32 <= n; i += 32) { /* two sets of sums, because an addition may take two cycles */
        /* The processor's own prefetch stops at the end of a page. */
        __builtin_prefetch(data + 4 * i + BLOCK);
        __builtin_prefetch(data + 4 * i + BLOCK + 64);
        add_words(keyed(data, keys, i), &products, &words);
        add_words(keyed(data, keys, i + 16), &more_products, &more_words);
    }
    for (; i < n; i += 8)
        add_words(_mm512_maskz_loadu_epi32(0xFF, data + 4 * i) ^ _mm512_maskz_loadu_epi32(0xFF, keys + i),
                  &products, &words);
    words = _mm512_add_epi32(words, more_words);
    words = _mm512_slli_epi64(_mm512_add_epi32(words, _mm512_srli_epi64(words, 32)), 32);
    products = _mm512_add_epi64(_mm512_add_epi64(products, more_products), words);
    __m256i half = _mm256_add_epi64(_mm512_castsi512_si256(products), _mm512_extracti64x4_epi64(products, 1));
    __m128i quarter = _mm_add_epi64(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    return (uint64_t)quarter[0] + (uint64_t)quarter[1];
}

INLINE void widen_halves(const char *data, size_t n, float *out) {
    for (size_t i = 0; i < n; i += LANES) {
        __mmask16 inside = (__mmask16)((1u << MIN(n - i, LANES)) - 1);
        _mm512_mask_storeu_ps(out + i, inside, _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(inside, data + 2 * i)));
    }
}

/* Shuffles are quick here, so the sums stay in registers, and `partial` holds one set. */
INLINE void sketch_row(const float *x, size_t row, floats *sums) {
    const ints in_order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    size_t shuffle = tables.row_shuffle[row];
    __m512i order = (__m512i)in_order ^ _mm512_set1_epi8((char)shuffle); /* only the low four bits count */
#pragma GCC unroll 4
    for (size_t j = 0; j < BUCKETS / LANES; j++) {
        size_t from = j ^ (shuffle / LANES);
        __mmask16 negate;
        memcpy(&negate, (const char *)&tables.row_signs[row] + 2 * from, 2);
        __m512 v = _mm512_loadu_ps(x + from * LANES);
        sums[j] += _mm512_permutexvar_ps(order, _mm512_mask_xor_ps(v, negate, v, _mm512_set1_ps(-0.0f)));
    }
}

static void sketch(const float *x, size_t n, size_t row, float *partial, const char *ahead, size_t lines) {
    floats sums[BUCKETS / LANES] = {{0}};
    for (; n >= BUCKETS; n -= BUCKETS, x += BUCKETS, row++) {
        for (size_t line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead);
        sketch_row(x, row, sums);
    }
    if (n) {
        float last[BUCKETS] = {0};
        memcpy(last, x, n * sizeof *x);
        sketch_row(last, row, sums);
    }
    for (size_t j = 0; j < BUCKETS / LANES; j++)
        _mm512_storeu_ps(partial + j * LANES, _mm512_loadu_ps(partial + j * LANES) + sums[j]);
}

static void fold(float *partial, uint64_t page, double *total) {
    uint64_t signs = draw(DRAW_PAGE_SIGNS, page);
    size_t shuffle = draw(DRAW_PAGE_SHUFFLE, page) % BUCKETS;
    for (size_t j = 0; j < BUCKETS; j++) total[j ^ shuffle] += partial[j] * (1.0f - 2.0f * (float)(signs >> j & 1));
    memset(partial, 0, BUCKETS * sizeof *partial);
}

/* By interleaving the upper and the lower half four times. */
static void transpose(char *to, size_t to_stride, const char *from, ptrdiff_t from_stride) {
    const ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
    __m512i rows[16], next[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) rows[i] = _mm512_loadu_si512(from + i * from_stride);
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            next[2 * i] = _mm512_permutex2var_epi32(rows[i], (__m512i)low, rows[i + 8]);
            next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], (__m512i)high, rows[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < 16; i++) _mm512_storeu_si512(to + i * to_stride, rows[i]);
}

#include "passes.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
