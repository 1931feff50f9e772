/* Rows times a matrix that is stored an output at a time: float32, or int8 against int16 rows. */
#include "vector.h"

#define GROUP 64     /* This many int8 weights share a scale. */
#define CHUNK 48     /* The weights of this many outputs stay in the L2 cache while every row passes. */
#define STRETCH 1024 /* This many inputs of a tile's rows stay in the L1 cache. */
#define LINE 64

typedef struct {
    const void *weights; /* [outputs, inputs]; int8 ones are padded to whole groups */
    const float *scales; /* [outputs, groups], or NULL for float32 */
    const float *bias;
    Size inputs, outputs;
} Matrix;

typedef struct {
    float *values; /* [count, inputs] */
    int16_t *small; /* the same rounded and padded, for an int8 matrix */
    float *scales;
    Size count;
} Rows;

/* Lines of the next chunk, which are fetched while this one is multiplied. */
typedef struct {
    const char *next, *end;
} Ahead;

INLINE Size padded(Size inputs) { return (inputs + GROUP - 1) / GROUP * GROUP; }

INLINE void fetch(Ahead *ahead, Size lines) {
    const char *end = MIN(ahead->next + lines * LINE, ahead->end);
    for (; ahead->next < end; ahead->next += LINE) __builtin_prefetch(ahead->next, 0, 2);
}

/* Rounds a row to 16 bits. LMs have outliers, beside which 8 bits would lose all the other numbers. */
static void round_row(Rows *rows, Size row, Size size) {
    const float *x = rows->values + row * size;
    int16_t *out = rows->small + row * padded(size);
    Floats most = splat(1e-30f), poison = {0};
    for (Size i = 0; i < size; i += LANES) {
        Floats magnitude = (Floats)((Ints)AT(x + i) & 0x7fffffff);
        most = pick(magnitude > most, magnitude, most), poison += magnitude * 0.0f;
    }
    float scale = greatest(most) / 32767, inverse = 1 / scale;
    for (Size i = 0; i < size; i++) {
        union { float number; int32_t bits; } shifted = {x[i] * inverse + 12582912.0f};
        out[i] = (int16_t)shifted.bits;
    }
    memset(out + size, 0, (padded(size) - size) * sizeof *out);
    rows->scales[row] = scale + total(poison); /* NaN stays NaN */
}

INLINE void float_tile(int m, int n, const float *x, const float *w, Size stride, Size size, float *out, Size wide) {
    Floats sums[3][4] = {0};
    for (Size k = 0; k < size; k += LANES) {
        Floats weights[3];
        UNROLLED for (int j = 0; j < n; j++) weights[j] = AT(w + j * stride + k);
        UNROLLED for (int i = 0; i < m; i++) {
            Floats row = AT(x + i * stride + k);
#ifdef __AVX2__
            __asm__("" : "+x"(row)); /* Without this, the compiler loads it again for each product. */
#endif
            UNROLLED for (int j = 0; j < n; j++) sums[j][i] += row * weights[j];
        }
    }
    UNROLLED for (int j = 0; j < n; j++) {
        float totals[4];
        four_totals((Floats[]){sums[j][0], sums[j][1], sums[j][2], sums[j][3]}, totals);
        UNROLLED for (int i = 0; i < m; i++) out[i * wide + j] += totals[i];
    }
}

INLINE void float_strip(
    int m, const float *x, const float *w, Size n, Size stride, Size size, float *out, Size wide, Ahead *ahead, Size lines
) {
    Size j = 0;
    for (; j + 3 <= n; j += 3) {
        fetch(ahead, lines);
        float_tile(m, 3, x, w + j * stride, stride, size, out + j, wide);
    }
    for (; j < n; j++) float_tile(m, 1, x, w + j * stride, stride, size, out + j, wide);
}

/* Adds x [m, inputs] times w [n, inputs] to out [m, wide]. */
static void add_float(const float *x, Size m, const float *w, Size n, Size inputs, float *out, Size wide, Ahead ahead) {
    Size strips = (m + 3) / 4;
    for (Size k = 0; k < inputs; k += STRETCH) {
        Size size = MIN(STRETCH, inputs - k), lines = strips > 1 ? 3 * size * sizeof *w / LINE / strips + 1 : 0;
        for (Size i = 0; i < m; i += 4) switch (MIN(4, m - i)) {
#define STRIP(rows) \
    case rows: float_strip(rows, x + i * inputs + k, w + k, n, inputs, size, out + i * wide, wide, &ahead, lines); break;
            STRIP(1) STRIP(2) STRIP(3) STRIP(4)
#undef STRIP
        }
    }
}

