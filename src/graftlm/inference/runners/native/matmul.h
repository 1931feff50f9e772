/* Rows times a matrix in float32, bfloat16 or int8. */
#include "int8.h"
#include "threads.h"

#define CHUNK 48                     /* The weights of this many outputs stay in the L2 cache while every row passes. */
#define STRETCH 1024                 /* This many inputs of a strip's rows stay in the L1 cache. */
#define OUTPUTS (LANES == 8 ? 3 : 6) /* The sums of four rows by this many outputs fit the registers. */
#define FEW_ROWS 12                  /* Up to this many rows wait for the memory, and more wait for the arithmetic. */

/* It has tiles, or floats, or halves, or floats and the same numbers as halves. Those give the same results, and few
   rows read the halves since that takes half of the time. */
typedef struct {
    const float *floats; /* [outputs, inputs] */
    const Half *halves;
    const Tile *tiles; /* padded to whole chunks */
    const float *bias;
    Size inputs, outputs;
} Matrix;

typedef struct {
    float *values;  /* [count, inputs] */
    int16_t *small; /* the same in 16 bits, for the matrices that take that */
    float *scales;
    Size count;
} Rows;

/* With PAIRS, the rows are bfloat16 too, and one instruction multiplies two inputs in each lane. */
typedef enum { FLOATS, HALVES, PAIRS, TILES } Form;

INLINE Form form_of(const Matrix *w, Size rows) {
#if defined(__AVX512BF16__) || defined(EMULATED_AVX512)
    if (w->halves && !w->floats && w->inputs % (2 * LANES) == 0) return PAIRS;
#endif
    return w->tiles ? TILES : w->halves && (!w->floats || rows <= FEW_ROWS) ? HALVES : FLOATS;
}

/* Makes the form of a row that `next` takes. */
static void round_row(Rows *rows, Size row, const Matrix *next) {
    Size size = next->inputs;
    const float *x = rows->values + row * size;
    int16_t *out = rows->small + row * groups_of(size) * GROUP;
    if (next->tiles) rows->scales[row] = round_integers(x, size, out);
    else if (form_of(next, rows->count) == PAIRS)
        for (Size i = 0; i < size; i++) {
            union { float number; uint32_t bits; } own = {x[i]};
            out[i] = x[i] == x[i] ? (own.bits + 0x7fff + (own.bits >> 16 & 1)) >> 16 : 0x7fc0;
        }
}

/* Adds `size` inputs of `m` rows times `n` outputs. The strides are in bytes. */
INLINE void float_tile(
    Form form, int m, int n, const char *x, Size x_stride, const char *w, Size w_stride, Size size, float *out, Size wide
) {
    Floats sums[OUTPUTS][4] = {0};
    for (Size k = 0; k < (form == PAIRS ? size / 2 : size); k += LANES) {
        Floats weights[OUTPUTS];
        UNROLLED for (int j = 0; j < n; j++)
            weights[j] = form == HALVES ? widen((const Half *)(w + j * w_stride) + k) : AT((const float *)(w + j * w_stride) + k);
        UNROLLED for (int i = 0; i < m; i++) {
            Floats row = AT((const float *)(x + i * x_stride) + k);
#if defined(__AVX2__) && !defined(EMULATED_AVX512)
            __asm__("" : "+v"(row)); /* Without this, the compiler loads it again for each product. */
#endif
            UNROLLED for (int j = 0; j < n; j++) {
#if defined(__AVX512BF16__) || defined(EMULATED_AVX512)
                if (form == PAIRS) sums[j][i] = (Floats)_mm512_dpbf16_ps((__m512)sums[j][i], (__m512bh)row, (__m512bh)weights[j]);
#endif
                if (form != PAIRS) sums[j][i] += row * weights[j];
            }
        }
    }
    UNROLLED for (int j = 0; j < n; j++) {
        float totals[4];
        four_totals((Floats[]){sums[j][0], sums[j][1], sums[j][2], sums[j][3]}, totals);
        UNROLLED for (int i = 0; i < m; i++) out[i * wide + j] += totals[i];
    }
}

