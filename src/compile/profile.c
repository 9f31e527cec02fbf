/* Numbers are printed from integers, since the caller's locale decides printf's decimal point. */
#include "compile/profile.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/util.h"

enum { PHASE_WAIT, PHASE_LOAD, PHASE_COMPUTE, PHASE_COUNT };
enum { COLUMN_WIDTH = 11 };

/* Tasks of other processes are not timed. */
static bool was_timed(const task_time *t) {
    return t->end_ns != 0;
}

/* The phases add up to the task's duration, so that their slices nest inside its own. */
static void split_phases(const task_time *t, int64_t *phase_ns) {
    int64_t left_ns = MAX(t->end_ns - t->begin_ns, 0);
    phase_ns[PHASE_WAIT] = MIN(t->wait_ns, left_ns);
    left_ns -= phase_ns[PHASE_WAIT];
    phase_ns[PHASE_LOAD] = MIN(t->load_ns, left_ns);
    phase_ns[PHASE_COMPUTE] = left_ns - phase_ns[PHASE_LOAD];
}

/* Leaves the event's object open. */
static void begin_slice(strbuf *out, const char *category, const char *name, int worker,
                        int64_t begin_ns, int64_t duration_ns) {
    strbuf_printf(out, ",\n{\"ph\":\"X\",\"pid\":1,\"tid\":%d,\"cat\":\"%s\",\"name\":", worker + 1,
                  category);
    json_write_string(out, name, strlen(name));
    strbuf_printf(out, ",\"ts\":%" PRId64 ".%03" PRId64 ",\"dur\":%" PRId64 ".%03" PRId64,
                  begin_ns / 1000, begin_ns % 1000, duration_ns / 1000, duration_ns % 1000);
}

static void trace_task(const plan *p, int id, const task_time *t, int64_t start_ns, strbuf *out) {
    static const char *const phase_names[PHASE_COUNT] = {"wait", "load", "compute"};
    const mu_kernel *kernel = plan_kernel(p, id);
    int worker = p->tasks.at[id].worker;
    int64_t at_ns = t->begin_ns - start_ns;
    begin_slice(out, "task", kernel->name, worker, at_ns, MAX(t->end_ns - t->begin_ns, 0));
    strbuf_printf(out, ",\"args\":{\"task\":%d,\"stage\":%d,\"block\":%d}}", id, kernel->stage,
                  p->tasks.at[id].block);
    int64_t phase_ns[PHASE_COUNT];
    split_phases(t, phase_ns);
    for (int i = 0; i < PHASE_COUNT; i++) {
        if (phase_ns[i] > 0) {
            begin_slice(out, "phase", phase_names[i], worker, at_ns, phase_ns[i]);
            strbuf_puts(out, "}");
            at_ns += phase_ns[i];
        }
    }
}

static void write_trace(const plan *p, const task_time *times, int64_t start_ns, strbuf *out) {
    strbuf_puts(out, "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
                     "{\"ph\":\"M\",\"pid\":1,\"name\":\"process_name\","
                     "\"args\":{\"name\":\"fata\"}}");
    for (int w = 0; w < p->worker_count; w++) {
        /* Perfetto takes thread 0 for the idle thread. */
        strbuf_printf(out,
                      ",\n{\"ph\":\"M\",\"pid\":1,\"tid\":%d,\"name\":\"thread_name\","
                      "\"args\":{\"name\":\"worker %d\"}}",
                      w + 1, w);
        for (int place = 0; place < p->lists[w].tasks.count; place++) {
            int id = p->lists[w].tasks.at[place];
            if (was_timed(&times[id])) {
                trace_task(p, id, &times[id], start_ns, out);
            }
        }
    }
    strbuf_puts(out, "\n]}\n");
}

/* One row of the table: the stages that differ only in their layer. */
typedef struct {
    const mu_kernel *kernels; /* Of the first such stage. */
    int kernel_count;
    const char *name, *pattern; /* The first one's name, with and without its layer number. */
    int stage_count, task_count;
    int64_t added_ns, phase_ns[PHASE_COUNT];
} stage_kind;

typedef LIST(stage_kind) kind_list;

/* The length of the dotted scope that all the kernels lie in, with its last dot. */
static size_t shared_scope(const mu_kernel *kernels, int count) {
    const char *first = kernels[0].name;
    size_t length = strlen(first);
    for (int k = 1; k < count; k++) {
        while (strncmp(first, kernels[k].name, length) != 0) {
            length--;
        }
    }
    while (length > 0 && first[length - 1] != '.') {
        length--;
    }
    return length;
}

/* As "layers.3.q+k+v", by its first rank. */
static const char *stage_name(arena *a, const mu_kernel *kernels, int count) {
    size_t scope = shared_scope(kernels, count);
    const char *name = kernels[0].name;
    for (int k = 1; k < count && kernels[k].owner == kernels[0].owner; k++) {
        name = arena_printf(a, "%s+%s", name, kernels[k].name + scope);
    }
    return name;
}

/* Puts a star for each part of the name that is a number. */
static const char *hide_numbers(arena *a, const char *name) {
    char *pattern = ARENA_NEW(a, char, strlen(name) + 1);
    char *to = pattern;
    while (*name) {
        size_t length = strcspn(name, ".+");
        if (length > 0 && strspn(name, "0123456789") == length) {
            *to++ = '*';
        } else {
            to = mempcpy(to, name, length);
        }
        name += length;
        if (*name) {
            *to++ = *name++;
        }
    }
    return pattern;
}

