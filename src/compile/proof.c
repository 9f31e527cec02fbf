#include "compile/proof.h"

#include <stdlib.h>

#include "base/cache.h"
#include "verify/verify.h"

enum { FORMAT_VERSION = 1, SEED = 1 };

fata_status proof_of_stages(const graph *g, const mugraph *m, strbuf *report, fata_error *err) {
    strbuf key = {0};
    strbuf line = {0};
    graph_print(g, &key);
    mugraph_print(m, &key);
    cache_entry entry = {"proofs", FORMAT_VERSION, &key, {&line}};
    fata_status status = FATA_OK;
    if (!cache_read(&entry)) {
        verdict found;
        verify_stages(g, m, SEED, &found);
        if (found.verdict == FATA_DIFFERENT) {
            status =
                FAIL(err, FATA_UNSUPPORTED,
                     "a fused kernel (second) differs from the graph (first), which is a bug in "
                     "Fata: %s",
                     found.detail);
            goto done;
        }
        strbuf_printf(&line, "stages: %s: %s\n",
                      found.verdict == FATA_EQUAL ? "equal" : "not proved", found.detail);
        cache_write(&entry);
    }
    if (report) {
        strbuf_append(report, line.text, line.length);
    }
done:
    strbuf_free(&key);
    strbuf_free(&line);
    return status;
}
