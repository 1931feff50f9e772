/* A pass through the blocks of a dense pre-norm LM. `library.py` mirrors the structs. Sizes are multiples of 8. */
#include "attention.h"
#ifdef _OPENMP
#include <omp.h>
int graftlm_has_threads(void) { return 1; }
#else
int graftlm_has_threads(void) { return 0; }
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

typedef struct {
    const float *gain, *bias; /* without a gain, there is no norm */
} Norm;

typedef struct {
    Norm before_attention, before_mlp, query_norm, key_norm;
    Matrix query, key, value, output, gate, up, down; /* with a gate SwiGLU, and without one GELU */
    Size window, rotates;
    double scale;
} Block;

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
static void normalise_rows(const Model *model, Norm norm, const float *states, Rows *rows, const Matrix *next) {
#pragma omp for
    for (Size i = 0; i < rows->count; i++) {
        normalise(model, norm, states + i * model->width, model->width, rows->values + i * model->width);
        if (next->scales) round_row(rows, i, model->width);
    }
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

/* A load that straddles two cache lines costs double. */
static void *aligned(Size bytes) { return aligned_alloc(LINE, (bytes / LINE + 1) * LINE); }

static Rows new_rows(Size count, Size size) {
    Size small = count * padded(size) * sizeof(int16_t);
    return (Rows){aligned(count * size * sizeof(float)), aligned(small), aligned(count * sizeof(float)), count};
}

static int free_rows(Rows rows) {
    int whole = rows.values && rows.small && rows.scales;
    free(rows.values), free(rows.small), free(rows.scales);
    return whole;
}

typedef struct {
    const Sequence *sequence;
    Size index; /* in the sequence */
} Token;

/* Runs the sequences' tokens, in order, and stores their keys and values. `states` come in as embeddings. With
   `whole` they go out as the last block's output; without it, the pass ends at the last keys and values.
   `parents` has an entry for each token of a step. Returns 0 if memory ran out. */
int graftlm_blocks(
    const Model *model, const Sequence *sequences, Size sequence_count, float *states, const float *turns,
    const Size *parents, int whole, int most_threads
) {
    Heads h = model->heads;
    Size count = 0, most = 0, hidden = model->blocks->up.outputs;
    Size query_width = h.heads * h.head_width, key_width = h.key_heads * h.head_width, together = tokens_together(h);
    for (const Sequence *s = sequences; s < sequences + sequence_count; count += s++->count) {
        most = MAX(most, s->projected + position_of(s, s->count - 1) + 1);
        if (s->step >= 0) memcpy(s->parents + s->step * s->count, parents + count, s->count * sizeof *parents);
    }
    Rows rows = new_rows(count, MAX(hidden, MAX(model->width, query_width)));
    Token *tokens = malloc(count * sizeof *tokens);
    float *work = aligned(count * MAX(2 * hidden, query_width + 2 * key_width) * sizeof(float));
    float *spaces = aligned(most_threads * attention_space(h, most) * sizeof(float));
    int ready = tokens && work && spaces && rows.values && rows.small && rows.scales;
    for (Size s = 0, i = 0; ready && s < sequence_count; s++)
        for (Size index = 0; index < sequences[s].count; index++) tokens[i++] = (Token){sequences + s, index};

#pragma omp parallel num_threads(most_threads)
    for (Size layer = 0; ready && layer < model->layers; layer++) {
        int thread = omp_get_thread_num(), threads = omp_get_num_threads(), goes_on = whole || layer + 1 < model->layers;
        const Block *block = model->blocks + layer;
        float *queries = work, *keys = queries + count * query_width, *values = keys + count * key_width;
        normalise_rows(model, block->before_attention, states, &rows, &block->key);
        if (goes_on) multiply(&rows, &block->query, queries, 0, thread, threads);
        multiply(&rows, &block->key, keys, 0, thread, threads);
        multiply(&rows, &block->value, values, 0, thread, threads);
#pragma omp barrier
#pragma omp for
        for (Size i = 0; i < count; i++) {
            const Sequence *s = tokens[i].sequence;
            const float *turn = block->rotates ? turns + i * h.head_width : NULL;
            for (Size head = 0; goes_on && head < h.heads; head++)
                finish_head(model, block->query_norm, turn, block->scale, queries + i * query_width + head * h.head_width);
            for (Size head = 0; head < h.key_heads; head++) {
                Size from = i * key_width + head * h.head_width, to = slot_of(s, s->step, tokens[i].index) * h.head_width;
                finish_head(model, block->key_norm, turn, 1, keys + from);
                memcpy(slots(s, h, layer, 0, head) + to, keys + from, h.head_width * sizeof(float));
                memcpy(slots(s, h, layer, 1, head) + to, values + from, h.head_width * sizeof(float));
            }
        }
        if (!goes_on) break;
#pragma omp for schedule(dynamic) collapse(2)
        for (Size head = 0; head < h.key_heads; head++)
            for (Size i = 0; i < count; i++) {
                const Sequence *s = tokens[i].sequence;
                Size index = tokens[i].index, base = (i - index) * query_width;
                if (index % together == 0)
                    attend(s, h, layer, block->window, head, index, MIN(together, s->count - index), queries + base,
                           rows.values + base, spaces + thread * attention_space(h, most));
            }
        if (block->output.scales) {
#pragma omp for
            for (Size i = 0; i < count; i++) round_row(&rows, i, query_width);
        }
        multiply(&rows, &block->output, states, 1, thread, threads);
#pragma omp barrier
        float *up = work, *gate = block->gate.weights ? work + count * hidden : NULL;
        normalise_rows(model, block->before_mlp, states, &rows, &block->up);
        if (gate) multiply(&rows, &block->gate, gate, 0, thread, threads);
        multiply(&rows, &block->up, up, 0, thread, threads);
#pragma omp barrier
#pragma omp for
        for (Size i = 0; i < count; i++) {
            activate(gate ? gate + i * hidden : NULL, up + i * hidden, hidden, rows.values + i * hidden);
            if (block->down.scales) round_row(&rows, i, hidden);
        }
        multiply(&rows, &block->down, states, 1, thread, threads);
#pragma omp barrier
    }
    free(tokens), free(work), free(spaces);
    return free_rows(rows) && ready;
}

/* Turns the last block's outputs into log-probabilities [count, vocabulary]. Returns 0 if memory ran out. */
int graftlm_head(const Model *model, const float *states, Size count, float *out, int most_threads) {
    Rows rows = new_rows(count, model->width);
    Size size = model->head.outputs, whole = size / LANES * LANES;
    if (rows.values && rows.small && rows.scales) {
#pragma omp parallel num_threads(most_threads)
        {
            normalise_rows(model, model->last, states, &rows, &model->head);
            multiply(&rows, &model->head, out, 0, omp_get_thread_num(), omp_get_num_threads());
#pragma omp barrier
#pragma omp for
            for (Size i = 0; i < count; i++) {
                float *x = out + i * size;
                Floats most = splat(-INFINITY);
                memcpy(&most, x + whole, (size - whole) * sizeof *x);
                Floats rest = most;
                for (Size j = 0; j < whole; j += LANES) most = pick(AT(x + j) > most, AT(x + j), most);
                float top = greatest(most);
                double sum = total(exponential(rest - top));
                for (Size j = 0; j < whole; j += LANES) sum += total(exponential(AT(x + j) - top));
                float shift = log(sum);
                for (Size j = 0; j < size; j++) x[j] = x[j] - top - shift;
            }
        }
    }
    return free_rows(rows);
}
