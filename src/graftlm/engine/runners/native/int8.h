/* Rows of 16-bit integers times a matrix of 8-bit ones. LMs have outliers, which rows of 8 bits would not survive. */
#include "vector.h"

#define GROUP 64 /* This many of an output's weights share a scale. */
#define PANEL 16 /* The weights of this many outputs are interleaved, so that no sum has to be added across lanes. */
#define VECTORS (PANEL / LANES)

/* One instruction multiplies DEPTH inputs of each output. The sums of ROWS rows by PANELS panels fit the registers,
   and so do those of a lone row by LONE_PANELS. */
#if defined(AVX512)
enum { DEPTH = 2, ROWS = 8, PANELS = 3, LONE_PANELS = 3 };
#elif defined(__AVX2__)
enum { DEPTH = 2, ROWS = 5, PANELS = 1, LONE_PANELS = 3 };
#elif defined(__ARM_FEATURE_DOTPROD)
enum { DEPTH = 4, ROWS = 2, PANELS = 1, LONE_PANELS = 1 };
#else
enum { DEPTH = 2, ROWS = 1, PANELS = 1, LONE_PANELS = 1 };
#endif

/* A matrix is [panels, groups] of these, padded with zeros. */
typedef struct {
    int8_t weights[GROUP / DEPTH][PANEL][DEPTH];
    float scales[PANEL];
} Tile;

enum { TURN = PANELS * sizeof(Tile) / (GROUP / DEPTH), FETCHES = LINES(TURN) }; /* What DEPTH inputs take. */

INLINE Size groups_of(Size inputs) { return (inputs + GROUP - 1) / GROUP; }

/* Returns the nearest whole number in its low bits. Adding 1.5 * 2^23 does that without a call. */
INLINE int32_t nearest(float x) {
    union { float number; int32_t bits; } shifted = {x + 12582912.0f};
    return shifted.bits;
}

/* Rounds one output's weights into its panel, which starts as zeros. */
static void round_weights(const float *weights, Size inputs, int output, Tile *tile) {
    for (Size first = 0; first < inputs; first += GROUP, tile++) {
        Size size = MIN(GROUP, inputs - first);
        Floats most = splat(1e-30f);
        for (Size k = 0; k < size; k += LANES) {
            Floats magnitude = (Floats)((Ints)AT(weights + first + k) & 0x7fffffff);
            most = pick(magnitude > most, magnitude, most);
        }
        float scale = tile->scales[output] = greatest(most) / 127;
        for (Size k = 0; k < size; k++) tile->weights[k / DEPTH][output][k % DEPTH] = nearest(weights[first + k] / scale);
    }
}

/* Rounds a row, pads it to whole groups, and returns its scale. */
static float round_integers(const float *x, Size size, int16_t *out) {
    Floats most = splat(1e-30f), poison = {0};
    for (Size i = 0; i < size; i += LANES) {
        Floats magnitude = (Floats)((Ints)AT(x + i) & 0x7fffffff);
        most = pick(magnitude > most, magnitude, most), poison += magnitude * 0.0f;
    }
    /* Up to this limit, a number is 256 times one signed byte plus another. */
    float scale = greatest(most) / (127 * 257), inverse = 1 / scale;
    for (Size i = 0; i < size; i++) out[i] = nearest(x[i] * inverse);
    memset(out + size, 0, (groups_of(size) * GROUP - size) * sizeof *out);
#ifdef __ARM_FEATURE_DOTPROD /* Its instruction takes bytes, so each 16 numbers become their low and then their high ones. */
    for (Size i = 0; i < size; i += 16) {
        int8x16x2_t bytes = vld2q_s8((int8_t *)(out + i));
        vst1q_s8((int8_t *)(out + i), bytes.val[0]);
        vst1q_s8((int8_t *)(out + i + 8), vsubq_s8(bytes.val[1], vshrq_n_s8(bytes.val[0], 7)));
    }
#endif
    return scale + total(poison); /* NaN stays NaN. */
}

/* Adds the products of one group, for `m` rows that are `stride` apart and `panels` that are `groups` tiles apart. */
INLINE void add_group(int m, int panels, const int16_t *x, Size stride, const Tile *tile, Size groups, Ints sums[][3 * VECTORS], Ahead *ahead) {
#if defined(AVX512)
    _Pragma("GCC unroll 1") for (int k = 0; k < GROUP / DEPTH; k++) {
        __m512i weights[PANELS];
        fetch(ahead, FETCHES);
        UNROLLED for (int j = 0; j < PANELS; j++)
            weights[j] = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)tile[j * groups].weights[k]));
        UNROLLED for (int i = 0; i < m; i++) {
            int32_t pair;
            memcpy(&pair, x + i * stride + k * DEPTH, sizeof pair);
            UNROLLED for (int j = 0; j < PANELS; j++)
                sums[i][j] = (Ints)_mm512_dpwssd_epi32((__m512i)sums[i][j], weights[j], _mm512_set1_epi32(pair));
        }
    }
