#include "backend/cuda/codegen/warnings.h"

#include "backend/cuda/codegen/launches.h"
#include "backend/cuda/codegen/tiling.h"
#include "tile/floor.h"

/* A program's kernels mostly have no names, but its outputs do. */
static void name_kernel(const mugraph *m, const mu_kernel *kernel, strbuf *out) {
    const block_graph *b = m->codes.at[kernel->code];
    const char *name = kernel->name;
    for (int i = 0; i < b->stores.count; i++) {
        const mu_tensor *t = &m->tensors.at[kernel->args[b->stores.at[i].param]];
        name = t->layout.role == ROLE_OUTPUT ? t->name : name;
    }
    if (*name && *name != '.') {
        strbuf_puts(out, " (");
        for (; *name; name++) {
            strbuf_append(out, (unsigned char)*name < ' ' ? " " : name, 1);
        }
        strbuf_puts(out, ")");
    }
}

static void warn_of(const mugraph *m, const mu_kernel *kernel, const tile_program *p, strbuf *out) {
    strbuf why = {0};
    if (p && tile_explain(p, &why)) {
        strbuf_printf(out, "warning: kernel b%d", kernel->code);
        name_kernel(m, kernel, out);
        strbuf_printf(out, " takes %s\n", why.text);
    }
    strbuf_free(&why);
}

static void warn_of_launches(const mugraph *m, const launch_tiling *t, strbuf *out) {
    for (int i = 0; i < t->codes.count; i++) {
        for (int pass = 0; pass < t->codes.at[i].pass_count; pass++) {
            warn_of(m, mugraph_first_user(m, i), t->codes.at[i].passes[pass], out);
        }
    }
}

void cuda_warn(const void *device, const mugraph *m, strbuf *out) {
    arena scratch = {0};
    launch_tiling launches;
    kernel_tiling tasks;
    if (m->launch.separate) {
        if (tile_launches(device, m, &scratch, &launches, NULL) == FATA_OK) {
            warn_of_launches(m, &launches, out);
        }
    } else if (tiling_choose(device, m, &scratch, &tasks, NULL) == FATA_OK) {
        for (int i = 0; i < m->codes.count; i++) {
            warn_of(m, mugraph_first_user(m, i), tasks.codes[i].tiles, out);
        }
    }
    arena_free(&scratch);
}
