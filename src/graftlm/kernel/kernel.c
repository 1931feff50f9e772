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
    void *down, *up; /* [inputs, rank] and [rank, outputs], in the type of the caches */
    Size rank;       /* a multiple of LANES */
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

static Rows take_rows(Workspace *space, float *values, Size count, Size size) {
    Rows rows = {values ? values : take(space, count * size * sizeof(float)), take(space, count * padded(size) * sizeof(Half)), .count = count};
    rows.rounded.bytes = (int8_t *)rows.halves;
    rows.rounded.scales = take(space, count * padded(size) / LEAST_GROUP * sizeof(float));
    rows.rounded.offsets = take(space, count * padded(size) / LEAST_GROUP * sizeof(int32_t));
    return rows;
}

typedef struct {
    const Model *model;
    float *states;
    const float *turns;
    int whole;
    Rows rows;
    Token *tokens;
    Size *bundles, bundle_count; /* Where each run of tokens that attend together starts, and where the last ends. */
    float *work, *spaces;
    Size space;     /* How many floats of `spaces` each thread has. */
    Size claimed;   /* Counts the parts of a layer's attention that threads have taken. */
    Size rank;      /* The highest of the sequences' adapters, or 0. */
    float *amounts; /* [3, rows, rank]: the rows times their adapters' first matrices. */
} Pass;

/* Returns where the tokens from `first` that have the same adapters end, but at most `last`. */
static Size end_of_adapters(const Pass *pass, Size first, Size last) {
    Size end = first;
    while (end < last && pass->tokens[end].sequence->adapters == pass->tokens[first].sequence->adapters) end++;
    return end;
}

/* Every thread calls this. It is `multiply` for a block's matrices, with each row's own LoRA, and waits for the others. */
static void project(
    const Pass *pass, Size layer, const Matrix *matrices, int count, float *const *outs, int keep, const Matrix *after, int after_count,
    int thread, int threads
) {
    Size place = layer * 7 + (matrices - &pass->model->blocks[layer].query), rows = pass->rows.count, rank = pass->rank;
    int halves = pass->model->heads.halves;
    for (Size i = count * rows * thread / threads, last = count * rows * (thread + 1) / threads, size; rank && i < last; i += size) {
        Size row = i % rows, inputs = matrices->inputs;
        const Adapter *own = pass->tokens[row].sequence->adapters;
        size = end_of_adapters(pass, row, MIN(rows, row + last - i)) - row;
        if (own && (own += place + i / rows)->rank)
            product(halves, 0, (Grid){pass->rows.values + row * inputs, inputs}, size, (Grid){own->down, own->rank}, inputs, own->rank,
                    (Grid){pass->amounts + i * rank, rank}, NULL);
    }
    multiply(&pass->rows, matrices, count, outs, keep, after, after_count, thread, threads);
    barrier(threads);
    if (!rank) return;
    for (Size i = 0, size; i < count * rows; i += size) {
        Size row = i % rows, outputs = matrices[i / rows].outputs, unit = outputs % KEYS ? LANES : KEYS;
        Size first = outputs / unit * thread / threads * unit, last = outputs / unit * (thread + 1) / threads * unit;
        const Adapter *own = pass->tokens[row].sequence->adapters;
        size = end_of_adapters(pass, row, rows) - row;
        if (own && (own += place + i / rows)->rank)
            product(halves, 1, (Grid){pass->amounts + i * rank, rank}, size, (Grid){element(own->up, halves, first), outputs}, own->rank,
                    last - first, (Grid){outs[i / rows] + row * outputs + first, outputs}, NULL);
    }
    barrier(threads);
}

