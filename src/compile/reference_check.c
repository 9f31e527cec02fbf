/* Inputs live on the device alone, and the reference downloads each when it needs it. A round has
 * its own memory only for the inputs that differ from the first round's. */
#include "compile/reference_check.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "compile/image.h"
#include "compile/reference_inputs.h"
#include "ir/precision.h"
#include "ir/reference.h"

enum {
    /* Timing rotates through this many bytes of inputs, about ten times a GPU's L2. */
    ROTATED_BYTES = 1 << 29,
    FEWEST_SETS = 16,
    MOST_SETS = 128,
    /* A limit on that memory, which wins over FEWEST_SETS. */
    MOST_ROTATED_MIB = 4096,
    HOST_ROTATED_BYTES = 1 << 27,
    MOST_HOST_SETS = 4,
};

/* Two kernels that round as often differ by about this factor in their errors. */
static const double ERROR_SPREAD = 1.5;
/* A relative error above this is a wrong result, whatever the default kernels give. */
static const double WRONG_NORM = 0.1;

typedef struct {
    int64_t offset; /* In the tensor's image. */
    double value;
} expected_element;

/* An input or an output in one round. */
typedef struct {
    void *memory;     /* An input as it was drawn. Calls write to a copy of a state. */
    double *integers; /* Those of an integer input. */
    /* All of an output, or what is appended to a state. */
    expected_element *expected;
    int64_t expected_count;
    double *terms; /* Of an output that is an argmax. */
    double allowed_error;
} binding;

typedef struct {
    binding *bindings;
    bool drawn, answered;
} round_data;

struct reference_check {
    arena arena;
    const graph *graph;
    const mu_tensor *tensors;
    int count; /* Of inputs and outputs. */
    backend *backend;
    uint64_t seed;
    const draw_rule *rules;
    const node_precision *precisions;
    int *tensor_of;   /* By input node. */
    node_id *results; /* By tensor: the node that a call leaves in it, or 0. */
    round_data rounds[ROUND_COUNT];
    void **written; /* By tensor: the memory that calls leave their results in. */
    void **sets;    /* For timing: the addresses of each set, end to end. */
    int set_count;
    LIST(void *) allocations;
};

reference_check *reference_check_new(const graph *g, const mugraph *layouts, backend *b,
                                     uint64_t seed) {
    reference_check *r = xcalloc(1, sizeof *r);
    arena *a = &r->arena;
    *r = (reference_check){.graph = g,
                           .tensors = layouts->tensors.at,
                           .count = mugraph_outer_count(layouts),
                           .backend = b,
                           .seed = seed};
    r->rules = draw_rules(g, a);
    r->precisions = precision_infer(g, a);
    r->tensor_of = ARENA_NEW(a, int, g->nodes.count);
    r->results = ARENA_NEW(a, node_id, r->count);
    r->written = ARENA_NEW(a, void *, r->count);
    for (int t = 0; t < r->count; t++) {
        if (r->tensors[t].layout.role == ROLE_OUTPUT) {
            r->results[t] = r->tensors[t].node;
        } else {
            r->tensor_of[r->tensors[t].node] = t;
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_APPEND) {
            r->results[r->tensor_of[graph_node(g, id)->args[0]]] = id;
        }
    }
    for (int round = 0; round < ROUND_COUNT; round++) {
        r->rounds[round].bindings = ARENA_NEW(a, binding, r->count);
    }
    return r;
}

void reference_check_free(reference_check *r) {
    if (!r) {
        return;
    }
    for (int i = 0; i < r->allocations.count; i++) {
        r->backend->calls->release(r->backend, r->allocations.at[i]);
    }
    for (int round = 0; round < ROUND_COUNT; round++) {
        for (int t = 0; t < r->count; t++) {
            free(r->rounds[round].bindings[t].integers);
            free(r->rounds[round].bindings[t].expected);
            free(r->rounds[round].bindings[t].terms);
        }
    }
    arena_free(&r->arena);
    free(r);
}

static bool is_output(const reference_check *r, int t) {
    return r->tensors[t].layout.role == ROLE_OUTPUT;
}

