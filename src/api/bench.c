/* fata_bench: times decoding over a KV cache of random values, and counts the bytes that a step
 * must read. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "api/arguments.h"
#include "base/util.h"
#include "engine/measure.h"
#include "engine/rank_commands.h"
#include "engine/runner.h"
#include "engine/sampling/params.h"

enum { DEFAULT_CONTEXT = 512, GPU_STEPS = FATA_BENCH_MARGIN, CPU_STEPS = 32 };

static int context_of(const fata_benchmark *b, int row) {
    double growth = b->longest_context ? (double)b->longest_context / b->context : 1;
    return (int)lround(b->context * pow(growth, b->batch > 1 ? (double)row / (b->batch - 1) : 0));
}

/* The sum of the contexts, each cut to `most`. */
static int64_t total_context(const fata_benchmark *b, int64_t most) {
    int64_t total = 0;
    for (int row = 0; row < b->batch; row++) {
        total += MIN(context_of(b, row), most);
    }
    return total;
}

static fata_status time_first_token(fata_model *m, fata_benchmark *b, fata_error *err) {
    int32_t *prompt = calloc((size_t)b->prompt_tokens, sizeof *prompt);
    if (!prompt) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a prompt of %d tokens", b->prompt_tokens);
    }
    for (int i = 0; i < b->prompt_tokens; i++) {
        prompt[i] = engine_some_token(m, i);
    }
    fata_request request = {.size = sizeof request,
                            .prompt = prompt,
                            .prompt_count = (size_t)b->prompt_tokens,
                            .max_tokens = 1,
                            .sampling = b->sampling};
    fata_status status = FATA_OK;
    double times[TIMED_RUNS + 1];
    for (int run = 0; run <= TIMED_RUNS; run++) {
        prefix_cache_clear(&m->kv.prefixes);
        TRY_OR_DONE(fata_generate(m, &(fata_request *){&request}, 1, err));
        times[run] = request.prompt_ms;
    }
    b->first_token_ms = engine_median_time(times);
done:
    free(prompt);
    return status;
}

static fata_status time_decoding(fata_model *m, fata_benchmark *b, int half, fata_error *err) {
    const bucket *decoding;
    int firsts[FATA_MAX_BATCH];
    sampling_params c;
    fata_status status;
    TRY_OR_DONE(sampling_params_open(m, &(fata_request){.sampling = b->sampling}, &c, err));
    for (int row = 0; row < b->batch; row++) {
        firsts[row] = context_of(b, row) - half;
        TRY_OR_DONE(sampling_params_send(m, &c, row, &(token_history){0}, err));
    }
    TRY_OR_DONE(sampling_flush(&m->sampling, err));
    TRY_OR_DONE(engine_bucket(m, b->batch, &decoding, err));
    prefix_cache_clear(&m->kv.prefixes);
    TRY_OR_DONE(rank_commands_send(m, &(rank_command){.kind = COMMAND_RANDOMIZE_KV}, NULL, err));
    TRY_OR_DONE(tensors_randomize_kv(&m->tensors, err));
    status = engine_time_steps(m, decoding, b->batch, firsts, 2 * half, c.source, &b->step_ms, err);
done:
    sampling_params_close(&c);
    return status;
}

/* The share of a gathered weight that a step reads. Each request reads one row of an embedding. Of
 * a stack of experts, a step reads those that any request picks, which is estimated as if each
 * picked at random. */
static double gathered_share(const graph *g, const node *gather, int batch) {
    const shape *whole = &graph_node(g, gather->args[0])->shape;
    double own = (double)shape_elements(&graph_node(g, gather->args[1])->shape) /
                 (double)whole->dims[gather->axis];
    return whole->rank == 3 ? 1 - pow(1 - own, batch) : own * batch;
}

