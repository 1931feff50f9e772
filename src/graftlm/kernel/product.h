/* Products of small matrices, for attention and LoRA. The right one is in float32 or, with `halves`, in bfloat16. */
#include "matmul.h"

#define KEYS 32                        /* This many columns are computed at a time. */
#define TOGETHER (LANES == 16 ? 6 : 3) /* The sums of this many rows by KEYS columns fit the registers. */

typedef struct {
    void *start;
    Size stride;
} Grid;

INLINE void *element(void *start, int halves, Size index) { return (char *)start + index * (halves ? sizeof(Half) : sizeof(float)); }
INLINE Floats load(void *start, int halves, Size index) { return halves ? widen((Half *)start + index) : AT((float *)start + index); }

INLINE void store(void *start, int halves, Size index, float x) {
    if (halves) ((Half *)start)[index] = narrow(x);
    else ((float *)start)[index] = x;
}

INLINE void product_tile(int halves, int m, int n, int keep, Grid left, Grid right, Size inner, Grid out, Ahead *ahead) {
    Floats sums[TOGETHER][KEYS / LANES];
    float *x = left.start, *results = out.start;
    UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < n; j++)
        sums[i][j] = keep ? AT(results + i * out.stride + j * LANES) : splat(0);
    for (Size k = 0; k < inner; k++) {
        fetch(ahead, LINES(n * sizeof(Floats) >> halves));
        UNROLLED for (int j = 0; j < n; j++) {
            Floats column = load(right.start, halves, k * right.stride + j * LANES);
            UNROLLED for (int i = 0; i < m; i++) sums[i][j] += column * x[i * left.stride + k];
        }
    }
    UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < n; j++) AT(results + i * out.stride + j * LANES) = sums[i][j];
}

INLINE void product_of(int halves, int keep, Grid left, Size m, Grid right, Size inner, Size columns, Grid out, const void *later) {
    Size most = columns % KEYS ? LANES : KEYS, bytes = most * sizeof(float) >> halves;
    Ahead ahead = {(uintptr_t)(later ? later : right.start), later ? step_of(bytes, (m + TOGETHER - 1) / TOGETHER) : 0};
    for (Size i = 0; i < m; i += TOGETHER)
        for (Size j = 0; j < columns; j += most) {
            Grid a = {element(left.start, 0, i * left.stride), left.stride}, b = {element(right.start, halves, j), right.stride};
            Grid c = {element(out.start, 0, i * out.stride + j), out.stride};
            switch (MIN(TOGETHER, m - i)) {
#define TILE(rows) \
    case rows: \
        if (rows <= TOGETHER && most == KEYS) product_tile(halves, MIN(rows, TOGETHER), KEYS / LANES, keep, a, b, inner, c, &ahead); \
        else if (rows <= TOGETHER) product_tile(halves, MIN(rows, TOGETHER), 1, keep, a, b, inner, c, &ahead); \
        break;
                TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#undef TILE
            }
        }
}

/* out [m, columns] = left [m, inner] times right [inner, columns]. With `keep`, each sum goes on from what `out` holds,
   so a product that is cut in parts gives the same bits. It fetches as much as `right` from `later`, if that is given. */
static __attribute__((noinline)) void product(
    int halves, int keep, Grid left, Size m, Grid right, Size inner, Size columns, Grid out, const void *later
) {
    if (inner && halves) product_of(1, keep, left, m, right, inner, columns, out, later);
    else if (inner) product_of(0, keep, left, m, right, inner, columns, out, later);
}
