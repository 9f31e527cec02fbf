#include "backend/cuda/codegen/wide/records.h"

#include "backend/descriptor.h"
#include "base/util.h"

typedef struct {
    const plan *plan;
    const wide_step *step;
    int rank;
    const wide_memory *memory;
    arena *arena;
    wide_maps *maps;
    record_table table;
    int *first_record; /* By phase: the consumers' first after its barrier. */
    int *phase_of;     /* By kernel: that of its last job. */
    int *place_of;     /* By job: the consumers' record. */
    int *maps_of;      /* By job. */
} builder;

static const mu_kernel *kernel_of(const builder *b, const wide_job *job) {
    return &b->plan->mugraph->kernels.at[job->kernel];
}

static const wide_code *code_of(const builder *b, const wide_job *job) {
    return &b->step->codes.at[job->code];
}

/* How far the parameter lies past the kernel's own: 0 for a table, and 1 for gathered rows. */
static int past_own(const builder *b, const wide_job *job, int param) {
    return param - b->plan->mugraph->codes.at[kernel_of(b, job)->code]->params.count;
}

static void *address_of(const builder *b, const wide_job *job, int param) {
    const plan *p = b->plan;
    if (past_own(b, job, param) >= 0) {
        int region = past_own(b, job, param) ? GATHERED_ROWS : code_of(b, job)->table;
        return b->memory->workspaces[b->rank] + b->step->regions.at[region].offset_bytes;
    }
    int tensor = kernel_of(b, job)->args[param];
    const mu_tensor *t = &p->mugraph->tensors.at[tensor];
    if (t->layout.role == ROLE_STEP) {
        return b->memory->descriptor +
               step_field_offset(step_shape_of(p->mugraph), (int)t->layout.field);
    }
    return plan_address(p, tensor, b->memory->addresses, b->memory->workspaces[t->owner]);
}

static uint32_t *add_record(builder *b, int code, int block, int task_id) {
    uint32_t *record = b->table.words + (ptrdiff_t)b->table.count * b->step->record_words;
    record[RECORD_CODE] = (uint32_t)code;
    record[RECORD_BLOCK] = (uint32_t)block;
    b->table.task_of[b->table.count++] = task_id;
    return record;
}

static uint32_t *add_job(builder *b, const wide_job *job, int task_id) {
    uint32_t *record = add_record(b, job->code, job->turn, task_id);
    for (int p = 0; p < code_of(b, job)->block->params.count; p++) {
        void *address = address_of(b, job, p);
        memcpy(record + JOB_PARAMS + 2 * p, &address, sizeof address);
    }
    return record;
}

static record_range *range_of(const builder *b, int phase, int ring) {
    int launch = b->table.launches > 1 ? b->step->stage_of[phase] : 0;
    return &b->table.ranges[launch * WIDE_RINGS + ring];
}

static bool opens_launch(const builder *b, int phase) {
    return phase == 0 ||
           (b->table.launches > 1 && b->step->stage_of[phase] != b->step->stage_of[phase - 1]);
}

static void add_maps(builder *b, const wide_job *job) {
    const tile_program *p = code_of(b, job)->tiles;
    tensor_map_shape own;
    b->maps_of[job - b->step->jobs.at] = b->maps->count;
    for (int map = 0; p && tile_map(p, map, &own); map++) {
        LIST_PUSH(b->arena, *b->maps, (wide_map){own, address_of(b, job, own.param)});
    }
}

static void add_consumers(builder *b) {
    const wide_step *s = b->step;
    const wide_job *job = s->jobs.at;
    for (int phase = 0; phase < s->phase_count; phase++) {
        record_range *range = range_of(b, phase, 0);
        int stage = s->stage_of[phase];
        range->first_task = opens_launch(b, phase) ? b->table.count : range->first_task;
        if (phase > 0) {
            bool joins_ranks = b->plan->fenced[stage] && stage != s->stage_of[phase - 1];
            add_record(b, joins_ranks ? CODE_FENCE : CODE_PHASE, b->table.barriers++, NOT_A_TASK);
        }
        b->first_record[phase] = b->table.count;
        for (; job < s->jobs.at + s->jobs.count && job->phase == phase; job++) {
            b->phase_of[job->kernel] = phase;
            if (kernel_of(b, job)->owner == b->rank) {
                b->place_of[job - s->jobs.at] = b->table.count;
                add_job(b, job, job->kernel);
                add_maps(b, job);
            }
        }
        if (phase == s->phase_count - 1) {
            add_record(b, CODE_ADVANCE, b->table.barriers++, NOT_A_TASK);
        }
        range->end_task = b->table.count;
    }
    b->table.step_records = b->table.count;
}

/* The phase in which a table or the gathered rows were last written, or -1 if the host writes it.
 */
static int phase_of_region(const builder *b, const wide_job *job, int past) {
    for (const wide_job *earlier = job;
         code_of(b, job)->table == EXPERTS_TABLE && earlier-- > b->step->jobs.at;) {
        const wide_code *code = code_of(b, earlier);
        if (kernel_of(b, earlier)->owner == b->rank &&
            (past ? code->count == COUNTS_PAIRS : code->choice != 0)) {
            return earlier->phase;
        }
    }
    return -1;
}