static double count_step_bytes(const fata_model *m, const fata_benchmark *b) {
    const graph *g = m->buckets[0].step.graph;
    double *shares = xcalloc((size_t)g->nodes.count, sizeof *shares);
    double total = 0;
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            double share = n->op == OP_GATHER && i == 0 ? gathered_share(g, n, b->batch) : 1;
            shares[n->args[i]] = MAX(shares[n->args[i]], share);
        }
        if (n->op != OP_INPUT) {
            continue;
        }
        double bytes = (double)shape_elements(&n->shape) * dtype_table[n->type].bytes;
        if (n->role == ROLE_WEIGHT) {
            bytes = tensors_streamed_bytes(&m->tensors,
                                           mugraph_find_tensor(m->tensors.mugraph, n->name));
            total += round(bytes * shares[id]);
        } else if (n->role == ROLE_STATE) {
            total += bytes / (double)(n->shape.dims[0] * n->shape.dims[1]) *
                     (double)total_context(b, n->window ? n->window : INT32_MAX);
        }
    }
    free(shares);
    return total;
}

static fata_status check_sizes(const fata_model *m, const fata_benchmark *b, int half,
                               fata_error *err) {
    if (b->batch < 1 || b->batch > m->info.max_batch) {
        return FAIL(err, FATA_INVALID, "the batch is %d, expected 1 to %d", b->batch,
                    m->info.max_batch);
    }
    if (b->context < 1) {
        return FAIL(err, FATA_INVALID, "the context is %d, expected 1 or more", b->context);
    }
    if (b->longest_context && b->longest_context < b->context) {
        return FAIL(err, FATA_INVALID, "the longest context is %d, but the shortest is %d",
                    b->longest_context, b->context);
    }
    if (b->prompt_tokens < 0 || b->prompt_tokens >= m->info.context) {
        return FAIL(err, FATA_INVALID,
                    "the prompt has %d tokens, but the context holds %d, the reply included",
                    b->prompt_tokens, m->info.context);
    }
    int longest = context_of(b, b->batch - 1);
    int64_t length = (int64_t)longest + half;
    if (length > m->info.context) {
        return FAIL(err, FATA_INVALID,
                    "the steps around %d reach %" PRId64 " tokens, but the context holds %d",
                    longest, length, m->info.context);
    }
    int64_t total = total_context(b, INT32_MAX) + (int64_t)half * b->batch;
    if (total > m->kv_tokens) {
        return FAIL(err, FATA_INVALID,
                    "the batch reaches %" PRId64 " tokens, but the KV cache holds %" PRId64, total,
                    m->kv_tokens);
    }
    return FATA_OK;
}

fata_status fata_bench(fata_model *model, fata_benchmark *benchmark, fata_error *err) {
    REQUIRE(model);
    REQUIRE(benchmark);
    fata_benchmark b;
    TRY(sized_read(&b, sizeof b, benchmark, "fata_benchmark", err));
    b.batch = b.batch ? b.batch : 1;
    b.context = b.context ? b.context : DEFAULT_CONTEXT;
    b.first_token_ms = 0;
    static const fata_sampling greedy = {.size = sizeof greedy};
    const fata_sampling *given = b.sampling;
    b.sampling = given ? given : &greedy;
    int half = MIN((model->device.on_gpu ? GPU_STEPS : CPU_STEPS) / 2, b.context);
    TRY(check_sizes(model, &b, half, err));
    TRY(check_idle(model, __func__, err));

    /* Decoding comes second, so that a profile shows it. */
    if (b.prompt_tokens) {
        TRY(time_first_token(model, &b, err));
        /* Another thread may have submitted meanwhile. */
        TRY(check_idle(model, __func__, err));
    }
    TRY(time_decoding(model, &b, half, err));
    TRY(model->backend->calls->read_bandwidth(model->backend, &b.read_bytes_per_second, err));
    b.step_bytes = count_step_bytes(model, &b);
    b.sampling = given;
    sized_write(benchmark, &b, sizeof b);
    return FATA_OK;
}
