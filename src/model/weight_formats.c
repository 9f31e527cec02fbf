#include "model/weight_formats.h"

#include "base/util.h"

fata_status formats_read(const char *name, format_choice *out, fata_error *err) {
    *out = (format_choice){.automatic = !name || strcmp(name, "auto") == 0};
    if (out->automatic) {
        return FATA_OK;
    }
    for (format_kind kind = FORMAT_PLAIN; kind < FORMAT_COUNT; kind++) {
        if (strcmp(name, format_table[kind].name) == 0) {
            *out = (format_choice){.linear = kind, .packs_head = kind != FORMAT_PLAIN};
            return FATA_OK;
        }
    }
    strbuf names = {0};
    for (format_kind kind = FORMAT_PLAIN; kind < FORMAT_COUNT; kind++) {
        strbuf_printf(&names, kind + 1 < FORMAT_COUNT ? ", %s" : " or %s", format_table[kind].name);
    }
    error_set(err, "the weight format is \"%s\", expected auto%s", name, names.text);
    strbuf_free(&names);
    return FATA_INVALID;
}

static bool can_pack(const format_choice *choice, const node *n) {
    bool kept = false;
    for (int i = 0; i < choice->kept.count; i++) {
        kept |= strcmp(choice->kept.at[i], n->name) == 0;
    }
    return n->type == DTYPE_BF16 && !kept;
}

static weight_format format_for(const format_choice *choice, const step_graph *step,
                                const weight_source *source) {
    const node *n = graph_node(step->graph, source->node);
    bool is_linear = source->kind == WEIGHT_LINEAR;
    if (is_linear && format_is_lossy(choice->linear) &&
        choice->linear != source->stored_format.kind) {
        return format_of(choice->linear);
    }
    bool packs = is_linear ? choice->linear == FORMAT_PACKED
                           : source->kind == WEIGHT_HEAD && choice->packs_head;
    return packs && !source->stored_format.kind && can_pack(choice, n) ? format_of(FORMAT_PACKED)
                                                                       : source->stored_format;
}

void formats_assign(const format_choice *choice, step_graph *step) {
    for (int i = 0; i < step->weights.count; i++) {
        const weight_source *source = &step->weights.at[i];
        step->graph->nodes.at[source->node].format = format_for(choice, step, source);
    }
}

fata_status activations_read(const char *name, activations_choice *out, fata_error *err) {
    static const char *const names[] = {"auto", "exact", "rounded"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        if (!name || strcmp(name, names[i]) == 0) {
            *out = (activations_choice)i;
            return FATA_OK;
        }
    }
    return FAIL(err, FATA_INVALID, "activations is \"%s\", expected auto, exact or rounded", name);
}

bool activations_are_rounded(const format_choice *choice, bool is_gguf, const step_graph *step) {
    for (int i = 0; i < step->weights.count; i++) {
        format_kind kind = graph_node(step->graph, step->weights.at[i].node)->format.kind;
        is_gguf |= !format_is_own(kind) && format_table[kind].map != CODES_FLOAT;
    }
    return choice->activations ? choice->activations == ACTIVATIONS_ROUNDED : is_gguf;
}
