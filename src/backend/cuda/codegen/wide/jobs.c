#include "backend/cuda/codegen/wide/jobs.h"

#include "backend/cuda/codegen/source.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/runs.h"
#include "passes/widen/widen.h"
#include "tile/normalize.h"

enum {
    PASSES = 3, /* Sort, gather, and all else. */
    NO_CODE = -1,
    LEAST_SPAN = 16,
    MOST_SPAN = 128,
    RING_ALIGNMENT = SWIZZLE_ROWS * PANEL_BYTES,
};

/* What is known of one of the µGraph's block graphs. */
typedef struct {
    bool is_routed;
    routing routing;
    sorted_edges sorted;
    int route; /* The parameter that its sort reads, or -1. */
    int codes[PASSES];
} source_code;

typedef struct {
    const cuda_device *device;
    const plan *plan;
    const mugraph *m;
    arena *arena;
    wide_step *step;
    source_code *sources;
} chooser;

static double loaded_points(const block_graph *b) {
    double points = 1;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        points += e->op == OP_LOAD ? block_real_points(b, e->free) : 0;
    }
    return points;
}

static bool is_product(const block_graph *b) {
    return b->cut_count && b->cuts[0].part_index == NO_INDEX && b->cuts[0].tile > 1;
}

/* A product has its share of the stage's workers in its cut. Other kernels share them by what they
 * load, but each gets at least half of an even share. */
static int workers_of(const chooser *c, int source) {
    const block_graph *b = c->m->codes.at[source];
    const mu_kernel *first = mugraph_first_user(c->m, source);
    double all = 0;
    int beside = 0;
    for (const mu_kernel *k = c->m->kernels.at; k < c->m->kernels.at + c->m->kernels.count; k++) {
        const block_graph *other = c->m->codes.at[k->code];
        bool counts = kernels_run_together(k, first) && is_product(other) == is_product(b);
        all += counts ? loaded_points(other) : 0;
        beside += counts;
    }
    double share = MAX(loaded_points(b) / all, 0.5 / beside);
    return beside > 1 && is_product(b) ? b->cuts[0].parts
                                       : MAX(1, (int)(c->device->workers * share + 0.5));
}

static tile_machine machine_of(const chooser *c, int source, job_count count) {
    const cuda_device *device = c->device;
    /* A tile program counts barriers and scratch among its own bytes. */
    return (tile_machine){workers_of(c, source),
                          device->arch,
                          c->step->ring_bytes + 2 * WIDE_SCRATCH_BYTES,
                          .one_order = true,
                          .wide = true,
                          .prefills = !c->m->launch.one_order,
                          .dealt = count == COUNTS_ENTRIES || count == COUNTS_PAIRS,
                          .tma = device->bulk_copy,
                          .dynamic_rows = count != COUNTS_ALL,
                          .draw = device->draw};
}

static int add_code(const chooser *c, wide_code code) {
    code.name = mugraph_first_user(c->m, code.source)->name;
    if (!code.choice) {
        tile_machine machine = machine_of(c, code.source, code.count);
        code.tiles = tile_compile(code.block, &machine, c->arena);
        code.block = code.tiles->block;
    }
    LIST_PUSH(c->arena, c->step->codes, code);
    return c->step->codes.count - 1;
}

static int find_table(const chooser *c, attention_table table) {
    int region = GATHERED_ROWS + 1;
    while (region < c->step->regions.count &&
           memcmp(&c->step->regions.at[region].attention, &table, sizeof table) != 0) {
        region++;
    }
    if (region == c->step->regions.count) {
        LIST_PUSH(c->arena, c->step->regions, (wide_region){.attention = table});
    }
    return region;
}

static void add_unrouted(const chooser *c, int source) {
    const block_graph *b = c->m->codes.at[source];
    wide_code code = {.source = source, .block = b};
    attention_table table;
    int queries = (b->order.round ? 1 : WIDE_THREADS / WARP_LANES) * ATOM_ROWS;
    const block_graph *dealt = deal_attention(b, queries, &table, c->arena);
    code.count = widen_counts_rows(b, c->m->launch.wide_rows) ? COUNTS_ROWS : COUNTS_ALL;
    if (dealt) {
        code.block = dealt;
        code.count = COUNTS_ENTRIES;
        code.table = find_table(c, table);
    }
    c->sources[source].codes[PASSES - 1] = add_code(c, code);
}

