/* A pass through the blocks of a dense pre-norm LM. `library.py` mirrors the structs. Sizes are multiples of LANES. */
#include "attention.h"

typedef struct {
    const float *gain, *bias; /* without a gain, there is no norm */
} Norm;

typedef struct {
    Norm before_attention, before_mlp, query_norm, key_norm;
    Matrix query, key, value, output, gate, up, down; /* with a gate SwiGLU, and without one GELU */
    Size window, rotates;
    double scale;
} Block;

typedef struct Adapter {
    const float *down, *up; /* [rank, inputs] and [rank, outputs] */
    Size rank;
} Adapter;

typedef struct {
    const Block *blocks;
    Size layers, width;
    Heads heads;
    Size centred; /* whether norms subtract the mean */
    double eps;
    Norm last;
    Matrix head;
} Model;

static void normalise(const Model *model, Norm norm, const float *x, Size size, float *out) {
    Floats sum = {0}, squares = {0};
    for (Size i = 0; model->centred && i < size; i += LANES) sum += AT(x + i);
    float mean = total(sum) / size;
    for (Size i = 0; i < size; i += LANES) squares += (AT(x + i) - mean) * (AT(x + i) - mean);
    float scale = 1 / sqrtf(total(squares) / size + model->eps);
    for (Size i = 0; i < size; i += LANES)
        AT(out + i) = (AT(x + i) - mean) * scale * AT(norm.gain + i) + (norm.bias ? AT(norm.bias + i) : splat(0));
}

/* Every thread calls this. It makes the states the input of `next`. */
static void normalise_rows(const Model *model, Norm norm, const float *states, Rows *rows, const Matrix *next, int thread, int threads) {
    SHARE(i, rows->count) {
        normalise(model, norm, states + i * model->width, model->width, rows->values + i * model->width);
        round_row(rows, i, next);
    }
    barrier(threads);
}

/* `turn` holds the cosines and then the sines. */
static void finish_head(const Model *model, Norm norm, const float *turn, float scale, float *x) {
    Size half = model->heads.head_width / 2;
    if (norm.gain) normalise(model, norm, x, 2 * half, x);
    for (Size i = 0; i < half; i++) {
        float a = x[i] * scale, b = x[half + i] * scale;
        x[i] = turn ? a * turn[i] - b * turn[half + i] : a;
        x[half + i] = turn ? b * turn[i] + a * turn[half + i] : b;
    }
}

static void activate(const float *gate, const float *up, Size size, float *out) {
    for (Size i = 0; i < size; i += LANES) {
        Floats x = AT(up + i);
        AT(out + i) = gate ? x * AT(gate + i) * sigmoid(AT(gate + i)) : x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    }
}

/* A call's memory is one allocation. The parts are laid out twice: first to count the bytes, and then for use. */
typedef struct {
    char *memory;
    uintptr_t next;
} Workspace;

static void *take(Workspace *space, Size bytes) {
    uintptr_t start = (space->next + LINE - 1) / LINE * LINE; /* A load that straddles two cache lines costs double. */
    space->next = start + bytes;
    return (void *)start;
}

/* Returns true once, after the count, unless memory ran out. */
static int allocate(Workspace *space) { return !space->memory && (space->next = (uintptr_t)(space->memory = malloc(space->next + LINE))); }

static Rows take_rows(Workspace *space, Size count, Size size) {
    Rows rows = {take(space, count * size * sizeof(float)), NULL, NULL, count};
    rows.small = take(space, count * groups_of(size) * GROUP * sizeof(int16_t));
    rows.scales = take(space, count * sizeof(float));
    return rows;
}

typedef struct {
    const Sequence *sequence;
    Size index; /* in the sequence */
} Token;

typedef struct {
    const Model *model;
    float *states;
    const float *turns;
    int whole;
    Rows rows;
    Token *tokens;
    float *work, *spaces;
    Size space;   /* How many floats of `spaces` each thread has. */
    Size claimed; /* Counts the parts of a layer's attention that threads have taken. */
    int adapted;  /* Whether any sequence has adapters. */
} Pass;

