#include "model/stored.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "checkpoint/quantized/matrix.h"
#include "gguf/mixes.h"
#include "model/excerpt.h"

typedef struct {
    const weight_store *store;
    const checkpoint *checkpoint;
    arena *arena;
    found_weight *all; /* Those before the one in hand are filled. */
    fata_error *err;
    /* What a mix goes by. */
    int layers;
    bool is_tied;
} finder;

const char *stored_module_name(const char *matrix, arena *a) {
    return arena_strndup(a, matrix, strlen(matrix) - strlen(".weight"));
}

weight_source stored_plain_source(weight_part part, arena *a) {
    return (weight_source){
        .parts = arena_copy(a, &part, sizeof part), .part_count = 1, .deviation = 0.02F};
}

fata_status stored_find_plain(const checkpoint *c, const char *name, const shape *s, dtype *type,
                              weight_part *out, fata_error *err) {
    stored_tensor stored = {.type = *type};
    TRY(c ? checkpoint_get(c, name, (int)s->rank, s->dims, &stored, err) : FATA_OK);
    *type = stored.type;
    *out = (weight_part){stored.bytes, stored.external, stored.file, .head_rows = stored.head_rows};
    return FATA_OK;
}

static bool is_stored(const finder *f, const char *name) {
    return f->checkpoint && checkpoint_has(f->checkpoint, name);
}

/* Finds how a matrix is quantised, or NULL if it is not. The checkpoint's tensors win over the
 * config's lists of modules, which tools interpret differently. If the config lists the matrix and
 * the checkpoint has no plain one either, the scheme is returned only if `required`. */
static const quantized_scheme *find_scheme(const finder *f, const char *name, bool required) {
    const quantization *q = &f->store->quantization;
    if (!q->method) {
        return NULL;
    }
    const char *module = stored_module_name(name, f->arena);
    const quantized_scheme *listed = quantization_find(q, module, "Linear");
    const quantized_scheme *scheme = listed ? listed : q->only;
    if (scheme && f->checkpoint && quantized_is_stored(f->checkpoint, scheme, module, f->arena)) {
        return scheme;
    }
    return required && !is_stored(f, name) ? listed : NULL;
}

/* A column order for a random model with desc_act. There is one for each input width, because in
 * real checkpoints the layers that share an input also share an order. */
static const int32_t *random_order(const finder *f, const found_weight *w, int64_t inputs) {
    for (const found_weight *earlier = f->all; earlier < w; earlier++) {
        if (earlier->order && earlier->node->shape.dims[1] == inputs) {
            return earlier->order;
        }
    }
    int32_t *order = ARENA_NEW(f->arena, int32_t, inputs);
    for (uint32_t i = 0; i < inputs; i++) {
        uint64_t other = random_bits(0, i) % (i + 1);
        order[i] = order[other];
        order[other] = (int32_t)i;
    }
    return order;
}

/* The format of a matrix that a GGUF file has in blocks, or that a random model's mix gives it. */
static format_kind find_block_format(const finder *f, const found_weight *w, const char *name) {
    const weight_mix *mix = f->store->mix;
    if (!mix) {
        return quantized_blocks_format(f->checkpoint, name);
    }
    weight_kind kind = w->binding->kind;
    format_kind format = kind == WEIGHT_LINEAR   ? mix_linear_format(mix, name, f->layers)
                         : kind == WEIGHT_ROUTER ? FORMAT_PLAIN
                         : kind == WEIGHT_HEAD || f->is_tied ? mix->head
                                                             : mix->embedding;
    return mix_fit_format(format, w->node->shape.dims[w->node->shape.rank - 1]);
}

/* The matrix `name`, which is `w`, a part of it, or has it as bands. */
static fata_status find_matrix(const finder *f, const found_weight *w, const char *name,
                               stored_matrix *out) {
    const int64_t *last = &w->node->shape.dims[w->node->shape.rank - 1];
    const weight_excerpt *bands = &w->binding->excerpt;
    int64_t outputs = bands->kind ? w->node->shape.dims[0] * bands->step : last[-1];
    int64_t inputs = last[0];
    const quantized_scheme *scheme = find_scheme(f, name, w->binding->kind != WEIGHT_ROUTER);
    format_kind blocks = find_block_format(f, w, name);
    if (!scheme && !blocks) {
        *out = (stored_matrix){.type = w->node->type};
        return stored_find_plain(f->checkpoint, name, &SHAPE(outputs, inputs), &out->type,
                                 &out->part, f->err);
    }
    *out = (stored_matrix){.format = blocks ? format_of(blocks) : quantized_format(scheme),
                           .type = DTYPE_BF16};
    if (!f->checkpoint) {
        bool reorders = !blocks && scheme->reorders && scheme->block_columns < inputs;
        out->order = reorders && inputs <= CONFIG_MAX_SIZE ? random_order(f, w, inputs) : NULL;
        return FATA_OK;
    }
    quantized_matrix *m = ARENA_NEW(f->arena, quantized_matrix, 1);
    *m = (quantized_matrix){.outputs = outputs, .inputs = inputs};
    TRY(blocks ? quantized_find_blocks(f->checkpoint, name, m, f->err)
               : quantized_find(f->checkpoint, scheme, stored_module_name(name, f->arena), f->arena,
                                m, f->err));
    out->part = (weight_part){.read_tiles = quantized_read_tiles, .context = m};
    out->order = m->order;
    return FATA_OK;
}