INLINE void float_strip(
    Form form, int m, const char *x, Size x_stride, const char *w, Size w_stride, Size n, Size size, float *out, Size wide,
    Ahead *ahead, Size lines
) {
    Size j = 0;
    for (; j + OUTPUTS <= n; j += OUTPUTS) {
        fetch(ahead, lines);
        float_tile(form, m, OUTPUTS, x, x_stride, w + j * w_stride, w_stride, size, out + j, wide);
    }
    for (; j < n; j++) float_tile(form, m, 1, x, x_stride, w + j * w_stride, w_stride, size, out + j, wide);
}

/* Adds the rows times the `n` outputs' weights at `w` to out [rows, wide]. */
INLINE void add_float(Form form, const Rows *rows, const char *w, Size n, Size inputs, float *out, Size wide, Ahead ahead) {
    Size m = rows->count, strips = (m + 3) / 4, x_bytes = form == PAIRS ? 2 : 4, w_bytes = form == FLOATS ? 4 : 2;
    Size x_stride = x_bytes * (form == PAIRS ? groups_of(inputs) * GROUP : inputs);
    const char *x = form == PAIRS ? (const char *)rows->small : (const char *)rows->values;
    for (Size k = 0; k < inputs; k += STRETCH) {
        Size size = MIN(STRETCH, inputs - k), lines = OUTPUTS * size * w_bytes / LINE / strips + 1;
        for (Size i = 0; i < m; i += 4) switch (MIN(4, m - i)) {
#define STRIP(count) \
    case count: \
        float_strip(form, count, x + i * x_stride + k * x_bytes, x_stride, w + k * w_bytes, inputs * w_bytes, n, size, \
                    out + i * wide, wide, &ahead, lines); \
        break;
            STRIP(1) STRIP(2) STRIP(3) STRIP(4)
#undef STRIP
        }
    }
}

INLINE Size chunks_of(const Matrix *w) { return (w->outputs + CHUNK - 1) / CHUNK; }

/* Finds a chunk of several matrices that are counted as one, and returns its weights. */
INLINE Ahead find_chunk(const Matrix **w, Size *chunk, Size rows) {
    while (*chunk >= chunks_of(*w)) *chunk -= chunks_of((*w)++);
    Form form = form_of(*w, rows);
    Size inputs = (*w)->inputs, first = *chunk * CHUNK, last = MIN(first + CHUNK, (*w)->outputs);
    const char *start = form == TILES ? (const void *)(*w)->tiles : form == FLOATS ? (const void *)(*w)->floats : (*w)->halves;
    Size bytes = form == TILES ? groups_of(inputs) * (Size)sizeof(Tile) / PANEL : inputs * (form == FLOATS ? 4 : 2);
    return (Ahead){start + first * bytes, start + last * bytes};
}

/* Computes one thread's share of the rows times `count` matrices of one form, which lie next to each other. Each
   has its own of `outs`. With `keep`, the product is added to what that holds. */
static void multiply(const Rows *x, const Matrix *matrices, int count, float *const *outs, int keep, int thread, int threads) {
    Size chunks = 0;
    for (int i = 0; i < count; i++) chunks += chunks_of(matrices + i);
    SHARE(index, chunks) {
        const Matrix *w = matrices, *later = matrices;
        Size chunk = index, next = MIN(index + 1, chunks - 1);
        const char *weights = find_chunk(&w, &chunk, x->count).next;
        Ahead ahead = find_chunk(&later, &next, x->count);
        if (index + 1 == chunks * (thread + 1) / threads) ahead.end = ahead.next;
        Size first = chunk * CHUNK, n = MIN(CHUNK, w->outputs - first), wide = w->outputs;
        float *out = outs[w - matrices] + first;
        for (Size i = 0; i < x->count && (!keep || w->bias); i++)
            for (Size j = 0; j < n; j++) out[i * wide + j] = (keep ? out[i * wide + j] : 0) + (w->bias ? w->bias[first + j] : 0);
        Form form = form_of(w, x->count);
        if (form == TILES) add_int8(x->small, x->scales, x->count, (const Tile *)weights, n, w->inputs, out, wide, ahead);
        else if (form == PAIRS) add_float(PAIRS, x, weights, n, w->inputs, out, wide, ahead);
        else if (form == HALVES) add_float(HALVES, x, weights, n, w->inputs, out, wide, ahead);
        else add_float(FLOATS, x, weights, n, w->inputs, out, wide, ahead);
    }
}
