/* Rows times a matrix in float32, bfloat16 or a rounded form. */
#include "rounded.h"
#include "threads.h"

#define CHUNK 48                     /* The weights of this many outputs stay in the L2 cache while every row passes. */
#define STRETCH 1024                 /* This many inputs of a strip's rows stay in the L1 cache. */
#define OUTPUTS (LANES == 8 ? 3 : 6) /* The sums of four rows by this many outputs fit the registers. */
#define FEW_ROWS 8                   /* Up to this many rows wait for the memory, and more wait for the arithmetic. */

/* It is rounded, or has floats, or halves, or floats and the same numbers as halves. Those give the same results, and few
   rows read the halves since that takes half of the time. */
typedef struct {
    const float *floats; /* [outputs, inputs] */
    const Half *halves;
    Rounded rounded;
    const float *bias;
    Size inputs, outputs;
} Matrix;

typedef struct {
    float *values; /* [count, inputs] */
    Half *halves;  /* The same, for the matrices that take these. */
    RoundedRows rounded;
    Size count;
} Rows;

/* With PAIRS, the rows are bfloat16 too, and one instruction multiplies two inputs in each lane. */
typedef enum { FLOATS, HALVES, PAIRS } Form;

INLINE Form form_of(const Matrix *w, Size rows) {
#if defined(__AVX512BF16__) || defined(EMULATED_AVX512)
    if (w->halves && !w->floats && w->inputs % (2 * LANES) == 0) return PAIRS;
#endif
    return w->halves && (!w->floats || rows <= FEW_ROWS) ? HALVES : FLOATS;
}

/* Makes the form of a row that `next` takes. */
static void round_row(Rows *rows, Size row, const Matrix *next) {
    Size size = next->inputs;
    const float *x = rows->values + row * size;
    if (next->rounded.bits) round_inputs(&next->rounded, x, size, rows->rounded, row, rows->count);
    else if (form_of(next, rows->count) == PAIRS)
        for (Size i = 0; i < size; i++) rows->halves[row * size + i] = narrow(x[i]);
}

/* Up to four rows, and a chunk's weights, from one input on. The strides are in bytes. */
typedef struct {
    const char *x, *w;
    Size x_stride, w_stride, inputs, outputs;
    float *out;
    Size wide;
    Ahead ahead;
} Strip;

/* Returns the bytes of weights that one turn of a tile's loop reads. */
INLINE Size turn_of(Form form, int n) { return n * LANES * (form == HALVES ? 2 : 4); }

