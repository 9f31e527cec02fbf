/* Turns text into ids. The order is: raw added tokens, normalizer, normalized added tokens,
 * pre-tokenizer, BPE, post-processor. */
#include <stdlib.h>
#include <string.h>

#include "tokenizer/internal.h"
#include "tokenizer/tokenizer.h"

/* The state of one call. */
typedef struct {
    const tokenizer *t;
    const control_tokens *control; /* NULL unless the text is a chat. */
    normalizer_scratch normalizer;
    soft_buffer normalized, normalized_origins;
    pretokenizer_pass words;
    bpe_scratch bpe;
    soft_buffer ids;
} encoder;

static fata_status encode_word(void *user, span word, fata_error *err) {
    encoder *e = user;
    return bpe_encode(&e->t->model, &e->bpe, word, e->control, &e->ids, err);
}

static bool has_control_token(const encoder *e, span normalized) {
    added_scan scan = {.set = &e->t->added, .text = normalized, .normalized = true};
    span plain;
    for (int32_t id = 0; id >= 0;) {
        id = added_scan_next(&scan, &plain);
        if (control_stays_text(e->control, id, ORIGIN_CALLER)) {
            return true;
        }
    }
    return false;
}

/* Normalizes a text and updates its origins. The origins matter only if the result contains a
 * control token. In that case each run of one origin is normalized separately, so that every output
 * byte has a known origin. */
static fata_status normalize(encoder *e, span *text, const uint8_t **origins, text_context context,
                             fata_error *err) {
    span raw = *text;
    const uint8_t *raw_origins = *origins;
    *origins = NULL;
    TRY(normalizer_apply(&e->t->normalizer, &e->normalizer, text, context, err));
    if (!raw_origins || !has_control_token(e, *text)) {
        return FATA_OK;
    }
    soft_buffer *made = &e->normalized_origins;
    e->normalized.length = made->length = 0;
    for (size_t start = 0, end = 0; start < raw.length; start = end, context = FOLLOWS_TEXT) {
        while (end < raw.length && raw_origins[end] == raw_origins[start]) {
            span_next_char(raw, &end);
        }
        span run = span_slice(raw, start, end);
        TRY(normalizer_apply(&e->t->normalizer, &e->normalizer, &run, context, err));
        TRY(soft_buffer_append(&e->normalized, run, err));
        TRY(soft_buffer_reserve(made, run.length, err));
        memset((char *)made->bytes + made->length, raw_origins[start], run.length);
        made->length += run.length;
    }
    *text = soft_buffer_span(&e->normalized);
    *origins = made->bytes;
    return FATA_OK;
}

/* Splits the text at its raw or its normalized added tokens, and passes the text between them to
 * the next component. A control token that must stay plain text is encoded as a separate text, as
 * in transformers. */
static fata_status encode_text(encoder *e, span text, const uint8_t *origins, bool is_normalized,
                               text_context context, fata_error *err) {
    added_scan scan = {.set = &e->t->added,
                       .text = text,
                       .normalized = is_normalized,
                       .control = e->control,
                       .origins = origins};
    for (;;) {
        span plain = {0};
        int32_t id = added_scan_next(&scan, &plain);
        if (is_normalized) {
            TRY(pretokenizer_split(&e->words, plain, context, err));
        } else {
            const uint8_t *plain_origins = origins ? origins + (plain.at - text.at) : NULL;
            TRY(normalize(e, &plain, &plain_origins, context, err));
            TRY(encode_text(e, plain, plain_origins, true, context, err));
        }
        if (id < 0) {
            return FATA_OK;
        }
        context = scan.typed.length > 0 ? FOLLOWS_TEXT : FOLLOWS_TOKEN;
        if (context == FOLLOWS_TOKEN) {
            TRY(soft_buffer_push_id(&e->ids, id, err));
            continue;
        }
        if (!is_normalized) {
            TRY(normalizer_apply(&e->t->normalizer, &e->normalizer, &scan.typed, context, err));
        }
        TRY(pretokenizer_split(&e->words, scan.typed, context, err));
    }
}

static fata_status encode_whole(encoder *e, span text, fata_error *err) {
    return encode_text(e, text, NULL, false, FOLLOWS_NOTHING, err);
}

static fata_status push_role(encoder *e, token_role role, fata_error *err) {
    if (e->t->role_ids[role] < 0) {
        return FAIL(err, FATA_INVALID, "the text has %.*s, but the model cannot fill in a gap",
                    SPAN_SHOWN(e->t->fill_token));
    }
    return soft_buffer_push_id(&e->ids, e->t->role_ids[role], err);
}

