#include "backend/cuda/codegen/records.h"

#include <assert.h>

#include "backend/cuda/codegen/tiling.h"
#include "base/util.h"

static_assert((int)TAGS_A_STEP == (int)MAX_BUFFER_USES, "each use of a buffer needs a tag");
static_assert((int)MOST_RANKS == (int)MAX_RANKS, "a launch knows all ranks");

typedef struct {
    const plan *plan;
    void *const *addresses;
    int record_words;
    int first_worker, workers; /* The rank's. */
    record_table table;
} builder;

uint32_t record_edge_word(const plan *p, int tensor) {
    return (uint32_t)(p->buffers.at[p->buffer_of[tensor]].offset_bytes + 1 +
                      plan_buffer_turn(p, tensor));
}

static uint32_t *add_record(builder *b, int code, int block, int task_id) {
    uint32_t *record = b->table.words + (ptrdiff_t)b->table.count * b->record_words;
    record[RECORD_CODE] = (uint32_t)code;
    record[RECORD_BLOCK] = (uint32_t)block;
    b->table.task_of[b->table.count++] = task_id;
    return record;
}

static void add_task(builder *b, int id, bool for_loader) {
    const mu_kernel *kernel = plan_kernel(b->plan, id);
    const block_graph *code = b->plan->mugraph->codes.at[kernel->code];
    uint32_t *word =
        add_record(b, kernel->code, b->plan->tasks.at[id].block, for_loader ? NOT_A_TASK : id) +
        RECORD_PARAMS;
    for (int p = 0; p < code->params.count; p++) {
        int words = param_words(&code->params.at[p], false);
        if (words == 1) {
            *word = record_edge_word(b->plan, kernel->args[p]);
        } else if (words == 2) {
            memcpy(word, &b->addresses[kernel->args[p]], sizeof(void *));
        }
        word += words;
    }
}

static record_range *range_of(const builder *b, int stage, int worker) {
    return &b->table.ranges[(b->table.launches > 1 ? stage : 0) * b->workers + worker];
}

static bool opens_launch(const builder *b, int stage) {
    return stage == 0 || b->table.launches > 1;
}

static void add_worker(builder *b, int worker, int stages) {
    const plan *p = b->plan;
    const worker_list *list = &p->lists[b->first_worker + worker];
    int barrier = 0;
    for (int stage = 0, at = 0; stage < stages; stage++) {
        record_range *range = range_of(b, stage, worker);
        range->first_task = opens_launch(b, stage) ? b->table.count : range->first_task;
        if (stage > 0 && p->fenced[stage]) {
            add_record(b, CODE_FENCE, barrier++, NOT_A_TASK);
        }
        for (; at < list->tasks.count && plan_kernel(p, list->tasks.at[at])->stage == stage; at++) {
            add_task(b, list->tasks.at[at], false);
        }
        if (stage == stages - 1) {
            add_record(b, worker == 0 ? CODE_ADVANCE : CODE_ARRIVE, barrier++, NOT_A_TASK);
        }
        range->end_task = b->table.count;
    }
    b->table.barriers = barrier;
    for (int stage = 0, at = 0; stage < stages; stage++) {
        record_range *range = range_of(b, stage, worker);
        range->first_load = opens_launch(b, stage) ? b->table.count : range->first_load;
        for (; at < list->loads.count && plan_kernel(p, list->loads.at[at].task)->stage == stage;
             at++) {
            add_task(b, list->loads.at[at].task, true);
        }
        range->end_load = b->table.count;
    }
}

record_table records_build(const plan *p, int rank, void *const *addresses, int record_words,
                           bool by_stage, arena *a) {
    int stages = MAX(p->mugraph->stage_count, 1);
    int barriers = 1;
    for (int stage = 1; stage < stages; stage++) {
        barriers += p->fenced[stage];
    }
    int64_t most = 2 * (int64_t)p->tasks.count + (int64_t)barriers * p->worker_count + 1;
    builder b = {.plan = p, .addresses = addresses, .record_words = record_words};
    b.workers = plan_rank_workers(p);
    b.first_worker = rank * b.workers;
    b.table = (record_table){
        .words = ARENA_NEW(a, uint32_t, most * record_words),
        .task_of = ARENA_NEW(a, int, most),
        .launches = by_stage ? stages : 1,
        .ranges_a_launch = b.workers,
    };
    b.table.ranges = ARENA_NEW(a, record_range, (int64_t)b.table.launches * b.workers);
    for (int worker = 0; worker < b.workers; worker++) {
        add_worker(&b, worker, stages);
    }
    /* A worker prefetches the first record of its range even when the range is empty. */
    add_record(&b, 0, 0, NOT_A_TASK);
    return b.table;
}