/* The records that the consumers must have reached before a loader reads: for all that it reads,
 * and for the caches. */
typedef struct {
    int ready, fresh;
} gates;

static void note_param(const builder *b, const wide_job *job, int param, gates *g) {
    int past = past_own(b, job, param);
    if (past >= 0) {
        g->ready = MAX(g->ready, b->first_record[phase_of_region(b, job, past) + 1]);
        return;
    }
    const mu_tensor *t = &b->plan->mugraph->tensors.at[kernel_of(b, job)->args[param]];
    int written = b->first_record[t->writer == NO_KERNEL ? 0 : b->phase_of[t->writer] + 1];
    bool is_cache = t->layout.role == ROLE_STATE && code_of(b, job)->table > GATHERED_ROWS;
    g->fresh = MAX(g->fresh, is_cache ? written : 0);
    g->ready = MAX(g->ready, t->layout.role == ROLE_WEIGHT ? -1 : is_cache ? 0 : written);
}

static void note_loads(const builder *b, const wide_job *job, expr_id id, gates *g) {
    const expr *e = block_expr(code_of(b, job)->block, id);
    if (id && e->op == OP_LOAD) {
        note_param(b, job, e->param, g);
    }
    for (int i = 0; i < ARG_COUNT && id; i++) {
        note_loads(b, job, e->args[i], g);
    }
}

static gates gates_of(const builder *b, const wide_job *job, int ring) {
    const tile_program *p = code_of(b, job)->tiles;
    gates g = {.ready = -1};
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        bool is_own = op->kind == TILE_STREAM && op->ring.shared == ring;
        const expr_id read[] = {is_own ? op->node : 0, op->bounds.start, op->bounds.limit};
        for (int i = 0; i < COUNT_OF(read); i++) {
            note_loads(b, job, read[i], &g);
        }
    }
    return g;
}

/* The record from which on no job has slots that lie across this one's split. */
static int record_of_split(const builder *b, const wide_job *job) {
    const wide_step *s = b->step;
    bool differs = false;
    int place = 0;
    for (const wide_job *other = s->jobs.at; other < s->jobs.at + s->jobs.count; other++) {
        const wide_code *code = code_of(b, other);
        if (kernel_of(b, other)->owner == b->rank && code->tiles && code->tiles->loaders &&
            code->ring_split != code_of(b, job)->ring_split) {
            differs = true;
            place = other < job ? b->place_of[other - s->jobs.at] + 1 : place;
        }
    }
    return differs ? place : -1;
}

static void add_loader(builder *b, int ring) {
    const wide_step *s = b->step;
    const wide_job *job = s->jobs.at;
    for (int phase = 0; phase < s->phase_count; phase++) {
        record_range *range = range_of(b, phase, ring);
        range->first_load = opens_launch(b, phase) ? b->table.count : range->first_load;
        for (; job < s->jobs.at + s->jobs.count && job->phase == phase; job++) {
            if (kernel_of(b, job)->owner != b->rank || !wide_code_streams(code_of(b, job), ring)) {
                continue;
            }
            gates g = gates_of(b, job, ring);
            uint32_t *record = add_job(b, job, NOT_A_TASK);
            record[JOB_PLACE] = (uint32_t)b->place_of[job - s->jobs.at];
            record[JOB_READY] = (uint32_t)MAX(g.ready, record_of_split(b, job));
            record[JOB_FRESH] = (uint32_t)g.fresh;
            record[JOB_MAPS] = (uint32_t)b->maps_of[job - s->jobs.at];
        }
        range->end_load = b->table.count;
    }
}

record_table wide_records(const plan *p, const wide_step *step, int rank, const wide_memory *memory,
                          bool by_stage, arena *a, wide_maps *maps) {
    /* Workers fetch records ahead, even past the last. */
    int64_t most =
        (int64_t)step->jobs.count * (1 + WIDE_RINGS) + step->phase_count + 2 * RECORDS_AHEAD;
    builder b = {p, step, rank, memory, a, .maps = maps};
    b.table = (record_table){
        .words = ARENA_NEW(a, uint32_t, most * step->record_words),
        .task_of = ARENA_NEW(a, int, most),
        .launches = by_stage ? p->mugraph->stage_count : 1,
        .ranges_a_launch = WIDE_RINGS,
    };
    b.table.ranges = ARENA_NEW(a, record_range, b.table.launches * WIDE_RINGS);
    b.first_record = ARENA_NEW(a, int, step->phase_count + 1);
    b.phase_of = ARENA_NEW(a, int, p->mugraph->kernels.count);
    b.place_of = ARENA_NEW(a, int, step->jobs.count);
    b.maps_of = ARENA_NEW(a, int, step->jobs.count);
    add_consumers(&b);
    for (int ring = 0; ring < WIDE_RINGS; ring++) {
        add_loader(&b, ring);
    }
    for (int i = 0; i < 2 * RECORDS_AHEAD; i++) {
        add_record(&b, 0, 0, NOT_A_TASK);
    }
    return b.table;
}
