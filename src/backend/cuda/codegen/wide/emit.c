/* Puts a wide step's source together: a function for each code, and one for each of its loaders. */
#include <inttypes.h>

#include "backend/cuda/codegen/source.h"
#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "backend/cuda/codegen/wide/jobs.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"

/* Of the first ring. More would delay the barriers, but many rows need more to hide L2's latency.
 */
enum {
    LEAST_BYTES_IN_FLIGHT = 48 << 10,
    BYTES_IN_FLIGHT_A_ROW = 1 << 10,
    BYTES_A_SETTING = 16 << 10
};

typedef struct {
    const cuda_device *device;
    const mugraph *mugraph;
    const wide_step *step;
    emitter *e;
} step_emitter;

static const char *record_text(emitter *e, int param) {
    return TEXT(e, "w.address<char>(JOB_PARAMS + %d)", 2 * param);
}

static int table_param(const step_emitter *s, const wide_code *code) {
    return s->mugraph->codes.at[code->source]->params.count;
}

/* The most slots that are being filled at once. */
static int slots_in_flight(const step_emitter *s, const wide_code *code, const tile_ring *ring) {
    int bytes = s->device->in_flight ? s->device->in_flight * BYTES_A_SETTING
                                     : MAX(LEAST_BYTES_IN_FLIGHT,
                                           s->mugraph->launch.wide_rows * BYTES_IN_FLIGHT_A_ROW);
    int slot = ring->transport == BY_QBLOCKS
                   ? ring->slot_bytes
                   : ring_filled_rows(code->tiles, ring) * ring->panels * PANEL_BYTES;
    int slots = MAX(2, (bytes + slot / 2) / slot);
    return !ring->shared && s->mugraph->launch.one_order ? MIN(slots, RING_ENTRIES - 2)
                                                         : RING_ENTRIES - 1;
}

static void emit_rings(const step_emitter *s, const wide_code *code, tile_emitter *t, int only) {
    const tile_program *p = code->tiles;
    for (tile_id id = 1; id < p->ops.count; id++) {
        const tile_op *op = tile_at(p, id);
        const tile_ring *ring = &op->ring;
        if (op->kind != TILE_STREAM || (only >= 0 && ring->shared != only)) {
            continue;
        }
        emit(s->e, "SharedRing<%s, %d, %d, %d, %d, %d> ring%d(w);", stream_type(t, op),
             ring->shared, ring->slot_bytes, code->ring_split, slots_in_flight(s, code, ring),
             p->schedule.threads / WARP_LANES, id);
        for (int map = 0; map < ring_maps(op) && only >= 0; map++) {
            emit(s->e, "if (loader == 0) prefetch_map(maps[%d]);", first_map(p, op) + map);
        }
    }
}

static void emit_count(const step_emitter *s, const wide_code *code) {
    if (code->count == COUNTS_ROWS) {
        emit(s->e, "const int rows_in_use = (shared().step.rows + %d) / %d * %d;",
             WIDE_ROW_STEP - 1, WIDE_ROW_STEP, WIDE_ROW_STEP);
    } else if (code->count != COUNTS_ALL) {
        emit(s->e, "const int rows_in_use = load_constant(p%d, %s);", table_param(s, code),
             code->count == COUNTS_PAIRS ? "TABLE_PAIRS" : "TABLE_ENTRIES");
    }
}

/* Such warps each take a tile of their own. */
static bool takes_turns(const wide_code *code) {
    return code->tiles->schedule.threads < WIDE_THREADS;
}

/* Attention's entries come longest first, and every other round of them runs backwards. Returns the
 * condition that the round has a tile. */
static const char *emit_number(const wide_code *code, tile_emitter *t, const char *round) {
    bool is_attention = code->table > GATHERED_ROWS;
    emit(t->e, "const u32 number = %s * gridDim.x + %s;", round,
         is_attention ? TEXT(t->e, "(%s %% 2 ? gridDim.x - 1 - own : own)", round) : "own");
    return TEXT(t->e, "number < %s * %d", tile_count_text(t),
                is_attention ? 1 : block_count(code->tiles->block));
}

