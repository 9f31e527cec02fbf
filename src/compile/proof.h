/* The verifier's verdict on what the fuser made, kept in the user's cache folder beside the cubins.
 */
#ifndef FATA_COMPILE_PROOF_H
#define FATA_COMPILE_PROOF_H

#include "ir/mugraph.h"
#include "passes/shard/shard.h"

/* Fails only if a kernel is shown to differ from the graph. Appends a line on the verdict to
 * `report`, unless that is NULL. */
fata_status proof_of_stages(const graph *g, const mugraph *m, strbuf *report, fata_error *err);

/* Likewise, for verify_shards. */
fata_status proof_of_shards(const graph *g, const sharded_graph *s, strbuf *report,
                            fata_error *err);

#endif