static bool differs(const reference_check *r, check_round round, int t) {
    return !is_output(r, t) && draw_differs(&r->rules[r->tensors[t].node], round);
}

static bool is_played(const reference_check *r, check_round round) {
    bool played = round == ROUND_PLAIN;
    for (int t = 0; t < r->count; t++) {
        played |= differs(r, round, t);
    }
    return played;
}

static const binding *drawn_input(const reference_check *r, check_round round, int t) {
    return &r->rounds[differs(r, round, t) ? round : ROUND_PLAIN].bindings[t];
}

/* The tensor's page table, or NULL. All rounds use that of ROUND_PLAIN, which is drawn before the
 * state. */
static const double *pages_of(const reference_check *r, int t) {
    if (!r->tensors[t].layout.page_length) {
        return NULL;
    }
    node_id table = graph_node(r->graph, r->tensors[t].node)->page_table;
    return r->rounds[ROUND_PLAIN].bindings[r->tensor_of[table]].integers;
}

/* Zeroed. Replaces what `*memory` held, which a failed attempt may have left. */
static fata_status host_memory(const reference_check *r, int t, int64_t bytes, void **memory,
                               fata_error *err) {
    free(*memory);
    *memory = calloc((size_t)MAX(bytes, 1), 1);
    if (!*memory) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %" PRId64 " bytes of %s", bytes,
                    r->tensors[t].name);
    }
    return FATA_OK;
}

/* Allocates `*memory` unless it is there. */
static fata_status device_memory(reference_check *r, int t, void **memory, fata_error *err) {
    if (!*memory) {
        void *fresh;
        int64_t bytes = image_bytes(&r->tensors[t].layout);
        TRY(r->backend->calls->allocate(r->backend, bytes, &fresh, err));
        LIST_PUSH(&r->arena, r->allocations, fresh);
        *memory = fresh;
    }
    return FATA_OK;
}

/* The caller frees the image, after a failure too. */
static fata_status download(const reference_check *r, int t, const void *memory, void **image,
                            fata_error *err) {
    int64_t bytes = image_bytes(&r->tensors[t].layout);
    TRY(host_memory(r, t, bytes, image, err));
    return r->backend->calls->download(r->backend, *image, memory, bytes, err);
}

static uint64_t seed_of(const reference_check *r, int t) {
    return random_bits(r->seed, (unsigned)t);
}

/* Reals without gaps between them are drawn on the device. */
static fata_status fill_input(const reference_check *r, check_round round, int t, void *memory,
                              fata_error *err) {
    const tensor_layout *layout = &r->tensors[t].layout;
    const double *integers = r->rounds[round].bindings[t].integers;
    int64_t count = shape_elements(&layout->shape);
    int64_t bytes = image_bytes(layout);
    random_fill fill = draw_reals(&r->rules[r->tensors[t].node], round, seed_of(r, t), layout->type,
                                  &layout->shape);
    if (!integers && bytes == count * dtype_table[layout->type].bytes) {
        return r->backend->calls->randomize(r->backend, memory, &fill, err);
    }
    void *image = NULL;
    TRY(host_memory(r, t, bytes, &image, err));
    const double *pages = pages_of(r, t);
    for (int64_t i = 0; i < count; i++) {
        dtype_store(layout->type, image, image_offset(layout, pages, i),
                    integers ? integers[i] : random_fill_value(&fill, 0, i));
    }
    fata_status status = r->backend->calls->upload(r->backend, memory, image, bytes, err);
    free(image);
    return status;
}

static fata_status draw_round(reference_check *r, check_round round, fata_error *err) {
    for (int t = 0; t < r->count && !r->rounds[round].drawn; t++) {
        binding *b = &r->rounds[round].bindings[t];
        if (is_output(r, t) || b != drawn_input(r, round, t)) {
            continue;
        }
        if (dtype_is_integer(r->tensors[t].layout.type)) {
            int64_t count = shape_elements(&r->tensors[t].layout.shape);
            TRY(host_memory(r, t, count * (int64_t)sizeof(double), (void **)&b->integers, err));
            draw_integers(&r->rules[r->tensors[t].node], round, seed_of(r, t), count, b->integers);
        }
        TRY(device_memory(r, t, &b->memory, err));
        TRY(fill_input(r, round, t, b->memory, err));
    }
    r->rounds[round].drawn = true;
    return FATA_OK;
}

