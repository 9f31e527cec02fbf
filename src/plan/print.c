/* A plan as text. */
#include <inttypes.h>

#include "base/json.h"
#include "plan/plan.h"

/* As runs: `3-7 9`. */
static void print_ids(const char *prefix, const id_list *ids, strbuf *out) {
    for (int i = 0; i < ids->count; i++) {
        int first = ids->at[i];
        while (i + 1 < ids->count && ids->at[i + 1] == ids->at[i] + 1) {
            i++;
        }
        strbuf_printf(out, " %s%d", prefix, first);
        if (ids->at[i] != first) {
            strbuf_printf(out, "-%d", ids->at[i]);
        }
    }
}

static void print_worker(const plan *p, const worker_list *list, strbuf *out) {
    int loaded = 0;
    for (int place = 0; place < list->tasks.count; place++) {
        int id = list->tasks.at[place];
        const task *t = &p->tasks.at[id];
        const char *name = plan_kernel(p, id)->name;
        strbuf_printf(out, "  task %d ", id);
        json_write_string(out, name, strlen(name));
        strbuf_printf(out, " block %d%s", t->block, t->waits.count ? " waits" : "");
        print_ids("e", &t->waits, out);
        if (loaded < list->loads.count && list->loads.at[loaded].task == id) {
            const load *l = &list->loads.at[loaded++];
            strbuf_printf(out, " loads %d%s", l->slots, l->routed ? ", routed" : "");
        }
        strbuf_puts(out, "\n");
    }
}

void plan_print(const plan *p, strbuf *out) {
    strbuf_printf(out, "plan workers=%d ring_slots=%d stages=%d tasks=%d workspace_bytes=%" PRId64,
                  p->worker_count, p->ring_slots, p->mugraph->stage_count, p->tasks.count,
                  p->workspace_bytes);
    for (int stage = 0; stage < p->mugraph->stage_count; stage++) {
        if (p->fenced[stage]) {
            strbuf_printf(out, "\nfence before stage %d", stage);
        }
    }
    for (int i = 0; i < p->buffers.count; i++) {
        const buffer *b = &p->buffers.at[i];
        strbuf_printf(out, "\nbuffer offset=%" PRId64 " bytes=%" PRId64 " holds", b->offset_bytes,
                      b->size_bytes);
        print_ids("t", &b->tensors, out);
    }
    for (int i = 0; i < p->events.count; i++) {
        const event *e = &p->events.at[i];
        strbuf_printf(out, "\nevent e%d t%d%s from tasks", i, e->tensor, e->whole ? " whole" : "");
        print_ids("", &e->producers, out);
    }
    strbuf_puts(out, "\n");
    for (int w = 0; w < p->worker_count; w++) {
        strbuf_printf(out, "worker %d\n", w);
        print_worker(p, &p->lists[w], out);
    }
}
