#include "backend/cuda/runtime/wide.h"

#include <stdlib.h>

#include "backend/cuda/codegen/wide/records.h"
#include "backend/cuda/runtime/tiles.h"
#include "base/util.h"

typedef struct {
    int words[ENTRY_WORDS];
    int runs;
} entry;

fata_status wide_connect(cuda_program *p, void *const *addresses, fata_error *err) {
    cuda_backend *gpu = p->kernel.gpu;
    backend *b = &gpu->base;
    char *workspaces[MAX_RANKS];
    for (int rank = 0; rank < MAX_RANKS; rank++) {
        workspaces[rank] = gpu->device.apart ? p->args.workspace : p->args.workspaces[rank];
    }
    wide_memory memory = {addresses, workspaces, (int *)&p->args.control->step};
    wide_maps maps = {0};
    p->records = wide_records(p->kernel.plan, p->kernel.wide, p->args.rank, &memory, !p->args.loops,
                              &p->arena, &maps);
    int64_t most = 0;
    for (int region = 0; region < p->kernel.wide->regions.count; region++) {
        most = MAX(most, p->kernel.wide->regions.at[region].attention.most_entries);
    }
    /* The entries, and then their words. */
    p->entries = ARENA_NEW(&p->arena, entry, 2 * most + 1);
    char *bytes = ARENA_NEW(&p->arena, char, (maps.count + 1) * TENSOR_MAP_BYTES);
    for (int i = 0; i < maps.count; i++) {
        _Alignas(TENSOR_MAP_BYTES) char map[TENSOR_MAP_BYTES];
        TRY(driver_check(encode_map(gpu->cu, &maps.at[i].shape, maps.at[i].address, map),
                         "describe a tensor", err));
        memcpy(bytes + (ptrdiff_t)i * TENSOR_MAP_BYTES, map, sizeof map);
    }
    return program_place(b, bytes, (maps.count + 1) * (int64_t)TENSOR_MAP_BYTES, &p->args.maps,
                         err);
}

/* The longest come first. Of equal ones, those that need not wait for this step's appends. */
static int compare_entries(const void *a, const void *b) {
    const entry *x = a;
    const entry *y = b;
    const int keys[] = {y->runs - x->runs, x->words[ENTRY_FRESH] - y->words[ENTRY_FRESH],
                        y->words[ENTRY_FIRST] - x->words[ENTRY_FIRST],
                        x->words[ENTRY_CHOICE] - y->words[ENTRY_CHOICE]};
    int key = 0;
    while (key < COUNT_OF(keys) - 1 && !keys[key]) {
        key++;
    }
    return keys[key];
}

/* The runs below `end` that are a split's. */
static int runs_of(const attention_table *t, int split, int end) {
    return (end - split + t->splits - 1) / t->splits;
}

/* Adds an entry for each split that these rows reach, during a run of `steps`. The request's rows
 * in this step begin at the position `fresh`. */
static int add_entries(const attention_table *t, const step_state *s, int first, int count,
                       int fresh, entry *out) {
    int end = (int)ceil_div(s->fields[STEP_POSITION][first + count - 1] + s->steps_left, t->run);
    int splits = MIN(t->splits, end);
    for (int split = 0; split < splits; split++) {
        int runs = runs_of(t, split, end);
        bool is_fresh = runs > runs_of(t, split, fresh / t->run);
        out[split] = (entry){{[ENTRY_FIRST] = first,
                              [ENTRY_COUNT] = count,
                              [ENTRY_CHOICE] = split,
                              [ENTRY_FRESH] = is_fresh},
                             runs};
    }
    return splits;
}

static int list_entries(const attention_table *t, const step_state *s, entry *out) {
    const int *requests = s->fields[STEP_REQUEST];
    int entries = 0;
    for (int row = 0, end; row < s->rows; row = end) {
        for (end = row + 1; end < s->rows && requests[end] == requests[row];) {
            end++;
        }
        for (int first = row; first < end && requests[row] != STEP_IDLE; first += t->span) {
            entries += add_entries(t, s, first, MIN(t->span, end - first),
                                   s->fields[STEP_POSITION][row], out + entries);
        }
    }
    qsort(out, (size_t)entries, sizeof *out, compare_entries);
    return entries;
}

int wide_send_tables(const cuda_program *p, const step_state *state) {
    const wide_step *step = p->kernel.wide;
    const cuda_backend *gpu = p->kernel.gpu;
    int result = 0;
    for (int region = GATHERED_ROWS + 1; region < step->regions.count && !result; region++) {
        const wide_region *own = &step->regions.at[region];
        entry *entries = p->entries;
        int *words = (int *)(entries + own->attention.most_entries);
        words[TABLE_ENTRIES] = list_entries(&own->attention, state, entries);
        for (int i = 0; i < words[TABLE_ENTRIES]; i++) {
            memcpy(words + TABLE_HEAD_WORDS + (ptrdiff_t)i * ENTRY_WORDS, entries[i].words,
                   sizeof entries[i].words);
        }
        size_t count = TABLE_HEAD_WORDS + (size_t)words[TABLE_ENTRIES] * ENTRY_WORDS;
        result = gpu->cu->upload(p->args.workspace + own->offset_bytes, words,
                                 count * sizeof *words, gpu->stream);
    }
    return result;
}