/* Returns whether one tile holds an entry's pairs. */
static bool add_routed(const chooser *c, int source) {
    source_code *own = &c->sources[source];
    dealt_experts x = deal_experts(&own->routing, c->step->expert_span, own->sorted, c->arena);
    own->route = block_only_param(x.sort);
    own->codes[0] = add_code(c, (wide_code){.source = source,
                                            .block = x.sort,
                                            .choice = x.choice,
                                            .list = x.list,
                                            .matrices = own->routing.matrices});
    own->codes[1] =
        x.gather
            ? add_code(c, (wide_code){.source = source, .block = x.gather, .count = COUNTS_PAIRS})
            : NO_CODE;
    own->codes[2] =
        add_code(c, (wide_code){.source = source, .block = x.product, .count = COUNTS_ENTRIES});
    const tile_program *p = c->step->codes.at[own->codes[2]].tiles;
    return axis_size(&p->schedule.axes[p->block->index_count - 1]) >= c->step->expert_span;
}

/* Returns false if the experts' span is too long. */
static bool add_codes(const chooser *c) {
    bool fits = true;
    c->step->codes.count = 0;
    for (int source = 0; source < c->m->codes.count; source++) {
        source_code *own = &c->sources[source];
        own->codes[0] = own->codes[1] = NO_CODE;
        if (own->is_routed) {
            fits &= add_routed(c, source);
        } else {
            add_unrouted(c, source);
        }
    }
    return fits;
}

static int readers_of(const mugraph *m, int tensor) {
    int readers = 0;
    for (int k = m->tensors.at[tensor].writer + 1; k < m->kernels.count; k++) {
        for (int p = 0; p < m->codes.at[m->kernels.at[k].code]->params.count; p++) {
            readers += m->kernels.at[k].args[p] == tensor;
        }
    }
    return readers;
}

/* The one tensor from which the kernel's routes come, or -1. */
static int routes_of(const chooser *c, const mu_kernel *k) {
    const source_code *own = &c->sources[k->code];
    return own->is_routed && own->route >= 0 ? k->args[own->route] : -1;
}

/* The routed kernel that writes this one's operand, if both can take it in the list's order. */
static const mu_kernel *sorted_writer(const chooser *c, const mu_kernel *k) {
    const routing *r = &c->sources[k->code].routing;
    int operand = k->args[routed_operand(r)];
    const mu_kernel *writer = &c->m->kernels.at[c->m->tensors.at[operand].writer];
    const routing *earlier = &c->sources[writer->code].routing;
    bool fits = routes_of(c, k) >= 0 && routes_of(c, k) == routes_of(c, writer) &&
                earlier->block->stores.count == 1 && readers_of(c->m, operand) == 1 &&
                lies_by_pairs(r, routed_operand(r)) &&
                lies_by_pairs(earlier, earlier->block->stores.at->param);
    return fits ? writer : NULL;
}

/* Kernels share their code, so all that have one must agree. */
static void choose_sorted_edges(const chooser *c) {
    const mugraph *m = c->m;
    int balance = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
            source_code *own = &c->sources[k->code];
            const mu_kernel *writer = own->is_routed ? sorted_writer(c, k) : NULL;
            if (writer) {
                own->sorted.operand = c->sources[writer->code].sorted.results = true;
            }
            balance += pass * (own->sorted.operand + own->sorted.results - 2 * (writer != NULL));
        }
    }
    for (int source = 0; source < m->codes.count && balance; source++) {
        c->sources[source].sorted = (sorted_edges){0};
    }
}