/* Every thread calls this, after `multiply` has ended. It adds each row's own LoRA to the same outputs. */
static void adapt(const Pass *pass, Size layer, const Matrix *matrices, int count, float *const *outs, int thread, int threads) {
    if (!pass->adapted) return;
    Size first = layer * 7 + (matrices - &pass->model->blocks[layer].query);
    SHARE(i, pass->rows.count) {
        const Adapter *adapters = pass->tokens[i].sequence->adapters;
        for (int m = 0; adapters && m < count; m++) {
            Adapter own = adapters[first + m];
            Size inputs = matrices[m].inputs, outputs = matrices[m].outputs;
            float *out = outs[m] + i * outputs;
            for (Size r = 0; r < own.rank; r++) {
                float amount = dot(pass->rows.values + i * inputs, own.down + r * inputs, inputs);
                for (Size j = 0; j < outputs; j += LANES) AT(out + j) += amount * AT(own.up + r * outputs + j);
            }
        }
    }
    barrier(threads);
}

static void run_attention(Pass *pass, Size layer, const float *queries, int thread) {
    Heads h = pass->model->heads;
    Size count = pass->rows.count, together = tokens_together(h), part;
    while ((part = __atomic_fetch_add(&pass->claimed, 1, __ATOMIC_RELAXED)) < h.key_heads * count) {
        const Sequence *s = pass->tokens[part % count].sequence;
        Size index = pass->tokens[part % count].index, base = (part % count - index) * h.heads * h.head_width;
        if (index % together == 0)
            attend(s, h, layer, pass->model->blocks[layer].window, part / count, index, MIN(together, s->count - index),
                   queries + base, pass->rows.values + base, pass->spaces + thread * pass->space);
    }
}

static void run_blocks(void *job, int thread, int threads) {
    Pass *pass = job;
    const Model *model = pass->model;
    Heads h = model->heads;
    Rows *rows = &pass->rows;
    Size count = rows->count, hidden = model->blocks->up.outputs;
    Size query_width = h.heads * h.head_width, key_width = h.key_heads * h.head_width;
    float *queries = pass->work, *keys = queries + count * query_width, *values = keys + count * key_width;
    float *up = pass->work, *gate = up + count * hidden;
    for (Size layer = 0; layer < model->layers; layer++) {
        const Block *block = model->blocks + layer;
        int last = layer + 1 == model->layers, goes_on = pass->whole || !last, gated = block->gate.outputs > 0;
        normalise_rows(model, block->before_attention, pass->states, rows, &block->key, thread, threads);
        multiply(rows, &block->query + !goes_on, 2 + goes_on, (float *[]){queries, keys, values} + !goes_on, 0, &block->output, 1, thread, threads);
        barrier(threads);
        adapt(pass, layer, &block->query + !goes_on, 2 + goes_on, (float *[]){queries, keys, values} + !goes_on, thread, threads);
        SHARE(i, count) {
            const float *turn = block->rotates ? pass->turns + i * h.head_width : NULL;
            for (Size head = 0; goes_on && head < h.heads; head++)
                finish_head(model, block->query_norm, turn, block->scale, queries + i * query_width + head * h.head_width);
            for (Size head = 0, from = i * key_width; head < h.key_heads; head++, from += h.head_width) {
                finish_head(model, block->key_norm, turn, 1, keys + from);
                store_slot(pass->tokens[i].sequence, h, layer, head, pass->tokens[i].index, keys + from, values + from);
            }
        }
        if (!goes_on) break;
        if (!thread) pass->claimed = 0;
        barrier(threads);
        run_attention(pass, layer, queries, thread);
        barrier(threads);
        SHARE(i, count) round_row(rows, i, &block->output);
        barrier(threads);
        multiply(rows, &block->output, 1, &pass->states, 1, &block->gate, 2, thread, threads);
        barrier(threads);
        adapt(pass, layer, &block->output, 1, &pass->states, thread, threads);
        normalise_rows(model, block->before_mlp, pass->states, rows, &block->up, thread, threads);
        multiply(rows, &block->gate + !gated, 1 + gated, (float *[]){gate, up} + !gated, 0, &block->down, 1, thread, threads);
        barrier(threads);
        adapt(pass, layer, &block->gate + !gated, 1 + gated, (float *[]){gate, up} + !gated, thread, threads);
        SHARE(i, count) {
            activate(gated ? gate + i * hidden : NULL, up + i * hidden, hidden, rows->values + i * hidden);
            round_row(rows, i, &block->down);
        }
        barrier(threads);
        multiply(rows, &block->down, 1, &pass->states, 1, last ? &model->head : &block[1].query, last ? 1 : 3, thread, threads);
        barrier(threads);
        adapt(pass, layer, &block->down, 1, &pass->states, thread, threads);
    }
}