static fata_status find_linear(const finder *f, found_weight *w, weight_part *part) {
    stored_matrix m;
    TRY(find_matrix(f, w, w->node->name, &m));
    w->type = m.type;
    w->source.stored_format = m.format;
    w->order = m.order;
    *part = m.part;
    return FATA_OK;
}

static void print_form(const stored_matrix *m, strbuf *out) {
    if (m->format.kind) {
        format_print(m->format, out);
    } else {
        strbuf_puts(out, dtype_table[m->type].name);
    }
}

/* Checks that an expert's matrix can be stacked with expert 0's. */
static fata_status check_alike(const finder *f, const char *name, const stored_matrix *m,
                               const stored_matrix *first) {
    if (m->order) {
        return FAIL(f->err, FATA_UNSUPPORTED,
                    "%s is quantised in activation order (desc_act or actorder), which Fata "
                    "does not support in experts",
                    stored_module_name(name, f->arena));
    }
    if (m->type == first->type && format_equal(m->format, first->format)) {
        return FATA_OK;
    }
    strbuf forms = {0};
    print_form(m, &forms);
    strbuf_puts(&forms, ", but that of expert 0 is ");
    print_form(first, &forms);
    error_set(f->err, "%s is %s; a layer's experts need one type and format",
              stored_module_name(name, f->arena), forms.text);
    strbuf_free(&forms);
    return FATA_UNSUPPORTED;
}

/* A stack whose matrices are tensors of their own, which may be quantised. */
static fata_status find_separate(const finder *f, found_weight *w, weight_part *parts) {
    const weight_binding *b = w->binding;
    stored_matrix first = {0};
    /* Random matrices are all alike. */
    for (int i = 0; i < (f->checkpoint ? w->source.part_count : 1); i++) {
        const char *name = arena_printf(f->arena, "%s%d%s", b->before_index, i, b->after_index);
        stored_matrix m;
        TRY(find_matrix(f, w, name, &m));
        first = i ? first : m;
        TRY(check_alike(f, name, &m, &first));
        parts[i] = m.part;
    }
    w->type = first.type;
    w->source.stored_format = first.format;
    return FATA_OK;
}

static fata_status find_excerpt(const finder *f, found_weight *w) {
    if (w->binding->excerpt.kind == EXCERPT_COLUMNS) {
        return excerpt_find_columns(f->store, w, f->arena, f->err);
    }
    stored_matrix whole;
    TRY(find_matrix(f, w, w->binding->excerpt.tensor, &whole));
    return excerpt_find_bands(f->store, &whole, w, f->arena, f->err);
}

static fata_status find_stack(const finder *f, found_weight *w) {
    const shape *s = &w->node->shape;
    weight_part *parts = ARENA_NEW(f->arena, weight_part, s->dims[0]);
    w->source.parts = parts;
    w->source.part_count = s->dims[0];
    if (w->binding->before_index) {
        return find_separate(f, w, parts);
    }
    TRY(stored_find_plain(f->checkpoint, w->node->name, s, &w->type, parts, f->err));
    int64_t matrix_bytes = s->dims[1] * s->dims[2] * dtype_table[w->type].bytes;
    for (int i = 1; i < s->dims[0] && parts->bytes; i++) {
        parts[i] = *parts;
        parts[i].bytes = (const char *)parts->bytes + i * matrix_bytes;
    }
    return FATA_OK;
}

static fata_status compare_stored(const weight_part *a, const weight_part *b, size_t size,
                                  bool *equal, fata_error *err) {
    enum { BUFFER_BYTES = 64 << 10 };
    char *buffers = xcalloc(2, BUFFER_BYTES);
    fata_status status = FATA_OK;
    *equal = true;
    for (size_t at = 0; at < size && *equal; at += BUFFER_BYTES) {
        size_t count = MIN(size - at, BUFFER_BYTES);
        TRY_OR_DONE(
            file_image_copy(a->file, (const char *)a->bytes + at, count, buffers, NULL, err));
        TRY_OR_DONE(file_image_copy(b->file, (const char *)b->bytes + at, count, buffers + count,
                                    NULL, err));
        *equal = memcmp(buffers, buffers + count, count) == 0;
    }
done:
    free(buffers);
    return status;
}

