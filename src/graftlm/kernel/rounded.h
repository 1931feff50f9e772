/* Rounded rows times a rounded matrix. A group's products are whole numbers, and the groups are added in one order,
   so a row's result is the same however many rows there are. */
#include "rounding.h"

#define VECTORS (PANEL / LANES)
#define STREAMS 4      /* This many panels' tiles stay in the L1 cache while every row passes. */
#define LONE_STREAMS 16 /* A lone row reads this many panels side by side, which keeps the memory busiest. */
#define AHEAD 1024      /* A lone row waits for the memory, and fetches this many bytes ahead in each panel. */
#define MOST_ROWS 264   /* This many rows' inputs stay in the L2 cache while the matrix passes. */

/* The sums of ROWS rows by PANELS panels fit the registers. */
#if defined(AVX512)
enum { ROWS = 6, PANELS = 4 };
#elif defined(__AVX2__)
enum { ROWS = 5, PANELS = 1 };
#elif defined(__ARM_FEATURE_DOTPROD)
enum { ROWS = 4, PANELS = 1 };
#else
enum { ROWS = 2, PANELS = 1 };
#endif

INLINE Ints levels(Ints codes) {
#if defined(AVX512)
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)LEVELS)), (__m512i)codes);
#elif defined(__AVX2__)
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)LEVELS)), (__m256i)codes);
#elif defined(__aarch64__)
    return (Ints)vqtbl1q_u8(vld1q_u8(LEVELS), (uint8x16_t)codes);
#else
    Bytes bytes = (Bytes)codes;
    for (int i = 0; i < LANES * DEPTH; i++) bytes[i] = LEVELS[bytes[i]];
    return (Ints)bytes;
#endif
}

/* Returns the weights for a tile's inputs from DEPTH times `line`. `tile` and `weights` are moved on to the lanes wanted. */
INLINE Ints weights_of(int bits, const uint8_t *tile, const uint8_t *weights, Size line, int half) {
    if (bits == 8) return *(const Ints *)weights;
    Words mirrors = (Words)*(const Ints *)(tile + LINE + (uint32_t)line / 32 * LINE) << (((uint32_t)line & 31) - (Words){0});
    return levels(*(const Ints *)weights >> 4 * half & 0x0f0f0f0f) ^ (Ints)mirrors >> 31;
}

INLINE Ints first_sums(int32_t offset) {
#ifdef __ARM_FEATURE_DOTPROD /* Its instruction takes signed weights. */
    offset = 0;
#endif
    return offset - (Ints){0};
}

INLINE Ints repeated(const int8_t *inputs) {
    int32_t word;
    memcpy(&word, inputs, sizeof word);
    return word - (Ints){0};
}

/* Adds to each lane the products of its DEPTH weights and the same DEPTH inputs. */
INLINE Ints add_products(Ints sums, Ints weights, Ints inputs) {
#if defined(AVX512)
    sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
    sums += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs), _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    sums = (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)((Bytes)weights ^ ZERO), (int8x16_t)inputs);
#else
    for (int i = 0; i < LANES * DEPTH; i++) sums[i / DEPTH] += ((Bytes)weights)[i] * (int8_t)((Bytes)inputs)[i];
#endif
#if defined(__AVX2__) && !defined(EMULATED_AVX512)
    __asm__("" : "+v"(sums)); /* Without this, the compiler regroups the sums and runs out of registers. */
#endif
    return sums;
}

/* One group of a few rows, and its tiles in some panels. */
typedef struct {
    RoundedRows x;
    const uint8_t *tiles;
    Size stride, size; /* The bytes from one panel to the next, and the group's inputs. */
    float (*totals)[STREAMS * PANEL];
    uintptr_t ahead, ahead_stride, ahead_step; /* Each panel's memory that is fetched meanwhile. See `Ahead`. */
} Piece;

