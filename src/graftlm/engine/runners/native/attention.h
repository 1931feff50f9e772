/* One softmax over an example's projected slots, its read slots and a row's own tokens. */
#include "matmul.h"

#define QUERIES 24                     /* This many queries go through the shared slots together. */
#define KEYS 32                        /* The shared keys are stored as [head width, KEYS], this many at a time. */
#define TOGETHER (LANES == 16 ? 6 : 3) /* The sums of this many queries by KEYS columns fit the registers. */

/* An example's tokens in one pass. Its cache holds the slots that all its rows share: the projected ones and the
   read ones. Then it has a slot for each row at each step. A beam finds its own by following `parents` back, so
   nothing is copied when beams change places. */
typedef struct {
    float *cache;         /* [layers, keys and values, key heads, capacity, head width] */
    const float *offsets; /* [layers], added to the scores of projected slots */
    Size *parents;        /* [steps, count] */
    Size capacity;
    Size shared_capacity; /* A multiple of KEYS. */
    Size projected;
    Size start; /* How many read slots the cache already has. */
    Size count; /* In a prefill, the number of tokens. In a step, the number of rows, each with one token. */
    Size step;  /* The step's number, or -1 in a prefill. */
    Size blind; /* Tokens before this position do not see the projected slots. */
    const struct Adapter *adapters; /* [layers, 7]: LoRA for each of a block's matrices, or NULL */
} Sequence;

typedef struct {
    Size heads, key_heads, head_width;
} Heads;

INLINE Size position_of(const Sequence *s, Size token) { return s->start + (s->step < 0 ? token : s->step); }
INLINE Size tokens_together(Heads h) { return MAX(1, QUERIES / (h.heads / h.key_heads)); }
INLINE Size whole_keys(Size slots) { return (slots + KEYS - 1) / KEYS * KEYS; }

INLINE Size slot_of(const Sequence *s, Size step, Size token) {
    return token + (step < 0 ? s->projected + s->start : s->shared_capacity + step * s->count);
}

INLINE float *slots(const Sequence *s, Heads h, Size layer, int values, Size head) {
    return s->cache + ((layer * 2 + values) * h.key_heads + head) * s->capacity * h.head_width;
}

static void store_slot(const Sequence *s, Heads h, Size layer, Size head, Size token, const float *key, const float *value) {
    Size slot = slot_of(s, s->step, token), width = h.head_width;
    float *keys = slots(s, h, layer, 0, head);
    memcpy(slots(s, h, layer, 1, head) + slot * width, value, width * sizeof *value);
    if (s->step >= 0) memcpy(keys + slot * width, key, width * sizeof *key);
    else for (Size i = 0; i < width; i++) keys[(slot / KEYS * width + i) * KEYS + slot % KEYS] = key[i];
}

/* Turns scores into weights that do not yet sum to 1, and returns their sum. */
static float exponentiate(float *scores, Size size) {
    Floats most = splat(-INFINITY), sum = {0};
    for (Size i = 0; i < size; i += LANES) most = pick(AT(scores + i) > most, AT(scores + i), most);
    float top = greatest(most);
    for (Size i = 0; i < size; i += LANES) sum += AT(scores + i) = exponential(AT(scores + i) - top);
    return total(sum);
}

typedef struct {
    float *start;
    Size stride;
} Grid;

INLINE void product_tile(int m, int n, Grid left, Grid right, Size inner, Grid out, Ahead *ahead) {
    Floats sums[TOGETHER][KEYS / LANES] = {0};
    for (Size k = 0; k < inner; k++) {
        fetch(ahead, LINES(n * sizeof(Floats)));
        UNROLLED for (int j = 0; j < n; j++) {
            Floats column = AT(right.start + k * right.stride + j * LANES);
            UNROLLED for (int i = 0; i < m; i++) sums[i][j] += column * left.start[i * left.stride + k];
        }
    }
    UNROLLED for (int i = 0; i < m; i++) UNROLLED for (int j = 0; j < n; j++) AT(out.start + i * out.stride + j * LANES) = sums[i][j];
}

/* out [m, columns] = left [m, inner] times right [inner, columns]. It fetches as much as `right` from `later`. */
static void product(Grid left, Size m, Grid right, Size inner, Size columns, Grid out, const float *later) {
    Size most = columns % KEYS ? LANES : KEYS, bytes = most * sizeof(float);
    Ahead ahead = {(uintptr_t)later, step_of(bytes, (m + TOGETHER - 1) / TOGETHER)};
    for (Size j = 0; j < columns; j += most)
        for (Size i = 0; i < m; i += TOGETHER) {
            Grid a = {left.start + i * left.stride, left.stride}, b = {right.start + j, right.stride};
            Grid c = {out.start + i * out.stride + j, out.stride};
            switch (MIN(TOGETHER, m - i)) {
#define TILE(rows) \
    case rows: \
        if (rows <= TOGETHER && most == KEYS) product_tile(MIN(rows, TOGETHER), KEYS / LANES, a, b, inner, c, &ahead); \
        else if (rows <= TOGETHER) product_tile(MIN(rows, TOGETHER), 1, a, b, inner, c, &ahead); \
        break;
                TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#undef TILE
            }
        }
}

/* Returns how many floats of workspace `attend` needs, if a token sees at most `most` slots. */
INLINE Size attention_space(Heads h, Size most) {
    return tokens_together(h) * (h.heads / h.key_heads) * (whole_keys(most) + 2 * h.head_width + LINE / sizeof(float));
}

/* Computes attention for `count` of a sequence's tokens from `first`, in the heads that share the key head `head`.
   `queries`, already scaled, and `out` start at the sequence's first token. */
static void attend(
    const Sequence *s, Heads h, Size layer, Size window, Size head, Size first, Size count,
    const float *queries, float *out, float *space
) {
    Size group = h.heads / h.key_heads, width = h.head_width, m = count * group;
    Size shared = s->projected + s->start + (s->step < 0 ? first + count : 0), wide = whole_keys(shared + s->step + 1);
    float *keys = slots(s, h, layer, 0, head), *values = slots(s, h, layer, 1, head);
    float *gathered = space, *mixed = gathered + m * width, *scores = mixed + m * width, *sums = scores + m * wide;
    for (Size t = 0; t < count; t++)
        memcpy(gathered + t * group * width, queries + ((first + t) * h.heads + head * group) * width, group * width * sizeof(float));
    for (Size slot = 0; slot < shared; slot += KEYS) /* The scores beyond `shared` are overwritten below. */
        product((Grid){gathered, width}, m, (Grid){keys + slot * width, KEYS}, width, KEYS, (Grid){scores + slot, wide}, values + slot * width);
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
    product((Grid){scores, wide}, m, (Grid){values, width}, shared, width, (Grid){mixed, width}, keys + s->capacity * width);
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
