#include "engine/engine.h"

#include "base/util.h"
#include "verify/verify.h"

void engine_read_proofs(fata_model *m) {
    const char *doubt =
        m->proofs.length ? strstr(m->proofs.text, verdict_name(FATA_NOT_PROVED)) : NULL;
    if (doubt && !m->is_unproved) {
        m->is_unproved = true;
        engine_report_fallback(m, "the kernels run unverified",
                               arena_strndup(&m->source.arena, doubt, strcspn(doubt, "\n")));
    }
    strbuf_free(&m->proofs);
}

void engine_report_fallback(fata_model *m, const char *effect, const char *cause) {
    /* The caller cannot read the info until the model is open, so until then the reports add up. */
    const char *unread = m->info.device ? NULL : m->info.fallback;
    m->info.fallback = arena_printf(&m->source.arena, "%s%s%s: %s", unread ? unread : "",
                                    unread ? "; " : "", effect, cause);
}

int64_t engine_clock_ns(const fata_model *m) {
    return clock_ns() - m->compile_ns;
}

fata_status engine_check_tokens(const fata_model *m, const int32_t *tokens, size_t count,
                                fata_error *err) {
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= m->info.vocabulary) {
            return FAIL(err, FATA_INVALID, "token %zu is %d, but the vocabulary has ids 0 to %d", i,
                        tokens[i], m->info.vocabulary - 1);
        }
    }
    return FATA_OK;
}

fata_status engine_explain_token(int token, int position, fata_error *err) {
    if (token == STEP_ALL_BANNED) {
        return FAIL(err, FATA_INVALID, "the biases and the mask leave no token for position %d",
                    position);
    }
    return FAIL(err, FATA_INVALID,
                "the logits for position %d are not finite; a weight is damaged, or an activation "
                "overflows",
                position);
}