INLINE void add_piece(int bits, int m, int panels, const Piece *piece, Size first) {
    Ints sums[ROWS][PANELS * VECTORS];
    const int8_t *x = piece->x.bytes;
    Size size = piece->size, stride = piece->stride;
    const uint8_t *tile = piece->tiles + first * stride, *w = tile + header_bytes(bits, size);
    uintptr_t ahead = piece->ahead + first * piece->ahead_stride;
    UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < panels * VECTORS; j++) sums[i][j] = first_sums(piece->x.offsets[i]);
    _Pragma("GCC unroll 1") for (Size line = 0; line < size / DEPTH; w += LINE, ahead += piece->ahead_step) {
        UNROLLED for (int j = 0; j < panels; j++) __builtin_prefetch((const void *)(ahead + j * piece->ahead_stride));
        UNROLLED for (int half = 0; half < 8 / bits; half++, line++, x += DEPTH) {
            Ints weights[PANELS * VECTORS];
            UNROLLED for (int j = 0; j < panels * VECTORS; j++) {
                Size place = j / VECTORS * stride + j % VECTORS * sizeof(Ints);
                weights[j] = weights_of(bits, tile + place, w + place, line, half);
            }
            UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < panels * VECTORS; j++)
                sums[i][j] = add_products(sums[i][j], weights[j], repeated(x + i * size));
        }
    }
    float(*totals)[STREAMS * PANEL] = piece->totals;
    const float *scales = piece->x.scales;
    UNROLLED for (int j = 0; j < panels * VECTORS; j++) {
        Floats scale = AT((const float *)(tile + j / VECTORS * stride) + j % VECTORS * LANES);
        UNROLLED for (int i = 0; i < m; i++)
            AT(totals[i] + first * PANEL + j * LANES) += __builtin_convertvector(sums[i][j], Floats) * scale * scales[i];
    }
}

/* Each loop is a function of its own, since the compiler would otherwise not find it enough registers. */
#define PIECES(bits, m) \
    static __attribute__((noinline)) void add_##bits##_##m(const Piece *piece, Size panels) { \
        Size first = 0; \
        for (; m <= ROWS && first + PANELS <= panels; first += PANELS) add_piece(bits, MIN(m, ROWS), PANELS, piece, first); \
        for (; m <= ROWS && PANELS > 1 && first < panels; first++) add_piece(bits, MIN(m, ROWS), 1, piece, first); \
    }
#define BOTH(m) PIECES(4, m) PIECES(8, m)
BOTH(1) BOTH(2) BOTH(3) BOTH(4) BOTH(5) BOTH(6)
static void (*const add_pieces[][6])(const Piece *, Size) = {
    {add_4_1, add_4_2, add_4_3, add_4_4, add_4_5, add_4_6}, {add_8_1, add_8_2, add_8_3, add_8_4, add_8_5, add_8_6}};

/* Writes an int4 tile as one of int8, for when many rows will read it. */
static void expand(const uint8_t *tile, Size size, uint8_t *out) {
    const uint8_t *weights = tile + header_bytes(4, size);
    memcpy(out, tile, LINE);
    for (Size line = 0; line < size / DEPTH; line += 2, weights += LINE)
        UNROLLED for (int half = 0; half < 2; half++) UNROLLED for (Size place = 0; place < LINE; place += sizeof(Ints))
            *(Ints *)(out + (1 + line + half) * LINE + place) = weights_of(4, tile + place, weights + place, line + half, half);
}

/* Adds `count` of the `all` rows, from `row`, times some neighbouring `panels` to `totals`. */
static void add_panels(
    const Rounded *w, Size groups, const uint8_t *tiles, Size panels, RoundedRows x, Size row, Size count, Size all,
    float (*totals)[STREAMS * PANEL]
) {
    _Alignas(LINE) uint8_t expanded[STREAMS][MOST_GROUP * PANEL + LINE];
    Size bytes = tile_bytes(w->bits, w->group), stride = groups * bytes;
    Size strips = (count + ROWS - 1) / ROWS, bits = strips > 1 ? 8 : w->bits, lines = w->group / DEPTH * bits / 8;
    for (Size group = 0; group < groups; group++, tiles += bytes) {
        Piece piece = {.tiles = tiles, .stride = stride, .size = w->group, .ahead_stride = stride};
        piece.ahead = (uintptr_t)tiles + bytes + (group + 1 < groups ? 0 : (panels - 1) * stride); /* The next tiles. */
        piece.ahead_step = (bytes + strips * lines - 1) / (strips * lines);
        if (bits != w->bits) {
            for (Size j = 0; j < panels; j++) expand(tiles + j * stride, w->group, expanded[j]);
            piece.tiles = expanded[0], piece.stride = sizeof *expanded;
        }
        for (Size strip = 0; strip < strips; strip++, piece.ahead += lines * piece.ahead_step) {
            Size first = count * strip / strips, place = group * all + row + first;
            piece.x = (RoundedRows){x.bytes + place * w->group, x.scales + place, x.offsets + place}, piece.totals = totals + first;
            add_pieces[bits / 8][count * (strip + 1) / strips - first - 1](&piece, panels);
        }
    }
}