static void emit_block(const step_emitter *s, const wide_code *code, tile_emitter *t) {
    emitter *e = s->e;
    const tile_program *p = code->tiles;
    const char *tiles = tile_count_text(t);
    if (code->table > GATHERED_ROWS) {
        index_set grid = tile_axes_of_kind(p->block, &p->schedule, AXIS_GRID);
        emit(e, "const u32 tile = number;");
        emit(e,
             "const i32 *const entry = p%d + TABLE_HEAD_WORDS + tile / %" PRId64 " * ENTRY_WORDS;",
             table_param(s, code), tile_steps(p, grid & ~index_bit(PREFILL_ROW_INDEX)));
        emit(e, "const u32 block = load_constant(entry, ENTRY_CHOICE);");
    } else if (block_count(p->block) == 1) {
        emit(e, "const u32 block = 0, tile = number;");
    } else {
        emit(e, "const u32 block = number / %s, tile = number %% %s;", tiles, tiles);
    }
    emit_grid(e);
}

static void emit_tiles(const step_emitter *s, const wide_code *code, int number) {
    emitter *e = s->e;
    const tile_program *p = code->tiles;
    tile_emitter t = {e, .program = p};
    int threads = p->schedule.threads;
    emit_begin(e, p->block);
    begin_tiles(&t);
    emit_open(e, 0, "FN void run_c%d(Worker &w)", number);
    emit(e, "const u32 thread = thread_id() %% %d;", threads);
    emit(e, "char *const scratch = shared().scratch;");
    if (p->loaders) {
        emit(e, "// The shuffle shows the compiler that a warp's lanes agree.");
        emit(e, "const u32 first_thread = __shfl_sync(ALL_LANES, thread_id(), 0);");
        emit(e, "const u32 warp_thread = first_thread %% %d;\nWorker &patience = w;", threads);
    }
    emit_plain_params(&t, record_text);
    emit_rings(s, code, &t, -1);
    emit_count(s, code);
    emit(e, "const u32 own = w.turn();\n#pragma unroll 1");
    emit_open(e, 0, "for (u32 round = %s;; round += %d)",
              takes_turns(code) ? "first_thread / 32" : "0", WIDE_THREADS / threads);
    for (int ring = 0; ring < WIDE_RINGS && takes_turns(code); ring++) {
        if (wide_code_streams(code, ring)) {
            emit(e, "w.seek(%d, round);", ring);
        }
    }
    emit(e, "if (!(%s)) break;", emit_number(code, &t, "round"));
    emit_block(s, code, &t);
    emit_tile_ops(&t);
    emit_close(e);
    if (takes_turns(code) && p->loaders) {
        emit(e, "w.rejoin();");
    }
    emit_close(e);
}

static void emit_loader(const step_emitter *s, const wide_code *code, int number, int ring) {
    emitter *e = s->e;
    tile_emitter t = {e, .program = code->tiles, .first_loader = ring * WARP_LANES};
    emit_begin(e, code->block);
    begin_tiles(&t);
    emit_open(e, 0, "\nFN void load%d_c%d(Loader &w)", ring, number);
    emit(e, "const u32 thread = w.lane, loader = w.lane;\nLoader &patience = w;");
    emit(e, "const TensorMap *const maps = w.maps + w.word(JOB_MAPS);");
    emit_rings(s, code, &t, ring);
    emit(e, "if (!w.follow(w.word(JOB_READY))) return;");
    /* After the wait, so that no load from them moves above it. */
    emit_plain_params(&t, record_text);
    emit_count(s, code);
    /* A prefill step's tiles are long. */
    bool looks_ahead = code->count == COUNTS_ENTRIES && s->mugraph->launch.one_order;
    bool awaits_appends = code->table > GATHERED_ROWS && ring == 0;
    if (looks_ahead) {
        declare_lookups(&t);
        emit(e, "bool is_fresh = false;");
    }
    emit(e, "const u32 own = w.turn();\n#pragma unroll 1");
    emit_open(e, 0, "for (u32 round = 0;; round++)");
    if (looks_ahead) {
        emit_open(e, 0, "if (round %% 32 == 0)");
        emit_open(e, 0, "if (%s)", emit_number(code, &t, "(round + loader)"));
        emit_block(s, code, &t);
        emit(e, "is_fresh = %s;", awaits_appends ? "entry[ENTRY_FRESH]" : "false");
        emit_lookups(&t);
        emit_close(e);
        emit(e, "__syncwarp();");
        emit_close(e);
    }
    const char *has_tile = emit_number(code, &t, "round");
    if (takes_turns(code)) {
        emit(e, "if (!(%s)) return w.tell_end(%d, round);", has_tile, ring);
        emit(e, "if (!w.tell(%d, round)) return;", ring);
    } else {
        emit(e, "if (!(%s)) return;", has_tile);
    }
    emit_block(s, code, &t);
    if (awaits_appends) {
        emit(e, "if (%s && !w.follow(w.word(JOB_FRESH))) return;",
             looks_ahead ? "__shfl_sync(ALL_LANES, (int)is_fresh, round % 32)"
                         : "entry[ENTRY_FRESH]");
    }
    if (looks_ahead && streams_replay(&t)) {
        emit_open(e, 0, "if (__shfl_sync(ALL_LANES, (int)has_one_step, round %% 32))");
        emit_replay(&t, "round % 32");
        emit(e, "continue;");
        emit_close(e);
    }
    emit_stream_ops(&t);
    emit_close(e);
    emit_close(e);
}

