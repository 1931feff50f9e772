/* The rounded forms of a matrix and of the rows that it multiplies.

   LMs have outliers, which 8 bits would not survive. So each input is first scaled by a factor of its own, and each
   group of inputs is then rotated by a Hadamard matrix, which spreads an outlier over its group. The weights get the
   inverse of both, so the product stays the same, and both sides are nearly Gaussian when they are rounded. */
#include "vector.h"

#define LEAST_GROUP 64 /* Inputs are padded to a multiple of this. */
#define MOST_GROUP 256
#define PANEL 16 /* The weights of this many outputs are interleaved, so that no sum has to be added across lanes. */
#define DEPTH 4  /* One instruction multiplies this many inputs of each output. */
#define ZERO 128 /* Weights are unsigned bytes, as x86 wants them. */

#if defined(__AVX2__) && !defined(AVX512)
#define PEAK 63 /* AVX2 adds two products in 16 bits, which larger inputs would overflow. */
#else
#define PEAK 127
#endif

/* int4 chooses among these bytes. Less ZERO, they are Lloyd and Max's levels for a Gaussian of this deviation. */
static const uint8_t LEVELS[16] = {1, 32, 53, 70, 84, 97, 110, 122, 134, 146, 159, 172, 186, 203, 224, 255};
#define DEVIATION 46.5f

/* A tile holds one group of a panel: [group / DEPTH, PANEL, DEPTH] weights, and then a scale for each output.
   In int4, two such lines of weights share their bytes, and the first has the low halves. */
typedef struct {
    uint8_t *tiles;       /* [panels, groups] */
    const float *factors; /* [inputs], by which a row is scaled */
    Size bits, group;
} Rounded;

/* Rows in 8 bits. Each part is laid out as [groups, rows]. */
typedef struct {
    int8_t *bytes;
    float *scales;
    int32_t *offsets; /* These take out of a product what ZERO adds to it. */
} RoundedRows;

INLINE Size padded(Size inputs) { return (inputs + LEAST_GROUP - 1) / LEAST_GROUP * LEAST_GROUP; }
INLINE Size tile_bytes(Size bits, Size group) { return group * PANEL * bits / 8 + PANEL * sizeof(float); }

/* Returns the nearest whole number in its low bits. Adding 1.5 * 2^23 does that without a call. */
INLINE int32_t nearest(float x) {
    union { float number; int32_t bits; } shifted = {x + 12582912.0f};
    return shifted.bits;
}

/* Multiplies a group by Sylvester's Hadamard matrix. Doing it twice multiplies the group by its size. */
static void rotate(float *x, Size size) {
    for (Size i = 0; i < size; i += LANES) {
        Floats v = AT(x + i);
        UNROLLED for (int apart = 1; apart < LANES; apart *= 2) {
            Floats other, sign;
            _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++) other[l] = v[l ^ apart], sign[l] = l & apart ? -1 : 1;
            v = v * sign + other;
        }
        AT(x + i) = v;
    }
    for (Size apart = LANES; apart < size; apart *= 2)
        for (Size first = 0; first < size; first += 2 * apart)
            for (Size i = first; i < first + apart; i += LANES) {
                Floats a = AT(x + i), b = AT(x + i + apart);
                AT(x + i) = a + b, AT(x + i + apart) = a - b;
            }
}

/* Rounds a row `x` into its place among `count` rows. */
static void round_inputs(const Rounded *w, const float *x, Size inputs, RoundedRows out, Size row, Size count) {
    for (Size first = 0, size = w->group, place = row; first < inputs; first += size, place += count) {
        _Alignas(LINE) float own[MOST_GROUP];
        Size real = MIN(size, inputs - first);
        for (Size i = 0; i < real; i += LANES) AT(own + i) = AT(x + first + i) * AT(w->factors + first + i);
        for (Size i = real; i < size; i += LANES) AT(own + i) = splat(0);
        rotate(own, size);
        Floats most = splat(1e-30f);
        for (Size i = 0; i < size; i += LANES) most = pick(magnitude(AT(own + i)) > most, magnitude(AT(own + i)), most);
        float scale = greatest(most) / PEAK, inverse = 1 / scale;
        int8_t *restrict bytes = out.bytes + place * size;
        int32_t sum = 0;
        for (Size i = 0; i < size; i++) sum += bytes[i] = nearest(own[i] * inverse);
        out.scales[place] = scale + own[0] * 0.0f; /* The first is the sum of all, so a NaN stays NaN. */
        out.offsets[place] = -ZERO * sum;
    }
}

/* Rounds one group of `count` outputs, whose rotated weights are `stride` apart, into a tile that starts as zeros.

   With `feedback` [group, group], each weight's error is passed on to the later inputs that can make up for it, as in
   GPTQ. The weights are then replaced by those errors, for the later groups. */
static void round_tile(const Rounded *matrix, float *weights, Size stride, Size count, const float *feedback, uint8_t *tile) {
    Size size = matrix->group;
    _Alignas(LINE) float w[MOST_GROUP][PANEL] = {0};
    float *scales = (float *)(tile + tile_bytes(matrix->bits, size)) - PANEL;
    for (Size j = 0; j < count; j++) for (Size k = 0; k < size; k++) w[k][j] = weights[j * stride + k];
    for (int j = 0; j < PANEL; j += LANES) {
        Floats most = splat(1e-30f), squares = splat(1e-30f), scale;
        for (Size k = 0; k < size; k++) {
            Floats own = magnitude(AT(w[k] + j));
            most = pick(own > most, own, most), squares += own * own;
        }
        for (int l = 0; l < LANES; l++) scale[l] = matrix->bits == 8 ? most[l] / 127 : sqrtf(squares[l] / size) / DEVIATION;
        AT(scales + j) = scale;
        for (Size k = 0; k < size; k++) {
            Floats wanted = AT(w[k] + j) / scale + (float)ZERO, level = splat(LEVELS[0]);
            Ints code = {0};
            if (matrix->bits == 8) code = (Ints)(wanted + 12582912.0f);
            else _Pragma("GCC unroll 16") for (int i = 1; i < 16; i++) {
                Ints above = wanted > (LEVELS[i - 1] + LEVELS[i]) / 2.0f;
                code -= above, level = pick(above, splat(LEVELS[i]), level);
            }
            Size line = k / DEPTH, shift = 8 * (k % DEPTH) + (matrix->bits == 4 ? line % 2 * 4 : 0); /* Little-endian. */
            *(Ints *)(tile + (line * matrix->bits / 8 * PANEL + j) * DEPTH) |= (Ints)((Words)(code & 255) << shift);
            if (!feedback) continue;
            Floats error = AT(w[k] + j) = (wanted - level) * scale;
            for (Size later = k + 1; later < size; later++) AT(w[later] + j) -= error * feedback[k * size + later];
        }
    }
    for (Size j = 0; feedback && j < count; j++) for (Size k = 0; k < size; k++) weights[j * stride + k] = w[k][j];
}