typedef struct {
    const reference_check *reference_check;
    check_round round;
} input_source;

static fata_status read_input(void *user, node_id input, double *values, fata_error *err) {
    const input_source *source = user;
    const reference_check *r = source->reference_check;
    int t = r->tensor_of[input];
    void *image = NULL;
    fata_status status = download(r, t, drawn_input(r, source->round, t)->memory, &image, err);
    if (status == FATA_OK) {
        image_read(&r->tensors[t].layout, pages_of(r, t), image, values);
    }
    free(image);
    return status;
}

/* The node whose values are needed to judge a result: a state's old version, or an argmax's terms.
 * 0 for other results. */
static node_id companion_of(const graph *g, node_id result, tensor_role role) {
    const node *n = graph_node(g, result);
    return role == ROLE_STATE || n->op == OP_ARGMAX ? n->args[0] : 0;
}

static fata_status keep_result(reference_check *r, int t, double *const *values, binding *b,
                               fata_error *err) {
    const tensor_layout *layout = &r->tensors[t].layout;
    node_id companion = companion_of(r->graph, r->results[t], layout->role);
    const double *after = values[r->results[t]];
    const double *before = is_output(r, t) ? NULL : values[companion];
    int64_t count = shape_elements(&layout->shape);
    int64_t changed = 0;
    for (int64_t i = 0; i < count; i++) {
        changed += !before || before[i] != after[i];
    }
    TRY(host_memory(r, t, changed * (int64_t)sizeof *b->expected, (void **)&b->expected, err));
    b->expected_count = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!before || before[i] != after[i]) {
            int64_t offset = image_offset(layout, pages_of(r, t), i);
            b->expected[b->expected_count++] = (expected_element){offset, after[i]};
        }
    }
    if (companion && is_output(r, t)) {
        const shape *s = &graph_node(r->graph, companion)->shape;
        int64_t bytes = shape_elements(s) * (int64_t)sizeof(double);
        TRY(host_memory(r, t, bytes, (void **)&b->terms, err));
        memcpy(b->terms, values[companion], (size_t)bytes);
    }
    return FATA_OK;
}

static bool fits(dtype type, double value) {
    return isfinite(dtype_round(dtype_is_integer(type) ? DTYPE_F32 : type, value));
}

typedef struct {
    double squares, error_squares;
    int64_t spoilt;
} error_sum;

/* Skips an element whose reference value overflows the type. */
static void add_error(error_sum *sum, dtype type, double found, double expected) {
    if (!fits(type, expected)) {
        return;
    }
    if (isfinite(found)) {
        sum->squares += expected * expected;
        sum->error_squares += (found - expected) * (found - expected);
    } else {
        sum->spoilt++;
    }
}

static double error_norm(const error_sum *sum) {
    return sum->error_squares > 0 ? sqrt(sum->error_squares / sum->squares) : 0;
}

static double allowed_error(const reference_check *r, int t, double *const *exact,
                            double *const *eager) {
    const node *result = graph_node(r->graph, r->results[t]);
    node_id id = result->op == OP_ARGMAX ? result->args[0] : r->results[t];
    const double *before = is_output(r, t) ? NULL : exact[result->args[0]];
    error_sum sum = {0};
    for (int64_t i = 0; i < shape_elements(&graph_node(r->graph, id)->shape); i++) {
        if (!before || before[i] != exact[id][i]) {
            add_error(&sum, graph_node(r->graph, id)->type, eager[id][i], exact[id][i]);
        }
    }
    /* An f32 that is computed from 16-bit values gets the 16-bit tolerance. */
    dtype type = r->precisions[id].type;
    if (!dtype_is_half(type) && error_norm(&sum) > precision_allowed_error(DTYPE_F32, 0)) {
        type = precision_coarsest(r->graph, r->precisions);
    }
    return precision_allowed_error(type, error_norm(&sum));
}

