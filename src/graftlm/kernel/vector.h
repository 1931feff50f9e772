/* A register of floats at a time, in the vector extension that GCC and Clang have for every processor. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512VNNI__) || defined(EMULATED_AVX512) /* The tests supply AVX-512's instructions in software. */
#define AVX512
#define LANES 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#else
#define LANES 8
#endif
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t Size;
typedef uint16_t Half; /* A bfloat16 is the upper half of a float. */
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
#define AT(pointer) (*(Floats *)(pointer))

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats pick(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

INLINE Floats shuffled(Floats v, Ints order) {
#ifdef __clang__ /* It finds the instruction by itself, and has no such function. */
    Floats out;
    for (int i = 0; i < LANES; i++) out[i] = v[order[i]];
    return out;
#else
    return __builtin_shuffle(v, order);
#endif
}

INLINE float total(Floats v) {
    float sum = 0;
    UNROLLED for (int i = 0; i < LANES; i += 4) sum += (v[i] + v[i + 2]) + (v[i + 1] + v[i + 3]);
    return sum;
}

INLINE Floats widen(const Half *halves) {
#if defined(AVX512)
    return (Floats)((Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)halves)) << 16);
#elif defined(__AVX2__)
    return (Floats)((Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)halves)) << 16);
#elif defined(__aarch64__)
    return (Floats)vshll_n_u16(vld1_u16(halves), 16);
#else
    Ints wide;
    for (int i = 0; i < LANES; i++) wide[i] = halves[i];
    return (Floats)(wide << 16);
#endif
}

INLINE Half narrow(float x) {
    union { float number; uint32_t bits; } own = {x};
    return x == x ? (own.bits + 0x7fff + (own.bits >> 16 & 1)) >> 16 : 0x7fc0;
}

INLINE float greatest(Floats v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++) most = MAX(most, v[i]);
    return most;
}

/* Each total is added up in the same order, so that a row's result does not depend on its place in the batch. */
INLINE void four_totals(const Floats *sums, float *out) {
#if defined(__AVX2__)
    __m256 v[4];
    UNROLLED for (int i = 0; i < 4; i++) {
#ifdef AVX512
        v[i] = _mm512_castps512_ps256((__m512)sums[i]) + (__m256)_mm512_extractf64x4_pd((__m512d)sums[i], 1);
#else
        v[i] = sums[i];
#endif
    }
    __m256 ab = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    __m256 cd = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    _mm_storeu_ps(out, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#elif defined(__aarch64__)
    const float32x4_t v[4] = {sums[0], sums[1], sums[2], sums[3]};
    vst1q_f32(out, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
#else
    for (int i = 0; i < 4; i++) out[i] = total(sums[i]);
#endif
}

/* Within two units of the last place. Below -60 it gives 0: smaller results would make later products denormal. */
INLINE Floats exponential(Floats x) {
    Ints tiny = x < -60.0f;
    x = pick(tiny, splat(0), pick(x > 60.0f, splat(60), x));
    Floats shifted = x * 1.44269504f + 12582912.0f; /* adding 1.5 * 2^23 rounds to a whole number */
    Floats whole = shifted - 12582912.0f;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    Ints power = ((Ints)shifted - (Ints)splat(12582912.0f) + 127) << 23;
    return pick(tiny, splat(0), series * (Floats)power);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

#define LINE 64
#define LINES(bytes) (((bytes) + LINE - 1) / LINE)

/* Memory that is fetched while other memory is being multiplied. Innermost loops ask for it a step at a time, since
   many requests at once would stall the arithmetic. Asking for an address that does not exist does no harm.
   Where there is little arithmetic, the processor's own fetching of several long streams is faster: the step is 0. */
typedef struct {
    uintptr_t next, step;
} Ahead;

INLINE void fetch(Ahead *ahead, int steps) {
    UNROLLED for (int i = 0; i < steps; i++, ahead->next += ahead->step) __builtin_prefetch((const void *)ahead->next, 0, 2);
}

/* Returns the step for a loop that reads `bytes` in each turn, and goes over the same memory in `strips` strips. */
INLINE Size step_of(Size bytes, Size strips) { return (bytes / LINES(bytes) + strips - 1) / strips; }