static void run_attention(Pass *pass, Size layer, const float *queries, int thread) {
    Heads h = pass->model->heads;
    Size count = pass->bundle_count, part;
    while ((part = __atomic_fetch_add(&pass->claimed, 1, __ATOMIC_RELAXED)) < h.key_heads * count) {
        Size first = pass->bundles[part % count], base = first * h.heads * h.head_width;
        attend(pass->tokens + first, pass->bundles[part % count + 1] - first, h, layer, pass->model->blocks[layer].window, part / count,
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
        project(pass, layer, &block->query + !goes_on, 2 + goes_on, (float *[]){queries, keys, values} + !goes_on, 0, &block->output, 1, thread, threads);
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
        project(pass, layer, &block->output, 1, &pass->states, 1, &block->gate, 2, thread, threads);
        normalise_rows(model, block->before_mlp, pass->states, rows, &block->up, thread, threads);
        project(pass, layer, &block->gate + !gated, 1 + gated, (float *[]){gate, up} + !gated, 0, &block->down, 1, thread, threads);
        SHARE(i, count) {
            activate(gated ? gate + i * hidden : NULL, up + i * hidden, hidden, rows->values + i * hidden);
            round_row(rows, i, &block->down);
        }
        barrier(threads);
        project(pass, layer, &block->down, 1, &pass->states, 1, last ? &model->head : &block[1].query, last ? 1 : 3, thread, threads);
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
        most = MAX(most, slots_seen(s, s->count - 1));
        if (s->step >= 0) memcpy(s->parents + s->step * s->count, parents + count, s->count * sizeof *parents);
    }
    Pass pass = {model, states, turns, whole, .space = attention_space(h, most)};
    for (const Sequence *s = sequences; s < sequences + sequence_count; s++)
        for (Size i = 0; s->adapters && i < 7 * model->layers; i++) pass.rank = MAX(pass.rank, s->adapters[i].rank);
    Workspace space = {0};
    do {
        pass.rows = take_rows(&space, NULL, count, MAX(hidden, MAX(model->width, h.heads * h.head_width)));
        pass.tokens = take(&space, count * sizeof(Token));
        pass.bundles = take(&space, (count + 1) * sizeof(Size));
        pass.amounts = take(&space, 3 * count * pass.rank * sizeof(float));
        pass.work = take(&space, count * MAX(2 * hidden, (h.heads + 2 * h.key_heads) * h.head_width) * sizeof(float));
        pass.spaces = take(&space, threads * pass.space * sizeof(float));
    } while (allocate(&space));
    if (!space.memory) return 0;
    for (Size s = 0, i = 0; s < sequence_count; s++)
        for (Size index = 0; index < sequences[s].count; index++) pass.tokens[i++] = (Token){sequences + s, index};
    for (Size i = 0, first = 0; i < count; i++)
        if (!i || i - first == tokens_together(h) || !attend_together(pass.tokens[first].sequence, pass.tokens[i].sequence))
            pass.bundles[pass.bundle_count++] = first = i;
    pass.bundles[pass.bundle_count] = count;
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
    do pass.rows = take_rows(&space, NULL, count, model->width);
    while (allocate(&space));
    if (!space.memory) return 0;
    in_parallel(run_head, &pass, threads);
    free(space.memory);
    return 1;
}

typedef struct {
    const Matrix *matrix;
    Rows rows;
    float *out;
} Linear;

static void run_linear(void *job, int thread, int threads) {
    Linear *own = job;
    SHARE(i, own->rows.count) round_row(&own->rows, i, own->matrix);
    barrier(threads);
    multiply_rounded(&own->rows, own->matrix, 1, &own->out, 0, thread, threads);
}

/* Writes `count` rows times a rounded matrix to `out`. Returns 0 if memory ran out. */
int graftlm_linear(const Matrix *matrix, float *x, Size count, float *out, int threads) {
    Linear job = {matrix, .out = out};
    Workspace space = {0};
    do job.rows = take_rows(&space, x, count, matrix->inputs);
    while (allocate(&space));
    if (!space.memory) return 0;
    in_parallel(run_linear, &job, threads);
    free(space.memory);
    return 1;
}

typedef struct {
    const Matrix *matrix;
    const float *weights;
} Rounding;

static void run_rounding(void *job, int thread, int threads) {
    const Matrix *matrix = ((Rounding *)job)->matrix;
    const Rounded *w = &matrix->rounded;
    Size groups = padded(matrix->inputs) / w->group;
    SHARE(i, panels_of(matrix) * groups) {
        Size output = i / groups * PANEL;
        round_tile(w, ((Rounding *)job)->weights + output * matrix->inputs, matrix->inputs, MIN(PANEL, matrix->outputs - output),
                   i % groups * w->group, w->tiles + i * tile_bytes(w->bits, w->group));
    }
}

/* Rounds `weights` [outputs, inputs] into a matrix that has its factors, and whose tiles start as zeros. */
void graftlm_round(const Matrix *matrix, const float *weights, int threads) { in_parallel(run_rounding, &(Rounding){matrix, weights}, threads); }
