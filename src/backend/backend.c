#include "backend/backend.h"

#include "base/hash.h"
#include "base/util.h"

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

fata_status backend_flush(backend *b, patch_list *list, fata_error *err) {
    fata_status status = list->count ? b->calls->patch(b, list, err) : FATA_OK;
    list->count = 0;
    return status;
}

fata_status backend_patch(backend *b, patch_list *list, void *to, const void *from, int64_t bytes,
                          fata_error *err) {
    const int64_t pair = sizeof list->at->values;
    const char *values = from;
    for (int64_t first = 0, end; first < bytes; first = end) {
        end = MIN(first + pair, bytes);
        while (end + pair <= bytes && memcmp(values + end, values + first, (size_t)pair) == 0) {
            end += pair;
        }
        TRY(list->count == PATCH_LIST_LENGTH ? backend_flush(b, list, err) : FATA_OK);
        patch *own = &list->at[list->count++];
        *own = (patch){(unsigned *)((char *)to + first), .count = (int)((end - first) / 4)};
        memcpy(own->values, values + first, (size_t)MIN(end - first, pair));
    }
    return FATA_OK;
}

/* This is also a barrier, so the processes' watchdogs start together. */
static fata_status agree_on_step(const peers *processes, const step_state *state, fata_error *err) {
    int words[sizeof *state / sizeof(int)];
    step_pack(state, step_used(state), words);
    size_t bytes = (size_t)step_words(step_used(state)) * sizeof *words;
    return peers_agree(processes, hash_bytes(words, bytes, 0),
                       "the step that they are at: its tokens, positions, length or end ids", err);
}

fata_status backend_run(backend *b, program *p, step_state *state, step_fn on_step, void *user,
                        fata_error *err) {
    TRY(b->processes.count ? agree_on_step(&b->processes, state, err) : FATA_OK);
    return peers_settle(&b->processes, b->calls->run(p, state, on_step, user, err));
}

fata_status backend_end_step(const backend *b, step_state *state, int *tokens,
                             const token_scores *scores, step_fn on_step, void *user, bool *goes_on,
                             fata_error *err) {
    TRY(peers_broadcast(&b->processes, 0, tokens, state->outputs * (int64_t)sizeof *tokens, err));
    *goes_on = false;
    for (int output = 0; output < state->outputs; output++) {
        *goes_on |= step_advance(state, output, tokens[output]);
    }
    *goes_on &= !on_step || on_step(user, tokens, scores);
    return peers_all(&b->processes, goes_on, err);
}
