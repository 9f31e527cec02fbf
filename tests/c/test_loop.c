/* fata_loop on the CPU or, given the argument "cuda", on a GPU or the emulator. */
#include "checks.h"

#include <stdlib.h>

#include "base/util.h"
#include "engine/device.h"

enum { ROWS = 3, IDS = 32, POSITIONS = 1100 };
enum { SHIFT, SEEN, NEXT, TENSORS };

/* Each token is followed by the next id, and is noted in the state. */
static const char PROGRAM[] = "fata 1\n"
                              "step token: i32[3]\n"
                              "weight shift: f32[32, 32]\n"
                              "step position: i32[3]\n"
                              "step request: i32[3]\n"
                              "state seen: f32[3, 1100, 1]\n"
                              "column = reshape(token, [3, 1])\n"
                              "seen = append(seen, request, position, column + 1.0)\n"
                              "output next = argmax(linear(f32(iota(32) == column), shift), -1)\n";

static const char *device_name = "cpu";

typedef struct {
    opened_device device; /* For the tensors' memory. */
    void *addresses[TENSORS];
    fata_loop_options options;
    fata_loop *loop;
    int32_t tokens[POSITIONS][ROWS];
    int steps, cancel_at;
} fixture;

static int set_up(void **state) {
    static const int64_t words[TENSORS] = {(int64_t)IDS * IDS, (int64_t)ROWS * POSITIONS, ROWS};
    fixture *f = *state = xcalloc(1, sizeof *f);
    fata_error err;
    assert_ok(device_open(device_name, 1, &f->device, &err), &err);
    backend *b = f->device.backend;
    for (int i = 0; i < TENSORS; i++) {
        assert_ok(b->calls->allocate(b, 4 * words[i], &f->addresses[i], &err), &err);
    }
    float shift[IDS][IDS] = {0};
    for (int id = 0; id < IDS; id++) {
        shift[(id + 1) % IDS][id] = 1;
    }
    assert_ok(b->calls->upload(b, f->addresses[SHIFT], shift, sizeof shift, &err), &err);
    f->options = (fata_loop_options){sizeof f->options, device_name, .threads = 2, .profile = true};
    assert_ok(fata_loop_open(PROGRAM, f->addresses, TENSORS, &f->options, &f->loop, &err), &err);
    return 0;
}

static int tear_down(void **state) {
    fixture *f = *state;
    backend *b = f->device.backend;
    fata_loop_close(f->loop);
    for (int i = 0; i < TENSORS; i++) {
        b->calls->release(b, f->addresses[i]);
    }
    b->calls->close(b);
    free(f);
    return 0;
}

static bool note_step(void *user, const int32_t *tokens) {
    fixture *f = user;
    memcpy(f->tokens[f->steps++], tokens, sizeof *f->tokens);
    return f->steps != f->cancel_at;
}

static const int32_t FIRST_TOKENS[ROWS] = {0, 7, 30};
static const int32_t FIRST_POSITIONS[ROWS] = {0, 5, 2};

static fata_loop_request request_for(fixture *f, int steps) {
    return (fata_loop_request){.size = sizeof(fata_loop_request),
                               .tokens = FIRST_TOKENS,
                               .positions = FIRST_POSITIONS,
                               .rows = ROWS,
                               .steps = steps,
                               .on_step = note_step,
                               .user = f};
}

/* The row was reported and has written its state for just this many steps. */
static void assert_ran(const fixture *f, int row, int steps) {
    float seen[ROWS][POSITIONS];
    fata_error err;
    backend *b = f->device.backend;
    assert_ok(b->calls->download(b, seen, f->addresses[SEEN], sizeof seen, &err), &err);
    for (int step = 0; step < f->steps; step++) {
        assert_int_equal(f->tokens[step][row],
                         step < steps ? (FIRST_TOKENS[row] + step + 1) % IDS : -1);
    }
    for (int position = 0; position < POSITIONS; position++) {
        int step = position - FIRST_POSITIONS[row];
        assert_int_equal((int)seen[row][position],
                         step >= 0 && step < steps ? (FIRST_TOKENS[row] + step) % IDS + 1 : 0);
    }
}

static void runs_longer_than_one_launch(void **state) {
    fixture *f = *state;
    fata_error err;
    fata_loop_request request = request_for(f, MAX_RUN_STEPS + 9);
    request.rows = 2;
    assert_ok(fata_loop_run(f->loop, &request, &err), &err);
    assert_int_equal(f->steps, request.steps);
    for (int row = 0; row < ROWS; row++) {
        assert_ran(f, row, row < 2 ? request.steps : 0);
    }
}