INLINE void int8_tile(int m, const int16_t *x, const int8_t *w, const float *scales, Size size, float *totals) {
    Floats sums[8] = {0};
    for (Size k = 0; k < size; k += GROUP) {
#ifdef __AVX2__
        __m256i weights[4];
        UNROLLED for (int j = 0; j < 4; j++) weights[j] = _mm256_cvtepi8_epi16(_mm_loadu_si128((__m128i *)(w + k) + j));
        UNROLLED for (int i = 0; i < m; i++) {
            const __m256i *row = (const __m256i *)(x + i * size + k);
            Ints sum = {0};
            UNROLLED for (int j = 0; j < 4; j++) sum += (Ints)_mm256_madd_epi16(weights[j], _mm256_loadu_si256(row + j));
            sums[i] += __builtin_convertvector(sum, Floats) * scales[k / GROUP];
        }
#else
        UNROLLED for (int i = 0; i < m; i++) {
            int32_t sum = 0;
            for (int j = 0; j < GROUP; j++) sum += w[k + j] * x[i * size + k + j];
            sums[i][0] += sum * scales[k / GROUP];
        }
#endif
    }
    four_totals((Floats[]){sums[0], sums[1], sums[2], sums[3]}, totals);
    if (m > 4) four_totals((Floats[]){sums[4], sums[5], sums[6], sums[7]}, totals + 4);
}

INLINE void int8_strip(
    int m, const Rows *x, Size row, const Matrix *w, Size first, Size last, float *out, Ahead *ahead, Size lines
) {
    Size size = padded(w->inputs);
    for (Size j = first; j < last; j++) {
        float totals[8];
        fetch(ahead, lines);
        int8_tile(m, x->small + row * size, (const int8_t *)w->weights + j * size, w->scales + j * (size / GROUP), size, totals);
        UNROLLED for (int i = 0; i < m; i++) out[(row + i) * w->outputs + j] += totals[i] * x->scales[row + i];
    }
}

static void add_int8(const Rows *x, const Matrix *w, Size first, Size last, float *out, Ahead ahead) {
    Size size = padded(w->inputs), most = MAX(4, MIN(8, 12 * STRETCH / size));
    Size strips = (x->count + most - 1) / most, m = (x->count + strips - 1) / strips, lines = size / LINE / strips + 1;
    for (Size i = 0; i < x->count; i += m) switch (MIN(m, x->count - i)) {
#define STRIP(rows) \
    case rows: int8_strip(rows, x, i, w, first, last, out, &ahead, lines); break;
        STRIP(1) STRIP(2) STRIP(3) STRIP(4) STRIP(5) STRIP(6) STRIP(7) STRIP(8)
#undef STRIP
    }
}

/* Computes one thread's share of the outputs. With `keep`, the product is added to what `out` holds. */
static void multiply(const Rows *x, const Matrix *w, float *out, int keep, int thread, int threads) {
    Size share = (w->outputs + CHUNK * threads - 1) / (CHUNK * threads) * CHUNK, end = MIN(w->outputs, share * (thread + 1));
    Size bytes = w->scales ? padded(w->inputs) : w->inputs * (Size)sizeof(float);
    const char *weights = w->weights;
    for (Size first = share * thread; first < end; first += CHUNK) {
        Size last = MIN(first + CHUNK, end);
        for (Size i = 0; i < x->count; i++) {
            float *own = out + i * w->outputs;
            for (Size j = first; j < last; j++) own[j] = (keep ? own[j] : 0) + (w->bias ? w->bias[j] : 0);
        }
        Ahead ahead = {weights + last * bytes, weights + MIN(last + CHUNK, end) * bytes};
        if (w->scales) add_int8(x, w, first, last, out, ahead);
        else add_float(x->values, x->count, (const float *)(weights + first * bytes), last - first, w->inputs, out + first, w->outputs, ahead);
    }
}
