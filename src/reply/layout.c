#include "reply/layout.h"

static fata_status compile(layout *l, const tokenizer *tokens, const char *pattern,
                           const char *name_group, delimiter *out, fata_error *err) {
    TRY(pattern ? delimiter_compile(&l->arena, tokens, pattern, name_group, out, err) : FATA_OK);
    for (int i = 0; i < out->markers.count; i++) {
        if (!layout_marker(l, out->markers.at[i].token)) {
            LIST_PUSH(&l->arena, l->markers, out->markers.at[i]);
        }
    }
    return FATA_OK;
}

static delimiter *delimiter_of(region *r, delimiter_role role) {
    if (role < QUOTE_OPEN) {
        return &r->delimiters[role];
    }
    return role == QUOTE_OPEN ? &r->quotes.open : &r->quotes.close;
}

fata_status layout_add(layout *l, const tokenizer *tokens, const region_spec *spec,
                       fata_error *err) {
    region *r = &l->outside;
    if (spec->open) {
        LIST_PUSH(&l->arena, l->regions, (region){0});
        r = &l->regions.at[l->regions.count - 1];
    } else if (r->spec.name_group) {
        return FAIL(err, FATA_INVALID, "two fields have no opening delimiter");
    }
    r->spec = *spec;
    r->spec.name_group = spec->name_group ? spec->name_group : "name";
    for (delimiter_role role = 0; role < DELIMITERS; role++) {
        const char *group = role == KEY || role == PAIR ? "key" : r->spec.name_group;
        TRY(compile(l, tokens, spec->patterns[role], group, delimiter_of(r, role), err));
    }
    return FATA_OK;
}

fata_status layout_set_anchor(layout *l, const tokenizer *tokens, const char *pattern,
                              fata_error *err) {
    return compile(l, tokens, pattern, "name", &l->anchor, err);
}

static void region_free(region *r) {
    for (delimiter_role role = 0; role < DELIMITERS; role++) {
        delimiter_free(delimiter_of(r, role));
    }
}

void layout_free(layout *l) {
    for (int i = 0; i < l->regions.count; i++) {
        region_free(&l->regions.at[i]);
    }
    region_free(&l->outside);
    delimiter_free(&l->anchor);
    arena_free(&l->arena);
    *l = (layout){0};
}

bool layout_has_calls(const layout *l) {
    for (int i = 0; i < l->regions.count; i++) {
        if (region_is_call(&l->regions.at[i])) {
            return true;
        }
    }
    return false;
}

const marker *layout_marker(const layout *l, int32_t token) {
    for (int i = 0; i < l->markers.count; i++) {
        if (l->markers.at[i].token == token) {
            return &l->markers.at[i];
        }
    }
    return NULL;
}
