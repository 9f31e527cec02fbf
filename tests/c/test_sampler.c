/* The sampler against one that sorts, in float64. On the CPU or, given the argument "cuda", on a
 * GPU or the emulator. test_sampling.py checks the distributions. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "compile/compile.h"
#include "engine/device.h"
#include "engine/sampling/sampling.h"
#include "gpu.h"

enum { IDS = 2503, PROMPT = 40, STEPS = 3, MOST_TOKENS = PROMPT + 64 };
enum { REQUESTS = MOST_STEP_OUTPUTS, CASE_COUNT = 16 };
enum { TABLE, LOGITS, NEXT, TENSORS };

static const sampler_settings CASES[CASE_COUNT] = {
    {.temperature = 1, .top_p = 1},
    {.temperature = 0.7F, .top_p = 0.9F, .scores = 1},
    {.temperature = 3, .top_p = 0.01F},
    {.temperature = 2, .top_p = 1, .top_k = 1},
    {.temperature = 9, .top_p = 1, .top_k = 2},
    {.temperature = 50, .top_p = 0.5F, .top_k = 20, .scores = 1, .tops = 1},
    {.temperature = 50, .top_p = 1, .top_k = IDS - 300},
    {.temperature = 4, .top_p = 0.8F, .top_k = 50, .min_p = 0.5F},
    {.temperature = 1e-30F, .top_p = 1, .min_p = 1},
    {.repetition = 1, .presence = 2, .frequency = 1, .top_p = 1},
    {.temperature = 0.2F, .top_p = 0.9F, .top_k = 9, .repetition = 1.5F},
    {.repetition = 1.1F, .frequency = 9, .scores = 1, .tops = SAMPLER_TOPS},
    {.temperature = 9, .top_p = 1, .top_k = 4, .scores = 1, .tops = 5},
    {.temperature = 1, .top_p = 0.3F, .top_k = IDS + 1},
    {.temperature = 5, .top_p = 1, .min_p = 0.3F, .masked = 1},
    {.temperature = 1, .top_p = 0.95F, .top_k = 40},
};
enum { PENALIZED = 11, TIED = 12, MASKED = 14 };

static const char *device_name = "cpu";
static bool is_wide; /* The step is the device's widest, and else has a row for each case. */

typedef struct {
    arena arena;
    opened_device device;
    void *addresses[TENSORS];
    sampling sampling;
    plan plan;
    program *program;
    float logits[REQUESTS][IDS];
    int32_t history[REQUESTS][MOST_TOKENS];
    int lengths[REQUESTS];
    int rows;
    step_state step; /* Follows the device's. */
} fixture;

static float bias_of(int token) {
    return token % 7 == 0 ? -INFINITY : (float)(token % 3);
}

static bool adjusts(int request) {
    return CASES[request % CASE_COUNT].repetition > 0;
}

static bool allows(int length, int token) {
    return (token + length) % 3 == 0;
}

static void post_mask(const fixture *f, int request) {
    uint32_t allowed[IDS / 32 + 1] = {0};
    for (int token = 0; token < IDS; token++) {
        allowed[token / 32] |= (uint32_t)allows(f->lengths[request], token) << token % 32;
    }
    sampling_post_mask(&f->sampling, request, f->lengths[request] - 1, allowed);
}

static void set_request(fixture *f, int request) {
    sampler_settings settings = CASES[request % CASE_COUNT];
    settings.seed = (unsigned)request;
    for (int i = 0; i < IDS; i++) {
        double value = 3 * random_normal((unsigned)request, (unsigned)i);
        f->logits[request][i] = (float)(request == TIED ? round(value / 2) : value);
    }
    for (; f->lengths[request] < PROMPT; f->lengths[request]++) {
        f->history[request][f->lengths[request]] = f->lengths[request] * 61 % IDS;
    }
    sampler_entry *entries =
        sampling_prepare_entries(&f->sampling, f->history[request], PROMPT, PROMPT);
    for (int i = 0; i < IDS; i++) {
        entries[i].bias = bias_of(i);
    }
    fata_error err;
    assert_ok(sampling_set(&f->sampling, request, settings, adjusts(request), &err), &err);
    assert_ok(sampling_flush(&f->sampling, &err), &err);
    post_mask(f, request);
}

