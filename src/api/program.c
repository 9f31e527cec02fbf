/* fata_program: a tensor program, compiled for calls on the caller's own tensors. */
#include <stdlib.h>

#include "api/arguments.h"
#include "compile/compile.h"
#include "engine/device.h"
#include "ir/text/parse.h"
#include "search/tuning.h"

struct fata_program {
    arena arena;
    opened_device device;
    compile_target target;
    plan plan;
    program *loaded;
    fata_tensor *tensors;
    int tensor_count;
    strbuf warnings;
};

static void describe_tensors(fata_program *p) {
    const mugraph *m = p->plan.mugraph;
    p->tensor_count = mugraph_outer_count(m);
    p->tensors = ARENA_NEW(&p->arena, fata_tensor, p->tensor_count);
    for (int i = 0; i < p->tensor_count; i++) {
        const tensor_layout *layout = &m->tensors.at[i].layout;
        p->tensors[i] = (fata_tensor){
            .name = m->tensors.at[i].name,
            .role = role_names[layout->role],
            .type = dtype_table[layout->type].name,
            .rank = (int32_t)layout->shape.rank,
            .page_length = layout->page_length,
            .dims = layout->shape.dims,
            .strides = layout->strides,
        };
    }
}

static fata_status open_program(fata_program *p, const char *path,
                                const fata_program_options *options, fata_error *err) {
    graph *g;
    TRY(program_read(path, &p->arena, &g, err));
    TRY(device_open(options->device, options->threads, &p->device, err));
    backend *b = p->device.backend;
    p->target = target_for_calls(b->target);
    tuning stored = tuning_locate(g, &p->target, &p->arena);
    if (!options->no_tuning) {
        TRY(tuning_read(&stored, &p->arena, err));
    }
    TRY(compile_tuned(&stored, 0, g, &p->target, (compile_settings){0}, &p->arena, &p->plan, err));
    describe_tensors(p);
    if (p->target.warn) {
        p->target.warn(p->target.device, p->plan.mugraph, &p->warnings);
    }
    return b->calls->load(b, &p->plan, NULL, &(program_options){.next_tokens = -1}, &p->loaded,
                          err);
}

fata_status fata_program_open(const char *path, const fata_program_options *options,
                              fata_program **out, fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(path);
    fata_program_options own;
    TRY(sized_read(&own, sizeof own, options, "fata_program_options", err));
    /* The caller's addresses are of one device, so there is no falling back on another. */
    if (device_is_auto(own.device)) {
        return FAIL(err, FATA_INVALID, "a program needs its device: cpu, cuda or cuda:N");
    }
    fata_program *p = xcalloc(1, sizeof *p);
    fata_status status = open_program(p, path, &own, err);
    if (status != FATA_OK) {
        fata_program_close(p);
        return status;
    }
    *out = p;
    return FATA_OK;
}

void fata_program_close(fata_program *compiled) {
    if (!compiled) {
        return;
    }
    device_close(&compiled->device, compiled->loaded);
    strbuf_free(&compiled->warnings);
    arena_free(&compiled->arena);
    free(compiled);
}

const fata_tensor *fata_program_tensor(const fata_program *compiled, size_t index) {
    return compiled && index < (size_t)compiled->tensor_count ? &compiled->tensors[index] : NULL;
}

const char *fata_program_warnings(const fata_program *compiled) {
    return compiled ? compiled->warnings.text : NULL;
}

fata_status fata_program_launch(fata_program *compiled, void *const *addresses, size_t count,
                                void *stream, fata_error *err) {
    REQUIRE(compiled);
    REQUIRE(addresses);
    if (count != (size_t)compiled->tensor_count) {
        return FAIL(err, FATA_INVALID, "there are %zu addresses, but the program has %d tensors",
                    count, compiled->tensor_count);
    }
    for (size_t i = 0; i < count; i++) {
        bool by_value = compiled->plan.mugraph->tensors.at[i].layout.role == ROLE_SCALAR;
        if (!by_value && (!addresses[i] || (uintptr_t)addresses[i] % CALL_ALIGNMENT != 0)) {
            return FAIL(err, FATA_INVALID, "the address of %s is %s", compiled->tensors[i].name,
                        addresses[i] ? "no multiple of 16" : "NULL");
        }
    }
    return compiled->device.backend->calls->call(compiled->loaded, addresses, stream, err);
}

fata_status fata_program_wait(fata_program *compiled, void *stream, fata_error *err) {
    REQUIRE(compiled);
    return compiled->device.backend->calls->wait(compiled->loaded, stream, err);
}
