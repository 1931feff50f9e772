/* One softmax over an example's projected slots, its read slots and a row's own tokens. */
#include "matmul.h"

#define QUERIES 24 /* This many queries go through the shared slots together. */

/* An example's tokens in one pass. Its cache holds the projected slots, the read ones, and then a slot for each
   row at each step. A beam finds its own by following `parents` back, so nothing is copied when beams change places. */
typedef struct {
    float *cache;         /* [layers, keys and values, key heads, capacity, head width] */
    const float *offsets; /* [layers], added to the scores of projected slots */
    Size *parents;        /* [steps, count] */
    Size capacity, projected;
    Size start; /* How many read slots the cache already has. */
    Size count; /* In a prefill, the number of tokens. In a step, the number of rows, each with one token. */
    Size step;  /* The step's number, or -1 in a prefill. */
    Size blind; /* Tokens before this position do not see the projected slots. */
} Sequence;

typedef struct {
    Size heads, key_heads, head_width;
} Heads;

INLINE Size position_of(const Sequence *s, Size token) { return s->start + (s->step < 0 ? token : s->step); }
INLINE Size slot_of(const Sequence *s, Size step, Size token) { return s->projected + s->start + MAX(step, 0) * s->count + token; }
INLINE Size tokens_together(Heads h) { return MAX(1, QUERIES / (h.heads / h.key_heads)); }

INLINE float *slots(const Sequence *s, Heads h, Size layer, int values, Size head) {
    return s->cache + ((layer * 2 + values) * h.key_heads + head) * s->capacity * h.head_width;
}

/* Turns scores into weights that do not yet sum to 1, and returns their sum. */
static float exponentiate(float *scores, Size size) {
    Floats most = splat(-INFINITY), sum = {0};
    for (Size i = 0; i < size; i += LANES) most = pick(AT(scores + i) > most, AT(scores + i), most);
    float top = greatest(most);
    for (Size i = 0; i < size; i += LANES) sum += AT(scores + i) = exponential(AT(scores + i) - top);
    return total(sum);
}

INLINE void weigh_tile(int m, int n, const float *weights, Size wide, const float *values, Size count, Size width, float *out) {
    Floats sums[3][4] = {0};
    for (Size slot = 0; slot < count; slot++) {
        UNROLLED for (int j = 0; j < n; j++) {
            Floats value = AT(values + slot * width + j * LANES);
            UNROLLED for (int i = 0; i < m; i++) sums[i][j] += value * weights[i * wide + slot];
        }
    }
    UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < n; j++) AT(out + i * width + j * LANES) = sums[i][j];
}

/* out [m, width] = weights [m, count of wide] times values [count, width]. */
static void weigh(const float *weights, Size m, Size wide, const float *values, Size count, Size width, float *out) {
    int n = width % (4 * LANES) ? 1 : 4;
    for (Size j = 0; j < width; j += n * LANES)
        for (Size i = 0; i < m; i += 3) switch (MIN(3, m - i) * 8 + n) {
#define TILE(rows, vectors) \
    case rows * 8 + vectors: weigh_tile(rows, vectors, weights + i * wide, wide, values + j, count, width, out + i * width + j); break;
            TILE(1, 1) TILE(2, 1) TILE(3, 1) TILE(1, 4) TILE(2, 4) TILE(3, 4)
#undef TILE
        }
}

/* Returns how many floats of workspace `attend` needs, if a token sees at most `most` slots. */
INLINE Size attention_space(Heads h, Size most) {
    return tokens_together(h) * (h.heads / h.key_heads) * (padded(most + LANES) + 2 * h.head_width);
}

/* Computes attention for `count` of a sequence's tokens from `first`, in the heads that share the key head `head`.
   `queries`, already scaled, and `out` start at the sequence's first token. */
static void attend(
    const Sequence *s, Heads h, Size layer, Size window, Size head, Size first, Size count,
    const float *queries, float *out, float *space
) {
    Size group = h.heads / h.key_heads, width = h.head_width, m = count * group;
    Size shared = s->projected + s->start + (s->step < 0 ? first + count : 0), own = s->step + 1;
    Size wide = (shared + own + LANES - 1) / LANES * LANES;
    const float *keys = slots(s, h, layer, 0, head), *values = slots(s, h, layer, 1, head);
    float *gathered = space, *mixed = gathered + m * width, *scores = mixed + m * width, *sums = scores + m * wide;
    for (Size t = 0; t < count; t++)
        memcpy(gathered + t * group * width, queries + ((first + t) * h.heads + head * group) * width, group * width * sizeof(float));
    memset(scores, 0, m * wide * sizeof(float));
    for (Size slot = 0; slot < shared; slot += 2 * CHUNK) {
        Size last = MIN(slot + 2 * CHUNK, shared);
        Ahead ahead = {(const char *)(values + slot * width), (const char *)(values + last * width)};
        add_float(gathered, m, keys + slot * width, last - slot, width, scores + slot, wide, ahead);
    }
    for (Size i = 0; i < m; i++) {
        Size row = first + i / group, position = position_of(s, row), oldest = window ? position - window + 1 : 0;
        float *score = scores + i * wide, *read = score + s->projected;
        for (Size slot = 0; slot < s->projected; slot++) score[slot] += position < s->blind ? -INFINITY : s->offsets[layer];
        for (Size step = s->step; step >= 0; row = s->parents[step-- * s->count + row])
            read[s->start + step] = dot(gathered + i * width, keys + slot_of(s, step, row) * width, width);
        for (Size place = 0; place < oldest; place++) read[place] = -INFINITY;
        for (Size place = position + 1; place < wide - s->projected; place++) read[place] = -INFINITY;
        sums[i] = exponentiate(score, wide);
    }
    weigh(scores, m, wide, values, shared, width, mixed);
    for (Size i = 0; i < m; i++) {
        Size row = first + i / group;
        float *sum = mixed + i * width, *result = out + (row * h.heads + head * group + i % group) * width;
        for (Size step = s->step; step >= 0; row = s->parents[step-- * s->count + row]) {
            const float *value = values + slot_of(s, step, row) * width, weight = scores[i * wide + shared + step];
            for (Size j = 0; j < width; j += LANES) AT(sum + j) += AT(value + j) * weight;
        }
        for (Size j = 0; j < width; j += LANES) AT(result + j) = AT(sum + j) / sums[i];
    }
}