static void emit_sort(const step_emitter *s, const wide_code *code, int number) {
    emitter *e = s->e;
    const block_graph *b = code->block;
    tile_program own = {.block = b};
    tile_emitter t = {e, .program = &own};
    emit_begin(e, b);
    emit_open(e, 0, "FN void run_c%d(Worker &w)", number);
    emit(e, "if (w.turn() != 0) return;");
    emit_plain_params(&t, record_text);
    emit_open(e, index_bit(PREFILL_ROW_INDEX), "const auto choose = [&](int i%d)",
              PREFILL_ROW_INDEX);
    emit(e, "return (int)%s;", emit_value(e, code->choice));
    emit_close(e);
    emit(e,
         ";\nsort_pairs<%" PRId64 ", %d>(p%d, %" PRId64 ", shared().step.rows * %" PRId64
         ", choose);",
         code->matrices, s->step->expert_span, table_param(s, code), code->list,
         b->extents[PREFILL_ROW_INDEX] / s->mugraph->launch.wide_rows);
    emit_close(e);
}

/* A ring of -1 stands for the consumers. */
static void emit_dispatch(const step_emitter *s, int ring) {
    emitter *e = s->e;
    const char *verb = ring < 0 ? "run" : TEXT(e, "load%d", ring);
    emit_open(e, 0, "\nFN void %s_job(%s &w, int code)", verb, ring < 0 ? "Worker" : "Loader");
    emit_open(e, 0, "switch (code)");
    for (int code = 0; code < s->step->codes.count; code++) {
        bool has_job = false;
        for (int i = 0; i < s->step->jobs.count; i++) {
            has_job |= s->step->jobs.at[i].code == code;
        }
        if (has_job && (ring < 0 || wide_code_streams(&s->step->codes.at[code], ring))) {
            emit(e, "case %d: return %s_c%d(w);", code, verb, code);
        }
    }
    emit_close(e);
    emit_close(e);
}

void emit_wide_step(const cuda_device *device, const plan *p, const wide_step *step, bool profile,
                    strbuf *source) {
    static const char *const files[] = {
        "step.h",      "sampling.h", "abi.h",        "table.h",      "base.cuh", "qblock.h",
        "formats.cuh", "worker.cuh", "mbarrier.cuh", "reduce.cuh",   "random.h", "sampler.h",
        "sample.cuh",  "tiles.cuh",  "streams.cuh",  "products.cuh", "wide.cuh", "sort.cuh"};
    emitter e = {.out = source};
    step_emitter s = {device, p->mugraph, step, &e};
    strbuf atoms = {0};
    bool used[OP_COUNT] = {0};
    emit_step_settings(&e, device, p, profile);
    emit(&e, "#define WIDE 1\n#define CALLED 0\n#define RING_BYTES %d", step->ring_bytes);
    emit(&e, "#define SCRATCH_BYTES %d\n#define RECORD_WORDS %d", step->scratch_bytes,
         step->record_words);
    for (int i = 0; i < COUNT_OF(files); i++) {
        emit_device_file(source, files[i]);
    }
    for (const wide_code *code = step->codes.at; code < step->codes.at + step->codes.count;
         code++) {
        note_operators(code->block, used);
    }
    emit_operators(&e, used);
    for (int i = 0; i < step->codes.count; i++) {
        const wide_code *code = &step->codes.at[i];
        if (code->tiles) {
            emit_atoms(&e, code->tiles, &atoms);
        }
        emit_heading(&e, code->source, code->name);
        (code->tiles ? emit_tiles : emit_sort)(&s, code, i);
        for (int ring = 0; ring < WIDE_RINGS; ring++) {
            if (wide_code_streams(code, ring)) {
                emit_loader(&s, code, i, ring);
            }
        }
    }
    for (int ring = -1; ring < WIDE_RINGS; ring++) {
        emit_dispatch(&s, ring);
    }
    emit_device_file(source, "steps.cuh");
    emit_device_file(source, "wide_kernel.cuh");
    strbuf_free(&atoms);
    arena_free(&e.arena);
}
