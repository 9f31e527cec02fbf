#include "plan/traffic.h"

#include "base/hash.h"
#include "base/util.h"

/* For each tensor, a bit for each rank that uses it. */
static unsigned *find_users(const mugraph *m, arena *a) {
    unsigned *users = ARENA_NEW(a, unsigned, m->tensors.count);
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        for (int i = 0; i < m->codes.at[k->code]->params.count; i++) {
            users[k->args[i]] |= 1U << k->owner;
        }
    }
    return users;
}

static int64_t row_bytes(const mugraph *m, const tensor_layout *layout) {
    int rows = m->launch.prefill_rows;
    bool by_rows = rows && layout->shape.rank && layout->shape.dims[0] == rows &&
                   layout->strides[0] * rows == shape_elements(&layout->shape);
    return by_rows ? layout->strides[0] * EDGE_WORD_BYTES : 0;
}

stage_traffic *traffic_plan(const plan *p, const peers *processes, char *workspace, arena *a) {
    const mugraph *m = p->mugraph;
    stage_traffic *stages = ARENA_NEW(a, stage_traffic, MAX(m->stage_count, 1));
    const unsigned *users = processes->count ? find_users(m, a) : NULL;
    for (int i = 0; i < m->tensors.count && users; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        bool sends = t->owner == processes->rank;
        for (int reader = 0; reader < processes->count && t->layout.shared; reader++) {
            if (reader == t->owner || !(users[i] >> reader & 1) ||
                !(sends || reader == processes->rank)) {
                continue;
            }
            const buffer *held = &p->buffers.at[p->buffer_of[i]];
            stage_traffic *stage = &stages[m->kernels.at[t->writer].stage];
            peer_message copy = {.count = held->size_bytes, sends ? reader : t->owner, sends};
            copy.bytes = workspace + held->offset_bytes;
            LIST_PUSH(a, stage->messages, copy);
            LIST_PUSH(a, stage->row_bytes, row_bytes(m, &t->layout));
        }
    }
    return stages;
}

void traffic_trim(stage_traffic *t, int rows) {
    for (int i = 0; i < t->messages.count; i++) {
        if (t->row_bytes.at[i]) {
            t->messages.at[i].count = t->row_bytes.at[i] * rows;
        }
    }
}

fata_status traffic_agree(const plan *p, uint64_t fingerprint, const peers *processes,
                          fata_error *err) {
    const mugraph *m = p->mugraph;
    uint64_t digest =
        hash_bytes(FATA_VERSION, sizeof FATA_VERSION, fingerprint + (uint64_t)p->tasks.count);
    for (int i = 0; i < m->tensors.count && processes->count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        int64_t facts[] = {p->buffer_of[i], t->writer, layout_bytes(&t->layout)};
        digest = hash_bytes(facts, sizeof facts, digest);
    }
    return peers_agree(processes, digest, "their model, its options or Fata's version", err);
}
