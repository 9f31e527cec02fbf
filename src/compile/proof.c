#include "compile/proof.h"

#include <stdlib.h>

#include "base/cache.h"
#include "verify/verify.h"

enum { FORMAT_VERSION = 4, SEED = 1 };

typedef struct {
    const char *name, *fault;
    void (*verify)(const graph *g, const void *other, verdict *out);
} claim;

/* Frees `key`. */
static fata_status prove(const claim *c, const graph *g, const void *other, strbuf *key,
                         strbuf *report, fata_error *err) {
    strbuf line = {0};
    cache_entry entry = {"proofs", FORMAT_VERSION, key, {&line}};
    fata_status status = FATA_OK;
    if (!cache_read(&entry)) {
        verdict found;
        c->verify(g, other, &found);
        if (found.verdict == FATA_DIFFERENT) {
            status = FAIL(err, FATA_UNSUPPORTED,
                          "%s (second) differs from the graph (first), which is a bug in Fata: %s",
                          c->fault, found.detail);
            goto done;
        }
        strbuf_printf(&line, "%s: %s: %s\n", c->name, verdict_name(found.verdict), found.detail);
        cache_write(&entry);
    }
    if (report) {
        strbuf_append(report, line.text, line.length);
    }
done:
    strbuf_free(key);
    strbuf_free(&line);
    return status;
}

/* A model's kernels are small, and are compiled once for much use. A program's may be huge. */
static void check_stages(const graph *g, const void *other, verdict *out) {
    const mugraph *m = other;
    if (m->launch.called && !m->launch.prefill_rows) {
        verify_stages_quickly(g, m, SEED, out);
    } else {
        verify_stages(g, m, SEED, out);
    }
}

fata_status proof_of_stages(const graph *g, const mugraph *m, strbuf *report, fata_error *err) {
    strbuf key = {0};
    graph_print(g, &key);
    mugraph_print(m, &key);
    return prove(&(claim){"stages", "a fused kernel", check_stages}, g, m, &key, report, err);
}

static void check_shards(const graph *g, const void *other, verdict *out) {
    const sharded_graph *s = other;
    verify_shards(g, s->graph, s->origins.at, SEED, out);
}

fata_status proof_of_shards(const graph *g, const sharded_graph *s, strbuf *report,
                            fata_error *err) {
    strbuf key = {0};
    graph_print(g, &key);
    graph_print(s->graph, &key);
    for (int i = 0; i < s->origins.count; i++) {
        const node_origin *o = &s->origins.at[i];
        for (int axis = 0; axis < MAX_RANK && o->node; axis++) {
            strbuf_printf(&key, "%d:%lld ", o->node, (long long)o->begin[axis]);
        }
    }
    return prove(&(claim){"shards", "a rank's part", check_shards}, g, s, &key, report, err);
}
