#include "backend/cuda/codegen/emit_call.h"

#include <inttypes.h>

#include "backend/cuda/codegen/records.h"
#include "base/util.h"
#include "ir/cluster.h"

int call_blocks(const plan *p) {
    int blocks = 1;
    for (int id = 0; id < p->tasks.count; id++) {
        blocks = MAX(blocks, p->tasks.at[id].worker + 1);
    }
    return blocks;
}

bool call_polls(const plan *p) {
    return p->mugraph->stage_count > 1 && !p->mugraph->launch.cluster;
}

int call_fences(const plan *p) {
    int fences = 0;
    for (int k = 0; k < p->mugraph->kernels.count; k++) {
        fences += plan_fence_before(p, k);
    }
    return fences;
}

/* As in a record, but an address is the tensor's number. */
static const char *list_words(emitter *e, const plan *p, const mu_kernel *kernel) {
    const block_graph *b = p->mugraph->codes.at[kernel->code];
    const char *text = "0, 0";
    for (int param = 0; param < b->params.count; param++) {
        int tensor = kernel->args[param];
        text = b->params.at[param].role == ROLE_EDGE
                   ? TEXT(e, "%s, %" PRIu32, text, record_edge_word(p, tensor))
                   : TEXT(e, "%s, %d, 0", text, tensor);
    }
    return text;
}

void emit_call_table(emitter *e, const plan *p, const kernel_tiling *tiling) {
    const mugraph *m = p->mugraph;
    emit(e, "\n// ---- The call. It needs %d bytes of dynamic shared memory.",
         tiling->shared_bytes);
    emit(e, "constexpr int BLOCKS = %d, POLLS = %d, FENCES = %d;", call_blocks(p), call_polls(p),
         call_fences(p));
    /* Unrolled, the table folds into the code. Kernels that share code would then repeat it. */
    emit(e, "constexpr int KERNELS = %d, UNROLLED_KERNELS = %d;", m->kernels.count,
         m->kernels.count == m->codes.count ? MAX(m->kernels.count, 1) : 1);
    emit(e,
         "struct call_args {\n    call_head head;\n    void *tensors[%d]; // Inputs, then "
         "outputs.\n};",
         MAX(mugraph_outer_count(m), 1));
    emit(e, "struct kernel_row {\n    int code, first_worker, blocks;\n    bool fenced;\n"
            "    unsigned words[RECORD_WORDS];\n};");
    emit(e, "static __device__ const kernel_row kernel_rows[KERNELS + 1] = {");
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        emit(e, "    {%d, %d, %d, %s, {%s}},", kernel->code, p->tasks.at[p->first_task[k]].worker,
             block_count(m->codes.at[kernel->code]), plan_fence_before(p, k) ? "true" : "false",
             list_words(e, p, kernel));
    }
    emit(e, "};");
}

void emit_call_homes(emitter *e, const mugraph *m) {
    int64_t held = 0;
    for (int tensor = mugraph_outer_count(m); tensor < m->tensors.count; tensor++) {
        const tensor_layout *layout = &m->tensors.at[tensor].layout;
        edge_homes homes;
        cluster_tensor_homes(m, tensor, &homes);
        const char *block = "0";
        const char *word = TEXT(e, "%" PRId64, held);
        int64_t inner = homes.elements;
        for (int i = 0; i < layout->shape.rank; i++) {
            const char *along = TEXT(e, "offset / %" PRId64 " %% %" PRId64, layout->strides[i],
                                     layout->shape.dims[i]);
            inner /= homes.share[i];
            block = TEXT(e, "%s + %s / %" PRId64 " * %d", block, along, homes.share[i],
                         homes.block_stride[i]);
            word = TEXT(e, "%s + %s %% %" PRId64 " * %" PRId64, word, along, homes.share[i], inner);
        }
        emit(e, "struct Homes%d {", tensor);
        emit(e, "    static FN u32 rank(u32 offset) { return (%s) %% CLUSTER; }", block);
        emit(e, "    static FN u32 word(u32 offset) { return %s; }\n};", word);
        held += homes.elements;
    }
}