/* Adds `m` rows times the `n` outputs that are `apart`, from the `first`. */
INLINE void float_tile(Form form, int m, int n, Strip *strip, Size first, Size apart) {
    Floats sums[6][4] = {0};
    Size x_stride = strip->x_stride, w_stride = apart * strip->w_stride;
    const char *x = strip->x, *w = strip->w + first * strip->w_stride, *end = x + strip->inputs * (form == PAIRS ? 2 : 4);
    Ahead ahead = strip->ahead;
    for (; x < end; x += sizeof(Floats), w += turn_of(form, 1)) {
        Floats weights[6];
        fetch(&ahead, LINES(turn_of(form, n) / 2));
        UNROLLED for (int j = 0; j < n; j++)
            weights[j] = form == HALVES ? widen((const Half *)(w + j * w_stride)) : AT(w + j * w_stride);
        UNROLLED for (int i = 0; i < m; i++) {
            Floats row = AT(x + i * x_stride);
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
    strip->ahead = ahead;
    UNROLLED for (int j = 0; j < n; j++) {
        float totals[4];
        four_totals((Floats[]){sums[j][0], sums[j][1], sums[j][2], sums[j][3]}, totals);
        UNROLLED for (int i = 0; i < m; i++) strip->out[i * strip->wide + first + j * apart] += totals[i];
    }
}

INLINE void float_strip(Form form, int m, Strip *strip) {
    int n = m == 1 ? 6 : OUTPUTS, streams = !strip->ahead.step;
    Size tiles = strip->outputs / n; /* For long streams, each of a tile's outputs goes on where its last one ended. */
    for (Size tile = 0; tile < tiles; tile++) float_tile(form, m, n, strip, streams ? tile : tile * n, streams ? tiles : 1);
    for (Size j = tiles * n; j < strip->outputs; j++) float_tile(form, m, 1, strip, j, 1);
}

/* Each loop is a function of its own, since the compiler would otherwise not find it enough registers. */
#define STRIP(form, m) static __attribute__((noinline)) void form##m(Strip *strip) { float_strip(form, m, strip); }
#define STRIPS(form) STRIP(form, 1) STRIP(form, 2) STRIP(form, 3) STRIP(form, 4)
STRIPS(FLOATS) STRIPS(HALVES) STRIPS(PAIRS)
#undef STRIP
static void (*const strips_of[][4])(Strip *) = {
    {FLOATS1, FLOATS2, FLOATS3, FLOATS4}, {HALVES1, HALVES2, HALVES3, HALVES4}, {PAIRS1, PAIRS2, PAIRS3, PAIRS4}};

/* Adds the rows times the `n` outputs' weights at `w` to out [rows, wide], and fetches as many from `later`. */
static void add_float(Form form, const Rows *rows, const char *w, Size n, Size inputs, float *out, Size wide, const char *later) {
    Size m = rows->count, strips = (m + 3) / 4, x_bytes = form == PAIRS ? 2 : 4, w_bytes = form == FLOATS ? 4 : 2;
    const char *x = form == PAIRS ? (const char *)rows->halves : (const char *)rows->values;
    Strip strip = {.x_stride = x_bytes * inputs, .w_stride = w_bytes * inputs};
    strip.ahead = (Ahead){(uintptr_t)later, m > 2 ? step_of(turn_of(form, OUTPUTS) / 2, strips) * 2 : 0};
    strip.outputs = n, strip.wide = wide;
    for (Size k = 0; k < inputs; k += STRETCH)
        for (Size i = 0; i < m; i += 4) {
            strip.x = x + i * strip.x_stride + k * x_bytes, strip.w = w + k * w_bytes;
            strip.inputs = MIN(STRETCH, inputs - k), strip.out = out + i * wide;
            strips_of[form][MIN(4, m - i) - 1](&strip);
        }
}

INLINE Size chunks_of(const Matrix *w, int count) {
    Size chunks = 0;
    for (int i = 0; i < count; i++) chunks += (w[i].outputs + CHUNK - 1) / CHUNK;
    return chunks;
}

/* Finds a chunk of several matrices that are counted as one, and returns its weights. */
INLINE const char *find_chunk(const Matrix **w, Size *chunk, Size rows) {
    while (*chunk >= chunks_of(*w, 1)) *chunk -= chunks_of((*w)++, 1);
    Size first = *chunk * CHUNK * (*w)->inputs;
    return form_of(*w, rows) == FLOATS ? (const void *)((*w)->floats + first) : (const void *)((*w)->halves + first);
}

INLINE Size panels_of(const Matrix *w) { return (w->outputs + PANEL - 1) / PANEL; }

/* As `multiply`. A thread's share is one range of all the matrices' panels, which is whole turns where they allow. */
static void multiply_rounded(const Rows *x, const Matrix *matrices, int count, float *const *outs, int keep, int thread, int threads) {
    Size all = 0;
    for (int i = 0; i < count; i++) all += panels_of(matrices + i);
    Size unit = all % STREAMS || all < 16 * STREAMS * threads ? 1 : STREAMS;
    Size first = all / unit * thread / threads * unit, last = all / unit * (thread + 1) / threads * unit;
    for (const Matrix *w = matrices; w < matrices + count; first -= panels_of(w), last -= panels_of(w++)) {
        Size from = MAX(first, 0), to = MIN(last, panels_of(w));
        Destination out = {outs[w - matrices], w->bias, w->outputs, keep};
        if (from < to) multiply_panels(&w->rounded, w->inputs, from, to, x->rounded, x->count, out);
    }
}

/* Computes one thread's share of the rows times `count` matrices of one form, which lie next to each other. Each
   has its own of `outs`. With `keep`, the product is added to what that holds. It ends by fetching the start of its
   share of the matrices that come `after`. */
static void multiply(
    const Rows *x, const Matrix *matrices, int count, float *const *outs, int keep, const Matrix *after, int after_count,
    int thread, int threads
) {
    if (matrices->rounded.bits) return multiply_rounded(x, matrices, count, outs, keep, thread, threads);
    Size chunks = chunks_of(matrices, count);
    SHARE(index, chunks) {
        const Matrix *w = matrices, *later = matrices;
        Size chunk = index, next = index + 1;
        if (next == chunks * (thread + 1) / threads) later = after, next = chunks_of(after, after_count) * thread / threads;
        const char *weights = find_chunk(&w, &chunk, x->count), *ahead = find_chunk(&later, &next, x->count);
        Size first = chunk * CHUNK, n = MIN(CHUNK, w->outputs - first), wide = w->outputs;
        float *out = outs[w - matrices] + first;
        for (Size i = 0; i < x->count && (!keep || w->bias); i++)
            for (Size j = 0; j < n; j++) out[i * wide + j] = (keep ? out[i * wide + j] : 0) + (w->bias ? w->bias[first + j] : 0);
        add_float(form_of(w, x->count), x, weights, n, w->inputs, out, wide, ahead);
    }
}
