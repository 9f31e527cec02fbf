#include "backend/backend.h"

#include "base/hash.h"

fata_status backend_join(backend *b, const peers *processes, int sharers, fata_error *err) {
    b->processes = *processes;
    b->sharers = sharers;
    b->rank_count = processes->count;
    for (int rank = 0; rank < b->rank_count; rank++) {
        b->ranks[rank] = b;
    }
    b->least_share_bytes = b->calls->free_bytes(b) / sharers;
    return peers_least(processes, &b->least_share_bytes, err);
}

fata_status backend_run(backend *b, program *p, step_state *state, step_fn on_step, void *user,
                        fata_error *err) {
    /* This is also a barrier, so the processes' watchdogs start together. */
    TRY(peers_agree(&b->processes, hash_bytes(state, sizeof *state, 0),
                    "the step that they are at: its tokens, positions, length or end ids", err));
    return peers_settle(&b->processes, b->calls->run(p, state, on_step, user, err));
}

fata_status backend_end_step(const backend *b, step_state *state, int *tokens,
                             const token_scores *scores, step_fn on_step, void *user, bool *goes_on,
                             fata_error *err) {
    TRY(peers_broadcast(&b->processes, 0, tokens, STEP_ROWS * sizeof *tokens, err));
    *goes_on = false;
    for (int row = 0; row < STEP_ROWS; row++) {
        *goes_on |= step_advance(state, row, tokens[row]);
    }
    *goes_on &= !on_step || on_step(user, tokens, scores);
    return peers_all(&b->processes, goes_on, err);
}