static int set_up(void **state) {
    fixture *f = *state = xcalloc(1, sizeof *f);
    fata_error err;
    assert_ok(device_open(device_name, 2, &f->device, &err), &err);
    backend *b = f->device.backend;
    f->rows = CASE_COUNT;
    for (const step_shape *s = b->target.buckets; is_wide && s->rows; s++) {
        f->rows = MAX(f->rows, s->outputs);
    }
    graph *g = graph_new(&f->arena);
    node_id logits = graph_input(g, ROLE_WEIGHT, "table", DTYPE_F32, SHAPE(REQUESTS, IDS));
    logits = graph_gather(g, logits, 0, graph_step_input(g, STEP_REQUEST, f->rows));
    graph_mark_output(g, logits, "logits");
    graph_mark_output(g, graph_reduce(g, OP_ARGMAX, logits, -1), "next");
    compile_target target = target_for_bucket(b->target, decode_shape(f->rows));
    assert_ok(compile_graph(g, &target, COMPILE_UNVERIFIED, &f->arena, &f->plan, &err), &err);
    for (int i = 0; i < TENSORS; i++) {
        assert_ok(b->calls->allocate(b, sizeof f->logits, &f->addresses[i], &err), &err);
    }
    assert_ok(sampling_open(b, f->addresses[LOGITS], IDS, REQUESTS, &f->sampling, &err), &err);
    for (int request = 0; request < f->rows; request++) {
        set_request(f, request);
    }
    assert_ok(b->calls->upload(b, f->addresses[TABLE], f->logits, sizeof f->logits, &err), &err);
    void *bound[] = {f->addresses[TABLE], NULL, f->addresses[LOGITS], f->addresses[NEXT]};
    program_options options = {.next_tokens = COUNT_OF(bound) - 1, .sampler = f->sampling.memory};
    assert_ok(b->calls->load(b, &f->plan, bound, &options, &f->program, &err), &err);
    return 0;
}

static int tear_down(void **state) {
    fixture *f = *state;
    backend *b = f->device.backend;
    b->calls->unload(f->program);
    sampling_close(&f->sampling);
    for (int i = 0; i < TENSORS; i++) {
        b->calls->release(b, f->addresses[i]);
    }
    b->calls->close(b);
    arena_free(&f->arena);
    free(f);
    return 0;
}

typedef struct {
    double score;
    int token;
} candidate;

static int best_first(const void *a, const void *b) {
    const candidate *x = a;
    const candidate *y = b;
    return x->score != y->score ? (x->score < y->score ? 1 : -1) : x->token - y->token;
}

static void sort_scores(const fixture *f, int request, bool draws, candidate *all) {
    const sampler_settings *s = &CASES[request % CASE_COUNT];
    bool adjusted = draws && adjusts(request);
    for (int token = 0; token < IDS; token++) {
        double score = f->logits[request][token] + (adjusted ? bias_of(token) : 0);
        score = draws && s->masked && !allows(f->lengths[request], token) ? -INFINITY : score;
        int seen = 0;
        int replied = 0;
        for (int i = 0; i < f->lengths[request] && adjusted; i++) {
            seen += f->history[request][i] == token;
            replied += f->history[request][i] == token && i >= PROMPT;
        }
        score *= !seen ? 1 : score > 0 ? 1 / s->repetition : s->repetition;
        score -= replied ? s->presence + (double)s->frequency * replied : 0;
        all[token] = (candidate){score, token};
    }
    qsort(all, IDS, sizeof *all, best_first);
}

static int expected_token(const fixture *f, int request, int position) {
    const sampler_settings *s = &CASES[request % CASE_COUNT];
    candidate all[IDS];
    sort_scores(f, request, true, all);
    double weights[IDS];
    double total = 0;
    int kept = 0;
    for (; s->temperature > 0 && kept < IDS; kept++) {
        if (s->top_k && kept >= s->top_k && all[kept].score < all[kept - 1].score) {
            break;
        }
        total += weights[kept] = exp((all[kept].score - all[0].score) / s->temperature);
    }
    uint64_t key = random_bits(random_bits(0, (unsigned)request), (unsigned)position);
    candidate winner = {0, all[0].token};
    double above = 0;
    for (int i = 0; i < kept && weights[i] >= s->min_p; i++) {
        if (above >= s->top_p * total && all[i].score < all[i - 1].score) {
            break;
        }
        double uniform = ldexp((double)random_bits(key, (unsigned)all[i].token), -64);
        double speed = weights[i] / -log1p(-uniform);
        winner = speed > winner.score ? (candidate){speed, all[i].token} : winner;
        above += weights[i];
    }
    return winner.token;
}