/* Code Llama is asked for the middle of "a<FILL_ME>b" by "<PRE> a<SUF>b<MID>". */
static fata_status encode_prompt(encoder *e, span text, fata_error *err) {
    span fill = e->t->fill_token;
    const char *gap = fill.length ? memmem(text.at, text.length, fill.at, fill.length) : NULL;
    if (!gap) {
        return encode_whole(e, text, err);
    }
    span before = span_slice(text, 0, (size_t)(gap - text.at));
    span after = span_slice(text, before.length + fill.length, text.length);
    if (after.length == 0) {
        return encode_whole(e, before, err);
    }
    if (memmem(after.at, after.length, fill.at, fill.length)) {
        return FAIL(err, FATA_INVALID, "the text has %.*s more than once", SPAN_SHOWN(fill));
    }
    fata_status status = FATA_OK;
    soft_buffer spaced = {0};
    TRY_OR_DONE(soft_buffer_append(&spaced, span_of(" "), err));
    TRY_OR_DONE(soft_buffer_append(&spaced, before, err));
    TRY_OR_DONE(push_role(e, ROLE_PREFIX, err));
    TRY_OR_DONE(encode_whole(e, soft_buffer_span(&spaced), err));
    TRY_OR_DONE(push_role(e, ROLE_SUFFIX, err));
    TRY_OR_DONE(encode_whole(e, after, err));
    status = push_role(e, ROLE_MIDDLE, err);
done:
    free(spaced.bytes);
    return status;
}

static fata_status push_ids(encoder *e, const token_id_list *ids, fata_error *err) {
    for (int i = 0; i < ids->count; i++) {
        TRY(soft_buffer_push_id(&e->ids, ids->at[i], err));
    }
    return FATA_OK;
}

static fata_status begin_with_bos(encoder *e, fata_error *err) {
    int32_t bos = e->t->role_ids[ROLE_BOS];
    if (e->ids.length && *(const int32_t *)e->ids.bytes == bos) {
        return FATA_OK;
    }
    TRY(soft_buffer_push_id(&e->ids, bos, err));
    int32_t *ids = e->ids.bytes;
    memmove(ids + 1, ids, e->ids.length - sizeof *ids);
    ids[0] = bos;
    return FATA_OK;
}

static fata_status encode(encoder *e, span text, const uint8_t *origins, bool add_special,
                          fata_error *err) {
    if (span_check_utf8(text, err) != FATA_OK) {
        error_prefix(err, "cannot tokenize the text");
        return FATA_INVALID;
    }
    /* The caller gets a buffer even if there are no ids. */
    TRY(soft_buffer_reserve(&e->ids, 0, err));
    if (e->t->is_bytes) {
        for (size_t i = 0; i < text.length; i++) {
            TRY(soft_buffer_push_id(&e->ids, (unsigned char)text.at[i], err));
        }
        return FATA_OK;
    }
    if (origins) {
        return encode_text(e, text, origins, false, FOLLOWS_NOTHING, err);
    }
    if (add_special) {
        TRY(push_ids(e, &e->t->post.before, err));
    }
    TRY(encode_prompt(e, text, err));
    return add_special ? push_ids(e, &e->t->post.after, err) : FATA_OK;
}

static void encoder_begin(encoder *e, const tokenizer *t, const control_tokens *control) {
    *e = (encoder){
        .t = t,
        .control = control,
        .words = {.pretokenizer = &t->pretokenizer, .take_word = encode_word, .user = e},
    };
}

/* Passes `status` on. */
static fata_status encoder_end(encoder *e, fata_status status, int32_t **ids, size_t *count) {
    normalizer_scratch_free(&e->normalizer);
    free(e->normalized.bytes);
    free(e->normalized_origins.bytes);
    pretokenizer_pass_free(&e->words);
    bpe_scratch_free(&e->bpe);
    if (status != FATA_OK) {
        free(e->ids.bytes);
        e->ids = (soft_buffer){0};
    }
    *ids = e->ids.bytes;
    *count = e->ids.length / sizeof **ids;
    return status;
}

fata_status tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special,
                             int32_t **ids, size_t *count, fata_error *err) {
    encoder e;
    encoder_begin(&e, t, NULL);
    fata_status status = encode(&e, (span){length ? text : "", length}, NULL, add_special, err);
    return encoder_end(&e, status, ids, count);
}

fata_status tokenizer_encode_chat(const tokenizer *t, const control_tokens *control,
                                  const rendered_chat *chat, int32_t **ids, size_t *count,
                                  fata_error *err) {
    encoder e;
    encoder_begin(&e, t, control);
    span text = {chat->text.length ? chat->text.text : "", chat->text.length};
    fata_status status = encode(&e, text, (const uint8_t *)chat->origins.text, false, err);
    status = status == FATA_OK && t->chats_need_bos ? begin_with_bos(&e, err) : status;
    return encoder_end(&e, status, ids, count);
}
