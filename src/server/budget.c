#include "server/budget.h"

enum { WORD_BITS = 32 };

/* A mask costs some speed, so a budget that cannot matter gets none. Claude Code's is one token
 * less than its limit. */
void budget_prepare(request_params *params, const served_model *s, int32_t tokens) {
    const char *end = fata_reply_form_of(s->tokenizer)->reasoning_end;
    int64_t room = fata_info(s->model)->context - (int64_t)params->prompts[0].count;
    if (params->max_tokens != NO_TOKEN_LIMIT && params->max_tokens < room) {
        room = params->max_tokens;
    }
    if (end && s->thinks && tokens < room - 1) {
        params->budget = tokens;
        fata_tokenize_bare(s->tokenizer, end, strlen(end), &params->reasoning_end.tokens,
                           &params->reasoning_end.count, NULL);
    }
}

bool budget_mask(budget *b, const request_params *params, const served_model *s, fata_part part,
                 uint32_t *allowed) {
    size_t bytes =
        ((size_t)fata_info(s->model)->vocabulary + WORD_BITS - 1) / WORD_BITS * sizeof *allowed;
    if (!params->grammar.compiled) {
        memset(allowed, 0xFF, bytes);
    }
    if (b->closing == 0 && (part != FATA_PART_REASONING || b->spent++ < params->budget)) {
        return true;
    }
    int32_t token = params->reasoning_end.tokens[b->closing];
    uint32_t bit = 1U << token % WORD_BITS;
    /* A grammar may want the rest of a tag first. */
    if (token >= fata_info(s->model)->vocabulary || !(allowed[token / WORD_BITS] & bit)) {
        b->closing = 0;
        return true;
    }
    memset(allowed, 0, bytes);
    allowed[token / WORD_BITS] = bit;
    b->closing = (b->closing + 1) % params->reasoning_end.count;
    return false;
}
