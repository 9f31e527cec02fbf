#include "compile/describe.h"

#include "base/util.h"
#include "ir/forms.h"

enum { MOST_DESCRIBED = 6 };

static bool has_code(const mugraph *m, const block_graph *b) {
    for (int i = 0; m && i < m->codes.count; i++) {
        if (block_equal(m->codes.at[i], b)) {
            return true;
        }
    }
    return false;
}

/* A launch of its own is always tiles. */
static void describe_code(const block_graph *b, bool separate, strbuf *out) {
    contraction_form contraction;
    attention_form attention;
    strbuf_puts(out, separate                            ? "tiles"
                     : form_contraction(b, &contraction) ? "contraction"
                     : form_attention(b, &attention)     ? "attention"
                                                         : "tiles");
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        strbuf_printf(out, "%s%d", c == b->cuts ? " " : "x", c->parts);
        if (c->cyclic) {
            strbuf_printf(out, " by %d", c->tile);
        }
    }
}

static int describe_codes(const mugraph *m, const mugraph *other, strbuf *out) {
    int described = 0;
    for (int i = 0; i < m->codes.count; i++) {
        if (!has_code(other, m->codes.at[i]) && described++ < MOST_DESCRIBED) {
            strbuf_puts(out, described > 1 ? ", " : "");
            describe_code(m->codes.at[i], m->launch.separate, out);
        }
    }
    if (described > MOST_DESCRIBED) {
        strbuf_printf(out, " and %d more", described - MOST_DESCRIBED);
    }
    return described;
}

void describe_mugraph(const mugraph *m, const mugraph *other, strbuf *out) {
    if (!describe_codes(m, m->codes.count > MOST_DESCRIBED / 2 ? other : NULL, out)) {
        strbuf_puts(out, "the same kernels");
    }
    strbuf_puts(out, m->launch.separate && m->kernels.count > 1 ? "; separate launches" : "");
    const struct {
        const char *name;
        int value;
    } settings[] = {{"cluster", m->launch.cluster},
                    {"ring", m->launch.ring_slots},
                    {"in flight", m->launch.in_flight},
                    {"loaders", m->launch.loaders}};
    for (int i = 0; i < COUNT_OF(settings); i++) {
        if (settings[i].value) {
            strbuf_printf(out, "; %s %d", settings[i].name, settings[i].value);
        }
    }
}