static fata_status answer_round(reference_check *r, check_round round, fata_error *err) {
    const graph *g = r->graph;
    bool *wanted = xcalloc((size_t)g->nodes.count, sizeof *wanted);
    double **exact = xcalloc(2 * (size_t)g->nodes.count, sizeof *exact);
    double **eager = exact + g->nodes.count;
    for (int t = 0; t < r->count; t++) {
        wanted[r->results[t]] = true;
        wanted[companion_of(g, r->results[t], r->tensors[t].layout.role)] = true;
    }
    fata_status status;
    reference_query query = {wanted, read_input, &(input_source){r, round}, false};
    TRY_OR_DONE(reference_answer(g, &query, exact, err));
    query.eager = true;
    TRY_OR_DONE(reference_answer(g, &query, eager, err));
    for (int t = 0; t < r->count; t++) {
        binding *b = &r->rounds[round].bindings[t];
        if (r->results[t]) {
            TRY_OR_DONE(keep_result(r, t, exact, b, err));
            b->allowed_error = allowed_error(r, t, exact, eager);
        }
    }
    r->rounds[round].answered = true;
done:
    for (int i = 0; i < 2 * g->nodes.count; i++) {
        free(exact[i]);
    }
    free(exact);
    free(wanted);
    return status;
}

/* What a result's memory holds before a call: poison, or the state as it was drawn. */
static fata_status initial_image(const reference_check *r, check_round round, int t, void **image,
                                 fata_error *err) {
    if (!is_output(r, t)) {
        return download(r, t, drawn_input(r, round, t)->memory, image, err);
    }
    int64_t bytes = image_bytes(&r->tensors[t].layout);
    TRY(host_memory(r, t, bytes, image, err));
    memset(*image, IMAGE_POISON, (size_t)bytes);
    return FATA_OK;
}

/* The term at `place` among those of an argmax's element `flat`, or NaN if there is none. */
static double term_at(const graph *g, const node *argmax, const double *terms, int64_t flat,
                      double place) {
    const shape *s = &graph_node(g, argmax->args[0])->shape;
    int64_t extent = s->dims[argmax->axis];
    int64_t stride = layout_row_major(ROLE_INPUT, DTYPE_F32, *s).strides[argmax->axis];
    if (place < 0 || place >= (double)extent) {
        return NAN;
    }
    return terms[(flat / stride * extent + (int64_t)place) * stride + flat % stride];
}

/* Also restores the initial bytes in `found` wherever a write is expected. Any difference that
 * remains is a stray write. */
static void add_result_error(const reference_check *r, int t, const binding *b, const char *initial,
                             char *found, check_error *worst) {
    const tensor_layout *layout = &r->tensors[t].layout;
    const node *n = graph_node(r->graph, r->results[t]);
    int bytes = dtype_table[layout->type].bytes;
    error_sum sum = {0};
    for (int64_t i = 0; i < b->expected_count; i++) {
        int64_t offset = b->expected[i].offset;
        double expected = b->expected[i].value;
        double value = dtype_load(layout->type, found, offset);
        memcpy(found + offset * bytes, initial + offset * bytes, (size_t)bytes);
        if (b->terms) {
            expected = term_at(r->graph, n, b->terms, i, expected);
            value = term_at(r->graph, n, b->terms, i, value);
        }
        add_error(&sum, layout->type, value, expected);
    }
    bool strays = memcmp(found, initial, (size_t)image_bytes(layout)) != 0;
    worst->norm = fmax(worst->norm, error_norm(&sum));
    worst->excess = fmax(worst->excess, error_norm(&sum) / b->allowed_error);
    worst->spoilt = strays || worst->spoilt == INT64_MAX ? INT64_MAX : worst->spoilt + sum.spoilt;
}

