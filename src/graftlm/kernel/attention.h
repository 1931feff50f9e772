/* One softmax over an example's projected slots, its read slots and a row's own tokens. */
#include "product.h"

#define QUERIES 24 /* This many queries go through the shared slots together. */

/* [layers, keys and values, key heads, capacity, head width]. Shared keys are stored as [head width, KEYS]. */
typedef struct {
    void *memory;
    Size capacity;
} Cache;

/* An example's tokens in one pass. Its cache holds the slots that all its rows share: the projected ones and the
   read ones. Then it has a slot for each row at each step. A beam finds its own by following `parents` back, so
   nothing is copied when beams change places. */
typedef struct {
    Cache own;
    Cache beginning;      /* It has the first read slots, for every sequence that begins with the same tokens. */
    const float *offsets; /* [layers], added to the scores of projected slots */
    Size *parents;        /* [steps, count] */
    Size shared_capacity; /* A multiple of KEYS. */
    Size projected;
    Size begun; /* How many read slots come from `beginning`. */
    Size start; /* How many read slots there already are, in both caches. */
    Size count; /* In a prefill, the number of tokens. In a step, the number of rows, each with one token. */
    Size step;  /* The step's number, or -1 in a prefill. */
    Size blind; /* Tokens before this position do not see the projected slots. */
    const struct Adapter *adapters; /* [layers, 7]: LoRA for each of a block's matrices, or NULL */
} Sequence;

typedef struct {
    const Sequence *sequence;
    Size index; /* in the sequence */
} Token;

typedef struct {
    Size heads, key_heads, head_width;
    Size halves; /* Whether the caches are in bfloat16. */
} Heads;

INLINE Size position_of(const Sequence *s, Size token) { return s->start + (s->step < 0 ? token : s->step); }
INLINE Size slots_seen(const Sequence *s, Size token) { return s->projected + position_of(s, token) + 1; }
INLINE Size tokens_together(Heads h) { return MAX(1, QUERIES / (h.heads / h.key_heads)); }
INLINE Size whole_keys(Size slots) { return (slots + KEYS - 1) / KEYS * KEYS; }

INLINE int attend_together(const Sequence *a, const Sequence *b) {
    return a == b || (a->begun && a->begun == b->begun && a->beginning.memory == b->beginning.memory && a->projected == b->projected);
}

INLINE Size slot_of(const Sequence *s, Size step, Size token) {
    return token + (step < 0 ? s->projected + s->start - s->begun : s->shared_capacity + step * s->count);
}

INLINE void *slots(Cache cache, Heads h, Size layer, int values, Size head, Size slot) {
    return element(cache.memory, h.halves, (((layer * 2 + values) * h.key_heads + head) * cache.capacity + slot) * h.head_width);
}

static void store_slot(const Sequence *s, Heads h, Size layer, Size head, Size token, const float *key, const float *value) {
    Size slot = slot_of(s, s->step, token), width = h.head_width, column = s->step < 0 ? slot % KEYS : 0;
    void *keys = slots(s->own, h, layer, 0, head, slot - column), *values = slots(s->own, h, layer, 1, head, slot);
    for (Size i = 0; i < width; i++) store(values, h.halves, i, value[i]);
    if (s->step >= 0) for (Size i = 0; i < width; i++) store(keys, h.halves, i, key[i]);
    else for (Size i = 0; i < width; i++) store(keys, h.halves, i * KEYS + column, key[i]);
}

/* Turns scores into weights that do not yet sum to 1, and returns their sum. */
static float exponentiate(float *scores, Size size) {
    Floats most = splat(-INFINITY), sum = {0};
    for (Size i = 0; i < size; i += LANES) most = pick(AT(scores + i) > most, AT(scores + i), most);
    float top = greatest(most);
    for (Size i = 0; i < size; i += LANES) sum += AT(scores + i) = exponential(AT(scores + i) - top);
    return total(sum);
}

/* Returns how many floats of workspace `attend` needs, if a token sees at most `most` slots. */
INLINE Size attention_space(Heads h, Size most) {
    return tokens_together(h) * (h.heads / h.key_heads) * (2 * (whole_keys(most) + KEYS + h.head_width) + LINE / sizeof(float));
}

/* Writes `m` queries' scores for a cache's first `count` slots, and rubbish up to whole KEYS. */
static void score_shared(Cache cache, Heads h, Size layer, Size head, Size count, Grid queries, Size m, Grid scores) {
    for (Size slot = 0; slot < count; slot += KEYS)
        product(h.halves, 0, queries, m, (Grid){slots(cache, h, layer, 0, head, slot), KEYS}, h.head_width, KEYS,
                (Grid){(float *)scores.start + slot, scores.stride}, slots(cache, h, layer, 1, head, slot));
}

