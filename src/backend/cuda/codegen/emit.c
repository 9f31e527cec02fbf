/* Puts a kernel's source together: sizes, primitives, one function a block graph, and the loop. */
#include "backend/cuda/codegen/emit_call.h"
#include "backend/cuda/codegen/emit_tasks.h"
#include "backend/cuda/codegen/launches.h"
#include "backend/cuda/codegen/source.h"
#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "backend/cuda/codegen/wide/jobs.h"
#include "base/util.h"
#include "tile/text/text.h"

static void emit_code(emitter *e, const block_graph *b, int code, const code_tiling *t) {
    e->routed = t->loads.routed;
    emit_function(e, t->tiles ? t->tiles->block : b, TEXT(e, "run_b%d", code), false);
    if (t->kind == TILED_CONTRACTION) {
        emit_contraction(e, &t->contraction);
    } else if (t->kind == TILED_ATTENTION) {
        emit_attention(e, &t->attention);
    } else {
        emit_tile_task(e, t->tiles);
    }
    emit_close(e);
    if (t->kind == TILED_PROGRAM) {
        return;
    }
    emit(e, "\n");
    emit_function(e, b, TEXT(e, "load_b%d", code), true);
    if (t->kind == TILED_CONTRACTION) {
        emit_contraction_loads(e, &t->contraction);
    } else {
        emit_attention_loads(e, &t->attention);
    }
    emit_close(e);
}

static void emit_dispatch(emitter *e, const mugraph *m, const kernel_tiling *tiling, bool loads) {
    const char *verb = loads ? "load" : "run";
    emit_open(e, 0, "\nFN void %s_task(%s &w, int code, int block)", verb,
              loads ? "Loader" : "Consumer");
    emit_open(e, 0, "switch (code)");
    for (int code = 0; code < m->codes.count; code++) {
        if (!loads || tiling->codes[code].kind != TILED_PROGRAM) {
            emit(e, "case %d: return %s_b%d(w, block);", code, verb, code);
        }
    }
    emit_close(e);
    emit_close(e);
}

static bool uses(const mugraph *m, const kernel_tiling *tiling, unsigned kind) {
    bool used = false;
    for (int code = 0; code < m->codes.count; code++) {
        used |= tiling->codes[code].kind == kind;
    }
    return used;
}

typedef struct {
    bool routes, ranking;
} contraction_parts;

static contraction_parts parts_used(const mugraph *m, const kernel_tiling *tiling) {
    contraction_parts used = {0};
    for (const code_tiling *t = tiling->codes; t < tiling->codes + m->codes.count; t++) {
        if (t->kind == TILED_CONTRACTION) {
            used.routes |= t->loads.routed;
            used.ranking |= t->contraction.form.ranked != 0;
        }
    }
    return used;
}

static bool has_coded(const mugraph *m) {
    bool found = false;
    for (int i = 0; i < m->tensors.count; i++) {
        found |= m->tensors.at[i].layout.format.kind != FORMAT_PLAIN;
    }
    return found;
}

static void emit_primitives(emitter *e, const plan *p, const kernel_tiling *tiling) {
    const mugraph *m = p->mugraph;
    emit_device_file(e->out, "step.h");
    emit_device_file(e->out, "sampling.h");
    emit_device_file(e->out, "abi.h");
    if (m->launch.called) {
        emit_call_table(e, p, tiling);
    }
    contraction_parts parts = parts_used(m, tiling);
    const struct {
        const char *name;
        bool needed;
    } files[] = {
        {"base.cuh", true},
        {"qblock.h", uses(m, tiling, TILED_CONTRACTION) || has_coded(m)},
        {"formats.cuh", uses(m, tiling, TILED_CONTRACTION) || has_coded(m)},
        {"worker.cuh", true},
        {"mbarrier.cuh", true},
        {"ring.cuh", true},
        {"cluster.cuh", m->launch.cluster > 0},
        {"edge.cuh", true},
        {"ranks.cuh", mugraph_ranks(m) > 1},
        {"reduce.cuh", true},
        {"random.h", !m->launch.called},
        {"sampler.h", !m->launch.called},
        {"sample.cuh", !m->launch.called},
        {"contraction.cuh", uses(m, tiling, TILED_CONTRACTION)},
        {"routes.cuh", parts.routes},
        {"ranking.cuh", parts.ranking},
        {"attention.cuh", uses(m, tiling, TILED_ATTENTION)},
        {"tiles.cuh", uses(m, tiling, TILED_PROGRAM)},
    };
    for (int i = 0; i < COUNT_OF(files); i++) {
        if (files[i].needed) {
            emit_device_file(e->out, files[i].name);
        }
    }
}

static tile_listing list_launches(const launch_tiling *t, arena *a) {
    tile_listing all = {0};
    for (int i = 0; i < t->codes.count; i++) {
        const launch_code *code = &t->codes.at[i];
        for (int pass = 0; pass < code->pass_count; pass++) {
            LIST_PUSH(a, all, (tile_entry){i, code->name, code->passes[pass]});
        }
    }
    return all;
}

