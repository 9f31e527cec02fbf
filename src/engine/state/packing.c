#include "engine/state/packing.h"

#include "base/util.h"
#include "passes/shard/shard.h"

/* With smaller matrices, a stage's time is that of its hand-over, so packing gains nothing. */
static const double LEAST_MEAN_BYTES = 12e6;
/* Packing must shrink the matrices to this share, or padding to whole qblocks has eaten the
 * gain. */
static const double MOST_PACKED_SHARE = 0.87;
/* Shorter rows leave the ring's slots so empty that the number of slots sets the time, and not the
 * bytes. */
enum { LEAST_COLUMNS = 768 };

typedef struct {
    double count, stored, packed;
    double saved; /* The bytes saved in matrices of at least LEAST_COLUMNS. */
} matrix_sizes;

static void add_matrix(matrix_sizes *sizes, const node *n) {
    const int64_t *last = &n->shape.dims[n->shape.rank - 1];
    double count = n->shape.rank == 3 ? (double)n->shape.dims[0] : 1;
    int64_t qblocks = ceil_div(last[-1], QBLOCK_ROWS) * ceil_div(last[0], QBLOCK_COLUMNS);
    double stored = (double)shape_elements(&n->shape) * dtype_table[n->type].bytes;
    double packed = count * (double)format_bytes(format_of(FORMAT_PACKED), qblocks);
    sizes->count += count;
    sizes->stored += stored;
    sizes->packed += packed;
    sizes->saved += last[0] >= LEAST_COLUMNS ? stored - packed : 0;
}

static bool gains(const matrix_sizes *sizes) {
    return sizes->count > 0 && sizes->stored >= LEAST_MEAN_BYTES * sizes->count &&
           sizes->stored - sizes->saved <= MOST_PACKED_SHARE * sizes->stored;
}

void packing_choose(const step_graph *step, format_choice *formats) {
    matrix_sizes linears = {0};
    matrix_sizes head = {0};
    for (int i = 0; i < step->weights.count; i++) {
        const weight_source *source = &step->weights.at[i];
        const node *n = graph_node(step->graph, source->node);
        if (source->kind >= WEIGHT_LINEAR && n->type == DTYPE_BF16 && !n->format.kind) {
            add_matrix(source->kind == WEIGHT_HEAD ? &head : &linears, n);
        }
    }
    formats->packs_head = gains(&head);
    formats->linear = gains(&linears) ? FORMAT_PACKED : FORMAT_PLAIN;
}

static bool has_failed(const model_tensors *t, int tensor) {
    const tensor_layout *layout = &t->mugraph->tensors.at[tensor].layout;
    return layout->format.kind == FORMAT_PACKED &&
           (int64_t)t->counts[tensor].spills > format_spill_capacity(layout_qblocks(layout));
}

bool packing_has_failed(const fata_model *m) {
    bool failed = false;
    for (int i = 0; i < m->tensors.mugraph->tensors.count; i++) {
        failed |= has_failed(&m->tensors, i);
    }
    return failed;
}

static void keep(fata_model *m, const char *name) {
    arena *a = &m->source.arena;
    name = arena_strndup(a, name, strcspn(name, SHARD_MARK));
    for (int i = 0; i < m->source.formats.kept.count; i++) {
        if (strcmp(m->source.formats.kept.at[i], name) == 0) {
            return;
        }
    }
    LIST_PUSH(a, m->source.formats.kept, name);
}

/* Matrices that one kernel streams side by side, as gate and up, must have the same layout. So
 * where one has failed to pack, all stay as stored. */
bool packing_keep_failed(fata_model *m) {
    const mugraph *kernels = m->tensors.mugraph;
    const mu_tensor *tensors = kernels->tensors.at;
    int before = m->source.formats.kept.count;
    for (int k = 0; k < kernels->kernels.count; k++) {
        const int *args = kernels->kernels.at[k].args;
        int count = kernels->codes.at[kernels->kernels.at[k].code]->params.count;
        for (int p = 0; p < count; p++) {
            for (int q = 0; q < count && has_failed(&m->tensors, args[p]); q++) {
                if (memcmp(&tensors[args[p]].layout, &tensors[args[q]].layout,
                           sizeof(tensor_layout)) == 0) {
                    keep(m, tensors[args[q]].name);
                }
            }
        }
    }
    return m->source.formats.kept.count > before;
}

typedef struct {
    double weights, bytes, exceptions;
    weight_format formats[FORMAT_COUNT]; /* Those that occur, by kind. */
} format_total;

static void describe_total(const format_total *total, strbuf *out) {
    for (int kind = 0, count = 0; kind < FORMAT_COUNT; kind++) {
        if (total->formats[kind].kind) {
            strbuf_puts(out, count++ ? " + " : "");
            format_print(total->formats[kind], out);
        }
    }
    strbuf_printf(out, ", %.2f bits a weight", 8 * total->bytes / total->weights);
    if (total->formats[FORMAT_PACKED].kind) {
        strbuf_printf(out, ", %.2f exceptions in 10,000", 1e4 * total->exceptions / total->weights);
    }
}

const char *packing_describe(fata_model *m) {
    const model_tensors *t = &m->tensors;
    const step_graph *step = &m->buckets[0].step;
    const format_choice *formats = &m->source.formats;
    format_total linears = {0};
    format_total head = {0};
    const weight_source *source = step->weights.at;
    for (int i = 0; i < t->mugraph->tensors.count; i++) {
        const tensor_layout *layout = &t->mugraph->tensors.at[i].layout;
        if (layout->role != ROLE_WEIGHT) {
            continue;
        }
        weight_kind kind = source++->kind;
        format_total *total = kind == WEIGHT_HEAD ? &head : &linears;
        if (layout->format.kind && kind != WEIGHT_EMBEDDING) {
            total->formats[layout->format.kind] = layout->format;
            total->weights += (double)shape_elements(&layout->shape);
            total->bytes += tensors_streamed_bytes(t, i);
            total->exceptions += (double)t->counts[i].exceptions;
        }
    }
    strbuf text = {0};
    if (linears.weights > 0) {
        describe_total(&linears, &text);
    } else {
        strbuf_puts(&text, format_table[FORMAT_PLAIN].name);
    }
    if (head.weights > 0) {
        strbuf_puts(&text, "; the head is ");
        describe_total(&head, &text);
    }
    if (formats->kept.count) {
        strbuf_printf(&text, "; matrices that pack badly and stay as stored: %d",
                      formats->kept.count);
    }
    const char *copy = arena_printf(&m->source.arena, "%s", text.text);
    strbuf_free(&text);
    return copy;
}