static void check_scores(const fixture *f, int request, int token, const token_scores *scores) {
    candidate all[IDS];
    sort_scores(f, request, false, all);
    double total = 0;
    for (int i = 0; i < IDS; i++) {
        total += exp(all[i].score);
    }
    assert_true(fabs(scores->logprob - (f->logits[request][token] - log(total))) < 1e-5);
    for (int i = 0; i < CASES[request % CASE_COUNT].tops; i++) {
        assert_int_equal(scores->top_tokens[i], all[i].token);
        assert_true(fabs(scores->top_logprobs[i] - (all[i].score - log(total))) < 1e-5);
    }
}

/* A row counts if its token is the last that its request has produced. */
static bool check_step(void *user, const int *tokens, const token_scores *scores) {
    fixture *f = user;
    const step_state given = f->step;
    for (int row = 0; row < given.rows; row++) {
        int request = given.fields[STEP_REQUEST][row];
        int position = given.fields[STEP_POSITION][row];
        step_advance(&f->step, row, tokens[row]);
        if (given.source[row] == STEP_ARGMAX || tokens[row] == STEP_DEFERRED ||
            position != f->lengths[request] - 1 ||
            f->history[request][position] != given.fields[STEP_TOKEN][row]) {
            continue;
        }
        bool draws = given.source[row] == STEP_SAMPLED;
        assert_int_equal(tokens[row],
                         draws ? expected_token(f, request, position) : given.source[row]);
        if (CASES[request % CASE_COUNT].scores) {
            check_scores(f, request, tokens[row], &scores[row]);
        }
        f->history[request][f->lengths[request]] = tokens[row];
        f->lengths[request] += draws;
        post_mask(f, request);
    }
    return true;
}

static void add_row(fixture *f, int request, int steps) {
    int position = f->lengths[request] - 1;
    step_add_row(&f->step, request, position, f->history[request][position]);
    step_add_output(&f->step, steps, STEP_SAMPLED, false);
}

static void run(fixture *f) {
    while (step_most_remaining(&f->step) > 0) {
        step_state state = f->step;
        state.steps_left = step_most_remaining(&state);
        fata_error err;
        assert_ok(f->device.backend->calls->run(f->program, &state, check_step, f, &err), &err);
    }
}

static void rows_draw_alike_in_any_team(void **state) {
    fixture *f = *state;
    for (int together = f->rows; together > 0; together = MIN(together / 4, 4)) {
        for (int first = 0; first < CASE_COUNT; first += together) {
            step_clear(&f->step);
            for (int row = 0; row < together; row++) {
                add_row(f, first + row, together == f->rows ? STEPS : 1);
            }
            run(f);
        }
    }
    assert_int_equal(f->lengths[f->rows - 1], PROMPT + STEPS + (f->rows > CASE_COUNT ? 0 : 2));
    assert_int_equal(f->lengths[MASKED], PROMPT + STEPS + 2);
}

static void only_accepted_drafts_are_counted(void **state) {
    fixture *f = *state;
    int length = f->lengths[PENALIZED];
    step_clear(&f->step);
    for (int row = 0; row < 4; row++) {
        add_row(f, PENALIZED, 1);
        int next = row == 2 ? 0 : expected_token(f, PENALIZED, length + row - 1);
        f->history[PENALIZED][f->lengths[PENALIZED]++] = next;
    }
    f->lengths[PENALIZED] = length;
    run(f);
    assert_int_equal(f->lengths[PENALIZED], length + 3);
    step_clear(&f->step);
    add_row(f, PENALIZED, STEPS);
    run(f);
    assert_int_equal(f->lengths[PENALIZED], length + 3 + STEPS);
}

static void a_given_token_is_scored(void **state) {
    fixture *f = *state;
    step_clear(&f->step);
    add_row(f, PENALIZED, 1);
    f->step.source[0] = 14;
    run(f);
    assert_int_equal(f->history[PENALIZED][f->lengths[PENALIZED]], 14);
}

int main(int argc, char **argv) {
    device_name = argc > 1 ? argv[1] : device_name;
    if (argc > 1 && gpu_failure_status() != 1) {
        return gpu_failure_status();
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_draw_alike_in_any_team),
        cmocka_unit_test(only_accepted_drafts_are_counted),
        cmocka_unit_test(a_given_token_is_scored),
    };
    int failures = cmocka_run_group_tests(tests, set_up, tear_down);
    is_wide = true;
    return failures + cmocka_run_group_tests(tests, set_up, tear_down);
}