static void rows_end_one_by_one(void **state) {
    fixture *f = *state;
    fata_error err;
    char *trace;
    char *table;
    assert_refused(fata_loop_profile(f->loop, &trace, &table, &err), &err, "has not run");
    fata_loop_request request = request_for(f, 100);
    request.end_ids = (int32_t[]){4, 9};
    request.end_id_count = 2;
    assert_ok(fata_loop_run(f->loop, &request, &err), &err);
    assert_int_equal(f->steps, 6);
    assert_ran(f, 0, 4);
    assert_ran(f, 1, 2);
    assert_ran(f, 2, 6);
    assert_ok(fata_loop_profile(f->loop, &trace, &table, &err), &err);
    assert_non_null(strstr(trace, "\"cat\":\"task\""));
    fata_free(trace);
    fata_free(table);
}

static void a_cancelled_run_reports_every_step(void **state) {
    fixture *f = *state;
    fata_error err;
    f->cancel_at = 3;
    fata_loop_request request = request_for(f, POSITIONS - 5);
    assert_int_equal(fata_loop_run(f->loop, &request, &err), FATA_CANCELLED);
    assert_in_range(f->steps, 3, f->device.on_gpu ? MAX_RUN_STEPS : 3);
    for (int row = 0; row < ROWS; row++) {
        assert_ran(f, row, f->steps);
    }
}

static void assert_run_refused(const fixture *f, const fata_loop_request *r, const char *text) {
    fata_error err;
    assert_refused(fata_loop_run(f->loop, r, &err), &err, text);
    assert_int_equal(f->steps, 0);
}

static void bad_requests_are_refused(void **state) {
    fixture *f = *state;
    fata_loop_request r = request_for(f, POSITIONS - 4);
    assert_run_refused(f, &r, "row 1 reaches 1101 positions, but seen holds 3 requests of 1100");
    r.steps = -1;
    assert_run_refused(f, &r, "steps is -1");
    r.steps = 1;
    r.positions = (int32_t[]){0, 0, -1};
    assert_run_refused(f, &r, "row 2 is at position -1");
    r.end_id_count = STEP_END_IDS + 1;
    assert_run_refused(f, &r, "end_ids is NULL");
    r.end_ids = (int32_t[STEP_END_IDS + 1]){0};
    assert_run_refused(f, &r, "15 end ids");
    r.rows = ROWS + 1;
    assert_run_refused(f, &r, "rows is 4, expected 1 to 3");
    r.tokens = NULL;
    assert_run_refused(f, &r, "tokens is NULL");
}

static void bad_programs_and_addresses_are_refused(void **state) {
    fixture *f = *state;
    char *shift = f->addresses[SHIFT];
    char *seen = f->addresses[SEEN];
    void *next = f->addresses[NEXT];
    const struct {
        const char *program, *message;
        size_t count;
        void *addresses[TENSORS];
    } cases[] = {
        {PROGRAM, "there are 2 addresses, but the program has 3", 2, {shift, seen}},
        {PROGRAM, "the address of seen is NULL", 3, {shift, NULL, next}},
        {PROGRAM, "the address of shift is no multiple of", 3, {shift + 2, seen, next}},
        {PROGRAM, "seen is written, and overlaps shift", 3, {seen + 16, seen, next}},
        {"fata 1\nstep token: i32[3]\noutput y = token\n", "needs the output next", 1, {next}},
        {"fata 1\nstep token: i32[3]\noutput next = f32(token)\n", "one i32 a row", 1, {next}},
        {"fata 1\nstep token: i32[3]\noutput next = iota(2)\n", "token has 3 rows", 1, {next}},
        {"fata 1\noutput next = iota(17)\n", "at most 16", 1, {next}},
        {"fata 1\ninput t: i32[1, 1]\nstate c: f32[1, 8, 1] paged(t, 8)\noutput next = t\n",
         "c is a paged state",
         3,
         {shift, seen, next}},
    };
    fata_error err;
    fata_loop *loop;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(fata_loop_open(cases[i].program, cases[i].addresses, cases[i].count,
                                      &f->options, &loop, &err),
                       &err, cases[i].message);
        assert_null(loop);
    }
    assert_refused(fata_loop_open(PROGRAM, f->addresses, TENSORS, NULL, &loop, &err), &err,
                   "needs its device");
}

int main(int count, char **words) {
    device_name = count > 1 ? words[1] : device_name;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(runs_longer_than_one_launch, set_up, tear_down),
        cmocka_unit_test_setup_teardown(rows_end_one_by_one, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_cancelled_run_reports_every_step, set_up, tear_down),
        cmocka_unit_test_setup_teardown(bad_requests_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(bad_programs_and_addresses_are_refused, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