/* Where a product goes: [rows, outputs]. With `keep`, it is added to what that holds. */
typedef struct {
    float *values;
    const float *bias;
    Size outputs;
    int keep;
} Destination;

INLINE void put_panel(const float *totals, Size row, Size panel, Destination to) {
    Size first = panel * PANEL, size = MIN(PANEL, to.outputs - first), l = 0;
    float *out = to.values + row * to.outputs + first;
    for (; l + LANES <= size; l += LANES) {
        Floats own = AT(totals + l);
        if (to.bias) own += AT(to.bias + first + l);
        if (to.keep) own += AT(out + l);
        AT(out + l) = own;
    }
    for (; l < size; l++) out[l] = totals[l] + (to.bias ? to.bias[first + l] : 0) + (to.keep ? out[l] : 0);
}

/* As `multiply_panels`, for one row. It waits for the memory, so its sums need not be in registers. */
INLINE void multiply_lone(int bits, const Rounded *w, Size groups, Size first, Size last, RoundedRows x, Destination to) {
    Size turns = (last - first + LONE_STREAMS - 1) / LONE_STREAMS, size = w->group;
    Size bytes = tile_bytes(bits, size), stride = turns * groups * bytes;
    for (Size panel = first; panel < first + turns; panel++) {
        Size panels = (last - panel + turns - 1) / turns;
        const uint8_t *tile = w->tiles + panel * groups * bytes;
        _Alignas(LINE) float totals[LONE_STREAMS * PANEL] = {0};
        _Alignas(LINE) Ints sums[LONE_STREAMS * VECTORS];
        for (Size group = 0; group < groups; group++, tile += bytes) {
            const int8_t *inputs = x.bytes + group * size;
            const uint8_t *weights = tile;
            for (Size j = 0; j < panels * VECTORS; j++) sums[j] = first_sums(x.offsets[group]);
            for (; weights < tile + header_bytes(bits, size); weights += LINE)
                for (Size j = 0; j < panels; j++) __builtin_prefetch(weights + j * stride + AHEAD);
            for (Size line = 0; line < size / DEPTH; line += 8 / bits, weights += LINE) {
                Ints both[] = {repeated(inputs + line * DEPTH), repeated(inputs + (line + (bits == 4)) * DEPTH)};
                for (Size j = 0; j < panels; j++) {
                    __builtin_prefetch(weights + j * stride + AHEAD);
                    UNROLLED for (int v = 0; v < VECTORS; v++) {
                        Size place = j * stride + v * sizeof(Ints);
                        Ints sum = sums[j * VECTORS + v];
                        UNROLLED for (int half = 0; half < 8 / bits; half++)
                            sum = add_products(sum, weights_of(bits, tile + place, weights + place, line + half, half), both[half]);
                        sums[j * VECTORS + v] = sum;
                    }
                }
            }
            for (Size j = 0; j < panels * VECTORS; j++) {
                Floats scale = AT((const float *)(tile + j / VECTORS * stride) + j % VECTORS * LANES);
                AT(totals + j * LANES) += __builtin_convertvector(sums[j], Floats) * scale * x.scales[group];
            }
        }
        for (Size j = 0; j < panels; j++) put_panel(totals + j * PANEL, 0, panel + j * turns, to);
    }
}

/* Multiplies `count` rows by the panels from `first` to before `last`. */
static void multiply_panels(const Rounded *w, Size inputs, Size first, Size last, RoundedRows x, Size count, Destination to) {
    _Alignas(LINE) float totals[MOST_ROWS][STREAMS * PANEL];
    Size groups = padded(inputs) / w->group;
    if (count == 1 && w->bits == 8) return multiply_lone(8, w, groups, first, last, x, to);
    if (count == 1) return multiply_lone(4, w, groups, first, last, x, to);
    for (Size blocks = (count + MOST_ROWS - 1) / MOST_ROWS, block = 0; block < blocks; block++)
        for (Size panel = first; panel < last; panel += STREAMS) {
            Size row = count * block / blocks, rows = count * (block + 1) / blocks - row, panels = MIN(STREAMS, last - panel);
            memset(totals, 0, rows * sizeof *totals);
            add_panels(w, groups, w->tiles + panel * groups * tile_bytes(w->bits, w->group), panels, x, row, rows, count, totals);
            for (Size i = 0; i < rows; i++) for (Size j = 0; j < panels; j++) put_panel(totals[i] + j * PANEL, row + i, panel + j, to);
        }
}