static stage_kind *find_kind(arena *a, kind_list *kinds, const mu_kernel *kernels, int count) {
    const char *name = stage_name(a, kernels, count);
    const char *pattern = hide_numbers(a, name);
    for (int i = 0; i < kinds->count; i++) {
        stage_kind *kind = &kinds->at[i];
        bool same = kind->kernel_count == count && strcmp(kind->pattern, pattern) == 0;
        for (int k = 0; same && k < count; k++) {
            same = kind->kernels[k].code == kernels[k].code;
        }
        if (same) {
            return kind;
        }
    }
    stage_kind kind = {.kernels = kernels, .kernel_count = count, .name = name, .pattern = pattern};
    LIST_PUSH(a, *kinds, kind);
    return &kinds->at[kinds->count - 1];
}

/* Adds each stage's time to its row, and returns the time at which the step ends. A stage that ends
 * before an earlier one adds no time. */
static int64_t pool_stages(const plan *p, const task_time *times, int64_t start_ns, arena *a,
                           kind_list *kinds) {
    const mu_kernel *kernels = p->mugraph->kernels.at;
    int kernel_count = p->mugraph->kernels.count;
    int64_t end_ns = start_ns;
    for (int first = 0, next = 0; first < kernel_count; first = next) {
        while (next < kernel_count && kernels[next].stage == kernels[first].stage) {
            next++;
        }
        stage_kind *kind = find_kind(a, kinds, &kernels[first], next - first);
        int64_t before_ns = end_ns;
        for (int id = p->first_task[first]; id < p->first_task[next]; id++) {
            int64_t phase_ns[PHASE_COUNT];
            split_phases(&times[id], phase_ns);
            for (int i = 0; i < PHASE_COUNT; i++) {
                kind->phase_ns[i] += phase_ns[i];
            }
            kind->task_count += was_timed(&times[id]);
            end_ns = MAX(end_ns, times[id].end_ns);
        }
        kind->stage_count++;
        kind->added_ns += end_ns - before_ns;
    }
    return end_ns;
}

/* A column with `numerator / denominator`, to two decimals. */
static void put_quotient(strbuf *out, int64_t numerator, int64_t denominator) {
    int64_t hundredths = denominator > 0 ? (100 * numerator + denominator / 2) / denominator : 0;
    strbuf_printf(out, " %*" PRId64 ".%02" PRId64, COLUMN_WIDTH - 4, hundredths / 100,
                  hundredths % 100);
}

/* A row with only one stage keeps its layer number, to tell it from the row of the other layers. */
static const char *kind_name(const stage_kind *kind) {
    return kind->stage_count == 1 ? kind->name : kind->pattern;
}

static void write_table(const kind_list *kinds, int64_t step_ns, strbuf *out) {
    int width = (int)strlen("stage");
    for (int i = 0; i < kinds->count; i++) {
        width = MAX(width, (int)strlen(kind_name(&kinds->at[i])));
    }
    strbuf_printf(
        out, "%-*s  count    mean µs   total µs    share %%    wait µs    load µs compute µs\n",
        width, "stage");
    int stage_count = 0;
    for (int i = 0; i < kinds->count; i++) {
        const stage_kind *kind = &kinds->at[i];
        strbuf_printf(out, "%-*s %6d", width, kind_name(kind), kind->stage_count);
        put_quotient(out, kind->added_ns, 1000LL * kind->stage_count);
        put_quotient(out, kind->added_ns, 1000);
        put_quotient(out, 100 * kind->added_ns, step_ns);
        for (int phase = 0; phase < PHASE_COUNT; phase++) {
            put_quotient(out, kind->phase_ns[phase], 1000LL * kind->task_count);
        }
        strbuf_puts(out, "\n");
        stage_count += kind->stage_count;
    }
    strbuf_printf(out, "%-*s %6d", width, "total", stage_count);
    put_quotient(out, step_ns, 1000LL * stage_count);
    put_quotient(out, step_ns, 1000);
    put_quotient(out, 100 * step_ns, step_ns);
    strbuf_puts(out, "\n");
}

static void profile_write(const plan *p, const task_time *times, strbuf *trace, strbuf *table) {
    int64_t start_ns = INT64_MAX;
    for (int id = 0; id < p->tasks.count; id++) {
        start_ns = was_timed(&times[id]) ? MIN(start_ns, times[id].begin_ns) : start_ns;
    }
    write_trace(p, times, start_ns, trace);

    arena scratch = {0};
    kind_list kinds = {0};
    int64_t end_ns = pool_stages(p, times, start_ns, &scratch, &kinds);
    write_table(&kinds, end_ns - start_ns, table);
    arena_free(&scratch);
}

fata_status profile_last_step(backend *b, const plan *p, program *loaded, char **trace_json,
                              char **table, fata_error *err) {
    task_time *times = xcalloc((size_t)p->tasks.count, sizeof *times);
    fata_status status = b->calls->task_times(loaded, times, err);
    if (status == FATA_OK) {
        strbuf trace = {0};
        strbuf rows = {0};
        profile_write(p, times, &trace, &rows);
        *trace_json = strbuf_take(&trace);
        *table = strbuf_take(&rows);
    }
    free(times);
    return status;
}