/* Runs the sequences' tokens, in order, and stores their keys and values. `states` come in as embeddings. With
   `whole` they go out as the last block's output; without it, the pass ends at the last keys and values.
   `parents` has an entry for each token of a step. Returns 0 if memory ran out. */
int graftlm_blocks(
    const Model *model, const Sequence *sequences, Size sequence_count, float *states, const float *turns,
    const Size *parents, int whole, int threads
) {
    Heads h = model->heads;
    Size count = 0, most = 0, hidden = model->blocks->up.outputs;
    for (const Sequence *s = sequences; s < sequences + sequence_count; count += s++->count) {
        most = MAX(most, s->projected + position_of(s, s->count - 1) + 1);
        if (s->step >= 0) memcpy(s->parents + s->step * s->count, parents + count, s->count * sizeof *parents);
    }
    Pass pass = {model, states, turns, whole, .space = attention_space(h, most)};
    for (Size s = 0; s < sequence_count; s++) pass.adapted |= sequences[s].adapters != NULL;
    Workspace space = {0};
    do {
        pass.rows = take_rows(&space, count, MAX(hidden, MAX(model->width, h.heads * h.head_width)));
        pass.tokens = take(&space, count * sizeof(Token));
        pass.work = take(&space, count * MAX(2 * hidden, (h.heads + 2 * h.key_heads) * h.head_width) * sizeof(float));
        pass.spaces = take(&space, threads * pass.space * sizeof(float));
    } while (allocate(&space));
    if (!space.memory) return 0;
    for (Size s = 0, i = 0; s < sequence_count; s++)
        for (Size index = 0; index < sequences[s].count; index++) pass.tokens[i++] = (Token){sequences + s, index};
    in_parallel(run_blocks, &pass, threads);
    free(space.memory);
    return 1;
}

static void log_softmax(float *x, Size size) {
    Size whole = size / LANES * LANES;
    Floats rest = splat(-INFINITY);
    memcpy(&rest, x + whole, (size - whole) * sizeof *x);
    Floats most = rest;
    for (Size j = 0; j < whole; j += LANES) most = pick(AT(x + j) > most, AT(x + j), most);
    float top = greatest(most);
    double sum = total(exponential(rest - top));
    for (Size j = 0; j < whole;) { /* Short runs are added as floats, which loses nothing that matters. */
        Floats run = {0};
        for (Size end = MIN(j + 16 * LANES, whole); j < end; j += LANES) run += exponential(AT(x + j) - top);
        sum += total(run);
    }
    float shift = log(sum);
    for (Size j = 0; j < size; j++) x[j] = x[j] - top - shift;
}

static void run_head(void *job, int thread, int threads) {
    Pass *pass = job;
    const Matrix *head = &pass->model->head;
    normalise_rows(pass->model, pass->model->last, pass->states, &pass->rows, head, thread, threads);
    multiply(&pass->rows, head, 1, &pass->work, 0, &pass->model->blocks->query, 3, thread, threads);
    barrier(threads);
    SHARE(i, pass->rows.count) log_softmax(pass->work + i * head->outputs, head->outputs);
}

/* Turns the last block's outputs into log-probabilities [count, vocabulary]. Returns 0 if memory ran out. */
int graftlm_head(const Model *model, float *states, Size count, float *out, int threads) {
    Pass pass = {model, states, .work = out};
    Workspace space = {0};
    do pass.rows = take_rows(&space, count, model->width);
    while (allocate(&space));
    if (!space.memory) return 0;
    in_parallel(run_head, &pass, threads);
    free(space.memory);
    return 1;
}

/* Returns the size of a matrix in int8. */
Size graftlm_tile_bytes(Size outputs, Size inputs) {
    return (outputs + CHUNK - 1) / CHUNK * (CHUNK / PANEL) * groups_of(inputs) * sizeof(Tile);
}

/* Rounds the weights of `count` outputs from `first` into a matrix's tiles, which start as zeros. */
void graftlm_round(const float *weights, Size first, Size count, Size inputs, Tile *tiles) {
    for (Size i = 0; i < count; i++)
        round_weights(weights + i * inputs, inputs, (first + i) % PANEL, tiles + (first + i) / PANEL * groups_of(inputs));
}