#elif defined(__AVX2__)
    _Pragma("GCC unroll 2") for (int k = 0; k < GROUP / DEPTH; k++) {
        __m256i weights[3 * VECTORS];
        fetch(ahead, FETCHES);
        UNROLLED for (int j = 0; j < panels * VECTORS; j++)
            weights[j] = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)tile[j / VECTORS * groups].weights[k] + j % VECTORS));
        UNROLLED for (int i = 0; i < m; i++) {
            int32_t pair;
            memcpy(&pair, x + i * stride + k * DEPTH, sizeof pair);
            UNROLLED for (int j = 0; j < panels * VECTORS; j++) {
                sums[i][j] += (Ints)_mm256_madd_epi16(weights[j], _mm256_set1_epi32(pair));
                __asm__("" : "+x"(sums[i][j])); /* Without this, the compiler regroups the sums and runs out of registers. */
            }
        }
    }
#elif defined(__ARM_FEATURE_DOTPROD)
    int32x4_t parts[ROWS][2][VECTORS] = {0};
    _Pragma("GCC unroll 1") for (int k = 0; k < GROUP; k += 16, fetch(ahead, 16 / DEPTH * FETCHES))
        UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int high = 0; high < 2; high++) {
            int8x16_t bytes = vld1q_s8((const int8_t *)(x + i * stride + k + 8 * high));
            UNROLLED for (int j = 0; j < VECTORS; j++) {
#define DOT(lane) parts[i][high][j] = vdotq_laneq_s32(parts[i][high][j], vld1q_s8(tile->weights[k / DEPTH + lane][4 * j]), bytes, lane);
                DOT(0) DOT(1) DOT(2) DOT(3)
#undef DOT
            }
        }
    UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += parts[i][0][j] + parts[i][1][j] * 256;
#else
    fetch(ahead, GROUP / DEPTH * FETCHES);
    for (int i = 0; i < m; i++) {
        int32_t each[PANEL][DEPTH] = {0};
        for (int k = 0; k < GROUP / DEPTH; k++)
            for (int j = 0; j < PANEL; j++)
                for (int d = 0; d < DEPTH; d++) each[j][d] += tile->weights[k][j][d] * x[i * stride + k * DEPTH + d];
        for (int j = 0; j < PANEL; j++) sums[i][j / LANES][j % LANES] += each[j][0] + each[j][1];
    }
#endif
}

INLINE void int8_strip(
    int m, const int16_t *x, const float *scales, const Tile *tiles, Size groups, Size n, float *out, Size wide,
    Ahead *ahead
) {
    int panels = m == 1 ? LONE_PANELS : PANELS;
    for (Size first = 0; first < n; first += panels * PANEL, tiles += panels * groups) {
        Floats totals[ROWS][3 * VECTORS];
        UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < panels * VECTORS; j++) totals[i][j] = splat(0);
        for (Size group = 0; group < groups; group++) {
            Ints sums[ROWS][3 * VECTORS];
            UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < panels * VECTORS; j++) sums[i][j] = (Ints){0};
            add_group(m, panels, x + group * GROUP, groups * GROUP, tiles + group, groups, sums, ahead);
            UNROLLED for (int j = 0; j < panels * VECTORS; j++) {
                Floats scale = AT(tiles[j / VECTORS * groups + group].scales + j % VECTORS * LANES);
                UNROLLED for (int i = 0; i < m; i++) totals[i][j] += __builtin_convertvector(sums[i][j], Floats) * scale;
            }
        }
        for (int i = 0; i < m; i++) {
            const float *sum = (const float *)totals[i];
            float *row = out + i * wide + first;
            Size j = 0, size = MIN(panels * PANEL, n - first);
            for (; j + LANES <= size; j += LANES) AT(row + j) += AT(sum + j) * scales[i];
            for (; j < size; j++) row[j] += sum[j] * scales[i];
        }
    }
}

/* Adds `count` rounded rows times `n` outputs' tiles to out [count, wide], and fetches as many from `later`. */
static void add_int8(
    const int16_t *x, const float *scales, Size count, const Tile *tiles, Size n, Size inputs, float *out, Size wide, const void *later
) {
    Size groups = groups_of(inputs), strips = (count + ROWS - 1) / ROWS, m = (count + strips - 1) / strips;
    Ahead ahead = {(uintptr_t)later, count > 1 ? step_of(TURN, strips) : 0};
    for (Size i = 0; i < count; i += m) switch (MIN(m, count - i)) {
#define STRIP(rows) \
    case rows: \
        if (rows <= ROWS) \
            int8_strip(MIN(rows, ROWS), x + i * groups * GROUP, scales + i, tiles, groups, n, out + i * wide, wide, &ahead); \
        break;
        STRIP(1) STRIP(2) STRIP(3) STRIP(4) STRIP(5) STRIP(6) STRIP(7) STRIP(8)
#undef STRIP
    }
}