/* The span is the shortest that holds the pairs of nearly every expert. */
static void find_experts(const chooser *c) {
    c->step->expert_span = LEAST_SPAN;
    for (int source = 0; source < c->m->codes.count; source++) {
        source_code *own = &c->sources[source];
        const block_graph *b = c->m->codes.at[source];
        tile_machine machine = machine_of(c, source, COUNTS_ENTRIES);
        own->is_routed = b->cut_count && (b->order.groups || machine.prefills) &&
                         routing_find(b, &machine, c->arena, &own->routing) &&
                         routed_operand(&own->routing) >= 0;
        if (!own->is_routed) {
            continue;
        }
        own->route =
            block_only_param(deal_experts(&own->routing, LEAST_SPAN, own->sorted, c->arena).sort);
        int64_t usual = own->routing.count / own->routing.matrices;
        while (c->step->expert_span < MIN(MOST_SPAN, usual + usual / 2 + 4)) {
            c->step->expert_span *= 2;
        }
    }
    choose_sorted_edges(c);
}

static int scratch_of(const wide_code *code) {
    return code->tiles ? code->tiles->scratch_bytes : (int)code->matrices * (int)sizeof(int);
}

/* The rings get what the scratch leaves. */
static void fit_codes(const chooser *c) {
    wide_step *s = c->step;
    for (int needed = WIDE_SCRATCH_BYTES; needed > s->scratch_bytes;) {
        s->scratch_bytes = (int)round_up(needed, VECTOR_BYTES);
        s->ring_bytes = (c->device->shared_bytes - WIDE_BOOKKEEPING_BYTES - s->scratch_bytes) /
                        RING_ALIGNMENT * RING_ALIGNMENT;
        while (!add_codes(c) && s->expert_span > LEAST_SPAN) {
            s->expert_span /= 2;
        }
        for (const wide_code *code = s->codes.at; code < s->codes.at + s->codes.count; code++) {
            needed = MAX(needed, scratch_of(code));
        }
    }
    s->shared_bytes = s->ring_bytes + s->scratch_bytes + WIDE_BOOKKEEPING_BYTES;
}

/* Of the code's streams in a ring: the bytes of so many slots each, or of all that they have. */
static int ring_bytes_of(const wide_code *code, int ring, int most_slots) {
    const tile_program *p = code->tiles;
    int bytes = 0;
    for (tile_id id = 1; p && id < p->ops.count; id++) {
        const tile_ring *own = &tile_at(p, id)->ring;
        bool counts = tile_at(p, id)->kind == TILE_STREAM && own->shared == ring;
        bytes += counts ? MIN(own->slots, most_slots) * own->slot_bytes : 0;
    }
    return bytes;
}

bool wide_code_streams(const wide_code *code, int ring) {
    return ring_bytes_of(code, ring, 1) > 0;
}

/* Where the rings meet may move only while both are empty. So a decode step keeps one place, where
 * it can. */
static void split_rings(const chooser *c) {
    wide_step *s = c->step;
    int common = s->ring_bytes;
    for (const wide_code *code = s->codes.at; code < s->codes.at + s->codes.count; code++) {
        common = MIN(common, s->ring_bytes - ring_bytes_of(code, 1, INT32_MAX));
    }
    for (wide_code *code = s->codes.at; code < s->codes.at + s->codes.count; code++) {
        bool suits = c->m->launch.one_order && ring_bytes_of(code, 0, 2) <= common;
        code->ring_split = suits ? common : s->ring_bytes - ring_bytes_of(code, 1, INT32_MAX);
    }
}

/* A box of a table's last entry may reach past its tensor, so the workspace goes on a little. */
static void place_regions(const chooser *c) {
    wide_step *s = c->step;
    int64_t *bytes = ARENA_NEW(c->arena, int64_t, s->regions.count);
    int64_t overrun = 0;
    for (const wide_code *code = s->codes.at; code < s->codes.at + s->codes.count; code++) {
        const block_graph *b = code->block;
        int own = c->m->codes.at[code->source]->params.count;
        for (int p = own; p < b->params.count; p++) {
            int region = p == own ? code->table : GATHERED_ROWS;
            bytes[region] = MAX(bytes[region], layout_bytes(&b->params.at[p]));
        }
        for (tile_id id = 1; code->count == COUNTS_ENTRIES && id < code->tiles->ops.count; id++) {
            const tile_op *op = tile_at(code->tiles, id);
            if (op->kind == TILE_STREAM && op->ring.shared) {
                int64_t row =
                    round_up(b->extents[op->ring.inner], VECTOR_BYTES) * (int64_t)sizeof(float);
                overrun = MAX(overrun, b->extents[op->ring.outer] * row);
            }
        }
    }
    s->workspace_bytes = c->plan->workspace_bytes;
    for (int region = 0; region < s->regions.count; region++) {
        s->regions.at[region].offset_bytes = s->workspace_bytes;
        s->workspace_bytes += round_up(bytes[region], BUFFER_ALIGNMENT);
    }
    s->workspace_bytes += overrun;
}