/* Adds the values of `count` slots from `first`, in the shares that `m` queries give them. */
static void mix_shared(Cache cache, Heads h, Size layer, Size head, Size first, Size count, Grid shares, Size m, float *mixed) {
    product(h.halves, 1, shares, m, (Grid){slots(cache, h, layer, 1, head, first), h.head_width}, count, h.head_width,
            (Grid){mixed, h.head_width}, slots(cache, h, layer, 0, head + 1, first));
}

/* Returns how many of `count` tokens belong to the first one's sequence, and in `read` how many shared slots they read. */
INLINE Size run_of(const Token *tokens, Size count, Size *read) {
    const Sequence *s = tokens->sequence;
    Size size = MIN(count, s->count - tokens->index);
    *read = s->start - s->begun + (s->step < 0 ? tokens->index + size : 0);
    return size;
}

/* Computes attention for `count` tokens that `attend_together`, in the heads that share the key head `head`.
   `queries` are already scaled. Slots are added up in one order, so no bit depends on the other tokens. */
static void attend(
    const Token *tokens, Size count, Heads h, Size layer, Size window, Size head, const float *queries, float *out, float *space
) {
    Size group = h.heads / h.key_heads, width = h.head_width, m = count * group, wide = 0, size, read;
    Size projected = tokens->sequence->projected, begun = tokens->sequence->begun;
    Cache beginning = tokens->sequence->beginning;
    for (Size t = 0; t < count; t++) wide = MAX(wide, whole_keys(slots_seen(tokens[t].sequence, tokens[t].index)) + KEYS);
    float *gathered = space, *mixed = gathered + m * width, *scores = mixed + m * width, *early = scores + m * wide, *sums = early + m * wide;
    memset(mixed, 0, m * width * sizeof *mixed);
    for (Size t = 0; t < count; t++)
        memcpy(gathered + t * group * width, queries + (t * h.heads + head * group) * width, group * width * sizeof(float));
    score_shared(beginning, h, layer, head, begun, (Grid){gathered, width}, m, (Grid){early, wide});
    for (Size t = 0, i = 0; t < count; t += size) {
        const Sequence *s = tokens[t].sequence;
        size = run_of(tokens + t, count - t, &read);
        score_shared(s->own, h, layer, head, projected + read, (Grid){gathered + i * width, width}, size * group, (Grid){scores + i * wide + begun, wide});
        for (; i < (t + size) * group; i++) {
            Size row = tokens[i / group].index, position = position_of(s, row), oldest = window ? position - window + 1 : 0;
            float *score = scores + i * wide, *placed = score + projected;
            for (Size slot = 0; slot < projected; slot++) score[slot] = score[begun + slot] + (position < s->blind ? -INFINITY : s->offsets[layer]);
            memcpy(placed, early + i * wide, begun * sizeof *score);
            for (Size step = s->step; step >= 0; row = s->parents[step-- * s->count + row]) {
                void *key = slots(s->own, h, layer, 0, head, slot_of(s, step, row));
                Floats sum = {0};
                for (Size j = 0; j < width; j += LANES) sum += AT(gathered + i * width + j) * load(key, h.halves, j);
                placed[s->start + step] = total(sum);
            }
            for (Size place = 0; place < oldest; place++) placed[place] = -INFINITY;
            for (Size place = position + 1; place < wide - projected; place++) placed[place] = -INFINITY;
            sums[i] = exponentiate(score, wide - KEYS);
        }
        mix_shared(s->own, h, layer, head, 0, projected, (Grid){scores + t * group * wide, wide}, size * group, mixed + t * group * width);
    }
    if (begun) mix_shared(beginning, h, layer, head, 0, begun, (Grid){scores + projected, wide}, m, mixed);
    for (Size t = 0, i = 0; t < count; t += size) {
        const Sequence *s = tokens[t].sequence;
        size = run_of(tokens + t, count - t, &read);
        mix_shared(s->own, h, layer, head, projected, read, (Grid){scores + i * wide + projected + begun, wide}, size * group, mixed + i * width);
        for (; i < (t + size) * group; i++) {
            float *sum = mixed + i * width, *result = out + (i / group * h.heads + head * group + i % group) * width;
            for (Size step = s->step, row = tokens[i / group].index; step >= 0; row = s->parents[step-- * s->count + row]) {
                void *value = slots(s->own, h, layer, 1, head, slot_of(s, step, row));
                float share = scores[i * wide + projected + s->start + step];
                for (Size j = 0; j < width; j += LANES) AT(sum + j) += load(value, h.halves, j) * share;
            }
            for (Size j = 0; j < width; j += LANES) AT(result + j) = AT(sum + j) / sums[i];
        }
    }
}