static fata_status is_copy(const finder *f, const found_weight *head, const found_weight *table,
                           bool *equal) {
    const weight_part *own = head->source.parts;
    bool alike = own->bytes && head->type == table->type &&
                 shape_equal(&head->node->shape, &table->node->shape);
    /* External weights are compared by address. The host may be unable to read them, and two that
     * are equal now may be updated separately. */
    *equal = alike && own->external && own->bytes == table->source.parts->bytes;
    if (!alike || own->external || head->binding->tied_to != table->binding->node) {
        return FATA_OK;
    }
    int64_t bytes = shape_elements(&head->node->shape) * dtype_table[head->type].bytes;
    return compare_stored(own, table->source.parts, (size_t)bytes, equal, f->err);
}

/* As in transformers, a stored head that differs from the embedding wins over the tie. */
static fata_status find_head(const finder *f, found_weight *w, weight_part *part) {
    const char *name = w->node->name;
    bool is_absent = w->binding->tied_to && !is_stored(f, name) && !find_scheme(f, name, false);
    TRY(is_absent ? FATA_OK : find_linear(f, w, part));
    for (found_weight *table = f->all; table < w && !w->same; table++) {
        bool same = w->binding->tied_to == table->binding->node;
        if (table->binding->kind != WEIGHT_EMBEDDING) {
            continue;
        }
        TRY(is_absent ? FATA_OK : is_copy(f, w, table, &same));
        if (same) {
            w->same = table;
            w->type = table->type;
            table->source.kind = WEIGHT_HEAD;
        }
    }
    return FATA_OK;
}

/* Refuses a config that quantises a weight that Fata reads only plain. */
static fata_status check_quantization(const finder *f, const found_weight *w) {
    const quantization *q = &f->store->quantization;
    const char *source = f->store->config->source;
    if (w->binding->transposed && f->store->mix) {
        return FAIL(f->err, FATA_UNSUPPORTED,
                    "%s: a family that stores its matrices as [inputs, outputs] takes no label",
                    source);
    }
    if (w->binding->transposed && q->method) {
        return FAIL(f->err, FATA_UNSUPPORTED,
                    "%s: quantization_config is set, but Fata reads no quantised checkpoint of a "
                    "family that stores its matrices as [inputs, outputs]",
                    source);
    }
    if (w->binding->kind != WEIGHT_EMBEDDING) {
        return FATA_OK;
    }
    const char *module = stored_module_name(w->node->name, f->arena);
    return quantization_find(q, module, "Embedding")
               ? FAIL(
                     f->err, FATA_UNSUPPORTED,
                     "%s: quantization_config targets %s, but Fata supports no quantised embedding",
                     source, module)
               : FATA_OK;
}

static fata_status find_weight(const finder *f, found_weight *w) {
    const weight_binding *b = w->binding;
    w->type = w->node->type;
    w->source = stored_plain_source((weight_part){.bytes = b->values}, f->arena);
    weight_part *part = (weight_part *)w->source.parts;
    w->source.kind = b->kind;
    w->source.replicated = b->replicated;
    if (b->kind == WEIGHT_GAIN) {
        w->source.mean = 1;
        w->source.deviation = 0.1F;
    }
    w->source.deviation = b->deviation != 0 ? b->deviation : w->source.deviation;
    TRY(check_quantization(f, w));
    if (b->kind == WEIGHT_TABLE) {
        return FATA_OK;
    }
    if (b->kind == WEIGHT_EMBEDDING && find_block_format(f, w, w->node->name)) {
        return find_linear(f, w, part);
    }
    if (b->kind < WEIGHT_ROUTER || b->transposed) {
        return stored_find_plain(f->checkpoint, w->node->name, &w->node->shape, &w->type, part,
                                 f->err);
    }
    return b->excerpt.kind            ? find_excerpt(f, w)
           : w->node->shape.rank == 3 ? find_stack(f, w)
           : b->kind == WEIGHT_HEAD   ? find_head(f, w, part)
                                      : find_linear(f, w, part);
}

fata_status stored_find(const weight_store *store, const manifest_module *module, arena *a,
                        found_weight **out, fata_error *err) {
    *out = ARENA_NEW(a, found_weight, module->weights.count);
    finder f = {store, store->checkpoint, a, *out, .err = err};
    for (int i = 0; i < module->weights.count && store->mix; i++) {
        const weight_binding *b = &module->weights.at[i];
        f.layers = MAX(f.layers, mix_layer_of(graph_node(module->graph, b->node)->name) + 1);
        f.is_tied |= b->tied_to != 0;
    }
    for (int i = 0; i < module->weights.count; i++) {
        const weight_binding *b = &module->weights.at[i];
        f.all[i] = (found_weight){b, .node = graph_node(module->graph, b->node)};
        TRY(find_weight(&f, &f.all[i]));
    }
    return FATA_OK;
}