static fata_status play_round(reference_check *r, check_round round, program *p, check_error *error,
                              fata_error *err) {
    const backend_calls *calls = r->backend->calls;
    void **addresses = xcalloc((size_t)r->count, sizeof *addresses);
    void **initial = xcalloc((size_t)r->count, sizeof *initial);
    void *found = NULL;
    fata_status status;
    for (int t = 0; t < r->count; t++) {
        if (r->results[t]) {
            TRY_OR_DONE(device_memory(r, t, &r->written[t], err));
            TRY_OR_DONE(initial_image(r, round, t, &initial[t], err));
            TRY_OR_DONE(calls->upload(r->backend, r->written[t], initial[t],
                                      image_bytes(&r->tensors[t].layout), err));
        }
        addresses[t] = r->results[t] ? r->written[t] : drawn_input(r, round, t)->memory;
    }
    TRY_OR_DONE(calls->call(p, addresses, NULL, err));
    TRY_OR_DONE(calls->wait(p, NULL, err));
    for (int t = 0; t < r->count; t++) {
        if (initial[t]) {
            TRY_OR_DONE(download(r, t, r->written[t], &found, err));
            const binding *b = &r->rounds[round].bindings[t];
            add_result_error(r, t, b, initial[t], found, error);
        }
    }
done:
    for (int t = 0; t < r->count; t++) {
        free(initial[t]);
    }
    free(found);
    free(initial);
    free(addresses);
    return status;
}

fata_status reference_check_run(reference_check *r, program *p, check_error errors[ROUND_COUNT],
                                fata_error *err) {
    for (check_round round = 0; round < ROUND_COUNT; round++) {
        errors[round] = (check_error){0};
        if (!is_played(r, round)) {
            continue;
        }
        TRY(draw_round(r, round, err));
        if (!r->rounds[round].answered) {
            TRY(answer_round(r, round, err));
        }
        TRY(play_round(r, round, p, &errors[round], err));
    }
    return FATA_OK;
}

bool reference_check_accepts(check_error own, check_error of_default) {
    /* Where the default overflows, so does eager PyTorch, and neither gives an error to go by. */
    if (own.spoilt < of_default.spoilt) {
        return own.norm <= WRONG_NORM;
    }
    return own.spoilt == of_default.spoilt &&
           own.excess <= fmax(1, ERROR_SPREAD * of_default.excess);
}

static int count_sets(const reference_check *r) {
    int64_t bytes = 0;
    for (int t = 0; t < r->count; t++) {
        bytes += is_output(r, t) ? 0 : image_bytes(&r->tensors[t].layout);
    }
    bytes = MAX(bytes, 1);
    /* A back end without a ring is the CPU, whose sets take host memory. */
    if (!r->backend->target.plan_loads) {
        return (int)MAX(1, MIN(MOST_HOST_SETS, HOST_ROTATED_BYTES / bytes));
    }
    int64_t sets = MAX(FEWEST_SETS, MIN(MOST_SETS, ROTATED_BYTES / bytes));
    return (int)MAX(1, MIN(sets, ((int64_t)MOST_ROTATED_MIB << 20) / bytes));
}

/* The first set is the plain round's inputs, except for those that a call writes. */
static fata_status make_sets(reference_check *r, fata_error *err) {
    int sets = count_sets(r);
    r->sets = r->sets ? r->sets : ARENA_NEW(&r->arena, void *, sets * r->count);
    TRY(draw_round(r, ROUND_PLAIN, err));
    for (int i = 0; i < sets * r->count; i++) {
        int t = i % r->count;
        if (i < r->count && !r->results[t]) {
            r->sets[i] = drawn_input(r, ROUND_PLAIN, t)->memory;
            continue;
        }
        TRY(device_memory(r, t, &r->sets[i], err));
        if (!is_output(r, t)) {
            TRY(fill_input(r, ROUND_PLAIN, t, r->sets[i], err));
        }
    }
    r->set_count = sets;
    return FATA_OK;
}

fata_status reference_check_time(reference_check *r, program *p, double *ns, fata_error *err) {
    if (!r->set_count) {
        TRY(make_sets(r, err));
    }
    return r->backend->calls->time_calls(p, r->sets, r->set_count, ns, err);
}