static int64_t most_tiles(const chooser *c, const wide_code *code) {
    const tile_program *p = code->tiles;
    int rows = p ? (int)p->block->extents[PREFILL_ROW_INDEX] : 0;
    return !p                 ? 1
           : p->machine.dealt ? 0
                              : tile_count(p, rows) * block_count(p->block) % c->device->workers;
}

/* Adds the phase that runs one pass of these kernels, if any has that pass. `sorted` has, by rank,
 * the routes that the experts' table holds. */
static void add_phase(const chooser *c, int first, int end, int pass, int *sorted) {
    wide_step *s = c->step;
    int turns[MAX_RANKS] = {0};
    int jobs = s->jobs.count;
    for (int k = first; k < end; k++) {
        const mu_kernel *kernel = &c->m->kernels.at[k];
        int code = c->sources[kernel->code].codes[pass];
        int routes = routes_of(c, kernel);
        if (code == NO_CODE || (pass == 0 && routes >= 0 && routes == sorted[kernel->owner])) {
            continue;
        }
        int *turn = &turns[kernel->owner];
        sorted[kernel->owner] = pass == 0 ? routes : sorted[kernel->owner];
        LIST_PUSH(c->arena, s->jobs, (wide_job){code, k, s->phase_count, *turn});
        *turn = (int)((*turn + most_tiles(c, &s->codes.at[code])) % c->device->workers);
    }
    if (s->jobs.count > jobs) {
        s->stage_of[s->phase_count++] = c->m->kernels.at[first].stage;
    }
}

/* A rank has one table for its experts, so its second routed kernel in a stage waits for the first.
 */
static int end_of_phase(const chooser *c, int first) {
    const mugraph *m = c->m;
    unsigned routed = 0;
    int end = first;
    for (; end < m->kernels.count && m->kernels.at[end].stage == m->kernels.at[first].stage;
         end++) {
        unsigned own = (unsigned)c->sources[m->kernels.at[end].code].is_routed
                       << m->kernels.at[end].owner;
        if (routed & own) {
            break;
        }
        routed |= own;
    }
    return end;
}

static void add_jobs(const chooser *c) {
    int sorted[MAX_RANKS];
    memset(sorted, -1, sizeof sorted);
    c->step->stage_of = ARENA_NEW(c->arena, int, c->m->kernels.count *PASSES);
    for (int first = 0, end; first < c->m->kernels.count; first = end) {
        end = end_of_phase(c, first);
        for (int pass = 0; pass < PASSES; pass++) {
            add_phase(c, first, end, pass, sorted);
        }
    }
}

fata_status wide_step_choose(const cuda_device *device, const plan *p, arena *a, wide_step *out,
                             fata_error *err) {
    const mugraph *m = p->mugraph;
    chooser c = {device, p, m, a, out, ARENA_NEW(a, source_code, m->codes.count)};
    *out = (wide_step){0};
    for (int region = 0; region <= GATHERED_ROWS; region++) {
        LIST_PUSH(a, out->regions, (wide_region){0});
    }
    find_experts(&c);
    fit_codes(&c);
    int params = 0;
    for (const wide_code *code = out->codes.at; code < out->codes.at + out->codes.count; code++) {
        params = MAX(params, code->block->params.count);
        TRY(check_tiles(code->tiles, code->source, err));
    }
    out->record_words = (int)round_up(JOB_PARAMS + 2 * params, WARP_LANES);
    split_rings(&c);
    place_regions(&c);
    add_jobs(&c);
    return FATA_OK;
}
