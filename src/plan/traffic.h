/* What a rank sends and receives after each stage, where it cannot write to its peers' memory. An
 * edge is copied to the same place in the workspace of each rank that reads it. The plan's order
 * makes that safe: the buffer's earlier readers all precede the edge's writer. */
#ifndef FATA_PLAN_TRAFFIC_H
#define FATA_PLAN_TRAFFIC_H

#include "base/peers.h"
#include "plan/plan.h"

typedef LIST(peer_message) message_list;

typedef struct {
    message_list messages;
    /* By message: for a prefill edge whose rows are contiguous, the bytes of a row. */
    LIST(int64_t) row_bytes;
} stage_traffic;

/* One for each stage, in `a`. All are empty if this process has every rank. */
stage_traffic *traffic_plan(const plan *p, const peers *processes, char *workspace, arena *a);

/* Shortens prefill's messages to the rows that are in use. */
void traffic_trim(stage_traffic *t, int rows);

/* Fails unless every process has made the same plan, for a model with the same `fingerprint`. */
fata_status traffic_agree(const plan *p, uint64_t fingerprint, const peers *processes,
                          fata_error *err);

#endif
