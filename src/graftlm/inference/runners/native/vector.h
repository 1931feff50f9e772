/* Eight floats at a time, in the vector extension that GCC and Clang have for every processor. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LANES 8

typedef int64_t Size;
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(32), aligned(4), may_alias));
#define AT(pointer) (*(Floats *)(pointer))

INLINE Floats splat(float x) { return (Floats){x, x, x, x, x, x, x, x}; }
INLINE Floats pick(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE float total(Floats v) { return ((v[0] + v[2]) + (v[1] + v[3])) + ((v[4] + v[6]) + (v[5] + v[7])); }

INLINE float greatest(Floats v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++) most = MAX(most, v[i]);
    return most;
}

/* Each total is added up in the same order, so that a row's result does not depend on its place in the batch. */
INLINE void four_totals(const Floats *v, float *out) {
#ifdef __AVX2__
    __m256 ab = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    __m256 cd = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    _mm_storeu_ps(out, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#else
    for (int i = 0; i < 4; i++) out[i] = total(v[i]);
#endif
}

INLINE float dot(const float *a, const float *b, Size size) {
    Floats sum = {0};
    for (Size i = 0; i < size; i += LANES) sum += AT(a + i) * AT(b + i);
    return total(sum);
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