static tile_listing list_jobs(const wide_step *step, arena *a) {
    tile_listing all = {0};
    for (const wide_code *code = step->codes.at; code < step->codes.at + step->codes.count;
         code++) {
        if (code->tiles) {
            LIST_PUSH(a, all, (tile_entry){code->source, code->name, code->tiles});
        }
    }
    return all;
}

static tile_listing list_tasks(const mugraph *m, const kernel_tiling *t, arena *a) {
    tile_listing all = {0};
    for (int i = 0; i < m->codes.count; i++) {
        LIST_PUSH(a, all, (tile_entry){i, mugraph_first_user(m, i)->name, t->codes[i].tiles});
    }
    return all;
}

static fata_status emit_separately(const cuda_device *device, const mugraph *m, strbuf *source,
                                   fata_error *err) {
    arena scratch = {0};
    launch_tiling tiling;
    fata_status status;
    TRY_OR_DONE(tile_launches(device, m, &scratch, &tiling, err));
    emit_launches(device, &tiling, source);
done:
    arena_free(&scratch);
    return status;
}

static fata_status emit_widely(const cuda_device *device, const plan *p, bool profile,
                               strbuf *source, fata_error *err) {
    arena scratch = {0};
    wide_step step;
    fata_status status = wide_step_choose(device, p, &scratch, &step, err);
    if (status == FATA_OK) {
        emit_wide_step(device, p, &step, profile, source);
    }
    arena_free(&scratch);
    return status;
}

fata_status cuda_emit(const cuda_device *device, const plan *p, bool profile, strbuf *source,
                      fata_error *err) {
    const mugraph *m = p->mugraph;
    if (m->launch.separate) {
        return emit_separately(device, m, source, err);
    }
    if (m->launch.wide_rows) {
        return emit_widely(device, p, profile, source, err);
    }
    emitter e = {.out = source, .called = m->launch.called};
    kernel_tiling tiling;
    fata_status status;
    TRY_OR_DONE(tiling_choose(device, m, &e.arena, &tiling, err));
    for (int code = 0; code < m->codes.count; code++) {
        TRY_OR_DONE(check_tiles(tiling.codes[code].tiles, code, err));
    }
    emit_step_settings(&e, device, p, profile);
    emit(&e, "#define WIDE 0\n#define RING_SLOTS %d\n#define IN_FLIGHT %d", tiling.ring_slots,
         tiling.in_flight);
    emit(&e, "#define SCRATCH_BYTES %d\n#define RECORD_WORDS %d", tiling.scratch_bytes,
         tiling.record_words);
    emit(&e, "#define SLOT_BYTES %d\n#define LOADERS %d\n#define THREADS %d", tiling.slot_bytes,
         tiling.loaders, tiling_threads(&tiling, e.called));
    emit(&e, "#define CALLED %d\n#define CLUSTER %d\n#define HELD_WORDS %d", e.called,
         m->launch.cluster, tiling.held_words);
    emit(&e, "#define ROUTED %d\n#define DEEP_IN_FLIGHT %d", parts_used(m, &tiling).routes,
         tiling.deep_in_flight);
    emit_primitives(&e, p, &tiling);
    bool used[OP_COUNT] = {0};
    for (int code = 0; code < m->codes.count; code++) {
        const tile_program *tiles = tiling.codes[code].tiles;
        note_operators(tiles ? tiles->block : m->codes.at[code], used);
    }
    emit_operators(&e, used);
    if (m->launch.cluster) {
        emit_call_homes(&e, m);
    }
    for (int code = 0; code < m->codes.count; code++) {
        e.held = m->launch.cluster ? m->kernels.at[code].args : NULL;
        emit_heading(&e, code, mugraph_first_user(m, code)->name);
        emit_code(&e, m->codes.at[code], code, &tiling.codes[code]);
    }
    emit_dispatch(&e, m, &tiling, false);
    emit_dispatch(&e, m, &tiling, true);
    if (!e.called) {
        emit_device_file(source, "steps.cuh");
    }
    emit_device_file(source, e.called ? "call.cuh" : "kernel.cuh");
done:
    arena_free(&e.arena);
    return status;
}

fata_status cuda_print_tiles(const cuda_device *device, const plan *p, strbuf *out,
                             fata_error *err) {
    const mugraph *m = p->mugraph;
    arena scratch = {0};
    launch_tiling launches = {0};
    kernel_tiling tasks = {0};
    wide_step wide = {0};
    fata_status status = m->launch.separate    ? tile_launches(device, m, &scratch, &launches, err)
                         : m->launch.wide_rows ? wide_step_choose(device, p, &scratch, &wide, err)
                                               : tiling_choose(device, m, &scratch, &tasks, err);
    if (status == FATA_OK) {
        tile_listing all = m->launch.separate    ? list_launches(&launches, &scratch)
                           : m->launch.wide_rows ? list_jobs(&wide, &scratch)
                                                 : list_tasks(m, &tasks, &scratch);
        tile_print(&all, out);
    }
    arena_free(&scratch);
    return status;
}
