/* A µGraph as text. It leaves out nothing that mugraph_parse cannot derive. */
#include "ir/text/block_print.h"
#include "ir/text/mugraph_parse.h"

static void print_header(const mugraph *m, strbuf *out) {
    strbuf_printf(out, "mugraph %d", MUGRAPH_TEXT_VERSION);
    print_setting("ranks", m->ranks > 1 ? m->ranks : 0, out);
    print_flag("called", m->launch.called, out);
    print_flag("separate", m->launch.separate, out);
    print_setting("prefill_rows", m->launch.prefill_rows, out);
    print_setting("wide_rows", m->launch.wide_rows, out);
    print_flag("one_order", m->launch.one_order, out);
    print_setting("cluster", m->launch.cluster, out);
    print_setting("ring_slots", m->launch.ring_slots, out);
    print_setting("in_flight", m->launch.in_flight, out);
    print_setting("loaders", m->launch.loaders, out);
    strbuf_puts(out, "\n");
}

void mugraph_print(const mugraph *m, strbuf *out) {
    print_header(m, out);
    for (int i = 0; i < m->codes.count; i++) {
        strbuf_printf(out, "block b%d\n", i);
        block_print(m->codes.at[i], NULL, out);
    }
    for (int i = 0; i < m->tensors.count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        strbuf_printf(out, "tensor t%d ", i);
        print_name(t->name, out);
        print_layout(&t->layout, out);
        print_setting("node", t->node, out);
        print_setting("rank", t->owner, out);
        strbuf_puts(out, "\n");
    }
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        strbuf_printf(out, "stage %d kernel ", kernel->stage);
        print_name(kernel->name, out);
        strbuf_printf(out, " b%d(", kernel->code);
        for (int p = 0; p < m->codes.at[kernel->code]->params.count; p++) {
            strbuf_printf(out, "%st%d", p ? ", " : "", kernel->args[p]);
        }
        strbuf_puts(out, ")");
        print_flag("aside", kernel->aside, out);
        print_setting("rank", kernel->owner, out);
        strbuf_puts(out, "\n");
    }
}
