/* Runs the kernel on a random LM in each of its types, and prints the log-probabilities. It needs no Python, so the
   tests can run it for other processors and systems. The argument is the number of threads. */
#ifdef EMULATED_AVX512 /* SIMDe computes what Intel's manual says that each instruction does. */
#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/shuffle.h>
typedef uint16_t Sixteen __attribute__((vector_size(32)));
typedef uint32_t SixteenWide __attribute__((vector_size(64)));
#define __m512 simde__m512
#define __m512i simde__m512i
#define __m512d simde__m512d
#define __m512bh simde__m512bh
#define _mm512_castps512_ps256 simde_mm512_castps512_ps256
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_dpbf16_ps simde_mm512_dpbf16_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_cvtepu16_epi32(v) __builtin_convertvector((Sixteen)(v), SixteenWide)
#define _mm512_extractf64x4_pd(v, half) ((__m256d){(v)[4 * half], (v)[4 * half + 1], (v)[4 * half + 2], (v)[4 * half + 3]})
#endif
#include <stdio.h>

#include "kernel.c"

enum { LAYERS = 2, WIDTH = 96, HEADS = 4, KEY_HEADS = 2, HEAD = 32, HIDDEN = 1104, WORDS = 61, READ = 37, BEAMS = 3, STEPS = 3 };
static uint32_t seed;

/* Each is a number that bfloat16 holds. */
static float *random_floats(Size count, float size) {
    float *values = malloc(count * sizeof *values);
    for (Size i = 0; i < count; i++) values[i] = ((int)((seed = seed * 1664525 + 1013904223) >> 24) - 128) * size / 128;
    return values;
}

static Matrix random_matrix(Size outputs, Size inputs, int type) {
    float *floats = random_floats(outputs * inputs, inputs > WIDTH * 2 ? 0.0625f : 0.25f);
    Half *halves = malloc(outputs * inputs * sizeof *halves);
    for (Size i = 0; i < outputs * inputs; i++) memcpy(halves + i, (char *)(floats + i) + 2, 2);
    Matrix matrix = {type < 2 ? floats : NULL, type == 1 || type == 2 ? halves : NULL, {0}, random_floats(outputs, 0.25f), inputs, outputs};
    if (type < 3) return matrix;
    Size bits = type == 3 ? 8 : 4, wide = padded(inputs), group = MIN(wide & -wide, MOST_GROUP);
    float *factors = malloc(inputs * sizeof *factors);
    for (Size k = 0; k < inputs; k++) factors[k] = k % 3 ? 1 : -2;
    matrix.rounded = (Rounded){calloc(panels_of(&matrix) * wide / group, tile_bytes(bits, group)), factors, bits, group};
    graftlm_round(&matrix, floats, 1);
    return matrix;
}

static int run(const Model *model, const Sequence *sequence, const Size *parents, int threads) {
    float *states = random_floats(sequence->count * WIDTH, 1), *turns = random_floats(sequence->count * HEAD, 1);
    float *out = malloc(sequence->count * WORDS * sizeof *out);
    if (!graftlm_blocks(model, sequence, 1, states, turns, parents, 1, threads)) return 0;
    if (!graftlm_head(model, states, sequence->count, out, threads)) return 0;
    for (Size i = 0; i < sequence->count * WORDS; i++) printf("%.9g ", out[i]);
    return 1;
}

int main(int count, char **arguments) {
    int threads = atoi(arguments[1]);
    for (int type = 0; type < 5; type++) { /* float32, the same with halves, bfloat16, int8 and int4 */
        seed = 1;
        Block blocks[LAYERS] = {0};
        for (Block *block = blocks; block < blocks + LAYERS; block++) {
            Size shapes[][2] = {{HEADS * HEAD, WIDTH}, {KEY_HEADS * HEAD, WIDTH}, {KEY_HEADS * HEAD, WIDTH}, {WIDTH, HEADS * HEAD},
                                {HIDDEN, WIDTH}, {HIDDEN, WIDTH}, {WIDTH, HIDDEN}};
            for (int i = 0; i < 7; i++) (&block->query)[i] = random_matrix(shapes[i][0], shapes[i][1], type);
            block->before_attention.gain = block->before_mlp.gain = random_floats(WIDTH, 1);
            block->rotates = 1, block->scale = 0.25;
        }
        Model model = {blocks, LAYERS, WIDTH, {HEADS, KEY_HEADS, HEAD, type >= 3}, 0, 1e-5, blocks->before_mlp, random_matrix(WORDS, WIDTH, type)};
        Size capacity = 2 * KEYS + STEPS * BEAMS, history[STEPS * BEAMS], parents[] = {2, 0, 0};
        Cache cache = {malloc(LAYERS * 2 * KEY_HEADS * capacity * HEAD * sizeof(float)), capacity};
        Sequence sequence = {cache, cache, .parents = history, .shared_capacity = 2 * KEYS, .count = READ, .step = -1};
        if (!run(&model, &sequence, NULL, threads)) return 1;
        for (sequence.start = READ, sequence.count = BEAMS, sequence.step = 0; sequence.step < STEPS; sequence.step++)
            if (!run(&model, &sequence, parents, threads - (threads > 2 && sequence.step == 1))) return 1;
        Cache own = {malloc(LAYERS * 2 * KEY_HEADS * KEYS * HEAD * sizeof(float)), KEYS}; /* A lone row after a shared beginning. */
        if (!run(&model, &(Sequence){own, cache, .begun = READ, .start = READ, .count = 1, .step = -1}, NULL, threads)) return 1;
        puts("");
    }
    return 0;
}
