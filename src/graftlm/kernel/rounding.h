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

/* int4 chooses among these bytes. Each DEPTH weights have one more bit, which mirrors their levels. The mirrored ones
   lie between these, and reach further on the other side. Lloyd's algorithm fitted them to a Gaussian of this deviation.
   The squared error is then 0.55% of the variance, where the best 16 levels without that bit leave 0.95%. */
static const uint8_t LEVELS[16] = {25, 52, 69, 83, 94, 105, 115, 125, 135, 145, 155, 166, 179, 193, 214, 255};
#define DEVIATION 41.5f

/* A tile holds one group of a panel, in lines of [PANEL, DEPTH] bytes. The first line has each output's scale. In int4,
   lines of mirroring bits follow, 32 for each output and the highest first. Then come the weights, a line for each
   DEPTH inputs. In int4, two of those lines share their bytes, and the first has the low halves. */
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
INLINE Size header_bytes(Size bits, Size group) { return LINE * (bits == 8 ? 1 : 1 + (group / DEPTH + 31) / 32); }
INLINE Size tile_bytes(Size bits, Size group) { return header_bytes(bits, group) + group * PANEL * bits / 8; }

/* Returns the nearest whole number in its low bits. Adding 1.5 * 2^23 does that without a call. */
INLINE int32_t nearest(float x) {
    union { float number; int32_t bits; } shifted = {x + 12582912.0f};
    return shifted.bits;
}

/* Multiplies a group by Sylvester's Hadamard matrix. Doing it twice multiplies the group by its size. */
static void rotate(float *x, Size size) {
    Ints lanes;
    for (int l = 0; l < LANES; l++) lanes[l] = l;
    for (Size i = 0; i < size; i += LANES) {
        Floats v = AT(x + i);
        UNROLLED for (int apart = 1; apart < LANES; apart *= 2)
            v = v * pick((lanes & apart) != 0, splat(-1), splat(1)) + shuffled(v, lanes ^ apart);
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

/* Finds the nearest levels to DEPTH vectors. It returns their squared error, and puts their codes in a lane's bytes. */
INLINE Floats nearest_levels(const Floats *wanted, int mirrored, Words *codes) {
    Floats error = {0};
    *codes = (Words){0};
    for (int d = 0; d < DEPTH; d++) {
        Floats own = pick(-mirrored - (Ints){0}, 255.0f - wanted[d], wanted[d]), level = splat(LEVELS[0]);
        Ints code = {0};
        _Pragma("GCC unroll 16") for (int i = 1; i < 16; i++) {
            Ints above = own > (LEVELS[i - 1] + LEVELS[i]) / 2.0f;
            code -= above, level = pick(above, splat(LEVELS[i]), level);
        }
        *codes |= (Words)code << 8 * d, error += (own - level) * (own - level); /* Every processor here is little-endian. */
    }
    return error;
}

/* Rounds the group from the input `first` of `count` outputs into a tile that starts as zeros. */
static void round_tile(const Rounded *matrix, const float *weights, Size inputs, Size count, Size first, uint8_t *tile) {
    Size bits = matrix->bits, size = matrix->group, real = MIN(size, inputs - first);
    _Alignas(LINE) float w[MOST_GROUP][PANEL] = {0}, row[MOST_GROUP];
    for (Size j = 0; j < count; j++) {
        for (Size k = 0; k < real; k++) row[k] = weights[j * inputs + first + k] / (matrix->factors[first + k] * size);
        memset(row + real, 0, (size - real) * sizeof *row);
        rotate(row, size);
        for (Size k = 0; k < size; k++) w[k][j] = row[k];
    }
    for (int j = 0; j < PANEL; j += LANES, tile += sizeof(Ints)) {
        Floats most = splat(1e-30f), squares = splat(1e-30f), scale;
        for (Size k = 0; k < size; k++) {
            Floats own = magnitude(AT(w[k] + j));
            most = pick(own > most, own, most), squares += own * own;
        }
        for (int l = 0; l < LANES; l++) scale[l] = bits == 8 ? most[l] / 127 + squares[l] * 0.0f : sqrtf(squares[l] / size) / DEVIATION;
        AT(tile) = scale; /* It is NaN if a weight is. */
        for (Size line = 0; line < size / DEPTH; line++) {
            Floats wanted[DEPTH];
            Words codes = {0}, others;
            for (int d = 0; d < DEPTH; d++) wanted[d] = AT(w[line * DEPTH + d] + j) / scale + (float)ZERO;
            if (bits == 8) for (int d = 0; d < DEPTH; d++) codes |= ((Words)(wanted[d] + 12582912.0f) & 255) << 8 * d;
            else {
                Words mirrored = (Words)(nearest_levels(wanted, 1, &others) < nearest_levels(wanted, 0, &codes));
                codes = ((mirrored & others) | (~mirrored & codes)) << line % 2 * 4;
                *(Ints *)(tile + LINE * (1 + line / 32)) |= (Ints)(mirrored & 1u << (31 - line % 32));
            }
            *(Ints *)(tile + header_bytes(bits, size) + line * bits / 8 * LINE) |= (Ints)codes;
        }
    }
}
