/* Puts the stages together. Encoding goes: raw added tokens, normalizer, normalized added tokens,
 * pre-tokenizer, BPE, post-processor. */
#include "text/tokenizer.h"

#include <stdlib.h>

#include "text/bpe.h"
#include "text/detokenize.h"
#include "text/pretokenize.h"
#include "text/tokenizer_class.h"
#include "text/tokenizer_post.h"

struct tokenizer {
    arena arena;
    bool is_bytes; /* Then only `decoder` is filled. */
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    bpe model;
    post_processor post;
    decode_table decoder;
    int32_t eos_id;
};

/* `stages` is the root of tokenizer.json, or what the class has in its place. */
static fata_status read_encoder(tokenizer *t, const tokenizer_files *files, const json *stages,
                                span class_unk, fata_error *err) {
    arena *a = &t->arena;
    const json *root = files->main.root;
    const json *model = json_get(stages, "model");
    bpe_options options = {
        .unk_token = class_unk.at ? class_unk : span_from_json(json_get(model, "unk_token")),
        .fuse_unk = json_flag(json_get(model, "fuse_unk"), false),
        .byte_fallback = json_flag(json_get(model, "byte_fallback"), false),
        .ignore_merges = json_flag(json_get(model, "ignore_merges"), false),
    };
    TRY(bpe_read(&t->model, a, json_get(root, "model"), files->nul_stand_in, options, err));
    TRY(normalizer_read(&t->normalizer, a, json_get(stages, "normalizer"), err));
    TRY(pretokenizer_read(&t->pretokenizer, a, json_get(stages, "pre_tokenizer"), err));
    return post_processor_read(&t->post, a, json_get(root, "post_processor"), err);
}

static fata_status read_stages(tokenizer *t, const tokenizer_files *files, const tokenizer_class *c,
                               const json *stages, fata_error *err) {
    arena *a = &t->arena;
    added_token unk = {0};
    added_token eos = {0};
    if (c->bpe_has_unk) {
        TRY(tokenizer_class_role(c, files, ROLE_UNK, &unk, err));
    }
    TRY(tokenizer_class_role(c, files, ROLE_EOS, &eos, err));
    TRY(tokenizer_file_blame(&files->main, read_encoder(t, files, stages, unk.text, err), err));
    TRY(tokenizer_class_add_tokens(c, files, &t->model.vocab, &t->added, a, err));
    const added_token *added_eos = eos.text.at ? added_tokens_find(&t->added, eos.text) : NULL;
    t->eos_id = added_eos ? added_eos->id : -1;
    TRY(added_tokens_finish(&t->added, a, &t->normalizer, err));
    fata_status status = decode_table_read(&t->decoder, a, json_get(stages, "decoder"),
                                           &t->model.vocab, &t->added, err);
    return tokenizer_file_blame(&files->main, status, err);
}

fata_status tokenizer_open(const char *folder, tokenizer **out, fata_error *err) {
    fata_status status = FATA_OK;
    tokenizer *t = xcalloc(1, sizeof *t);
    tokenizer_files files = {0};
    const tokenizer_class *c = NULL;
    strbuf class_text = {0};
    json *class_stages = NULL;
    TRY_OR_DONE(tokenizer_files_read(&files, folder, err));
    TRY_OR_DONE(tokenizer_class_choose(&files, &c, err));
    if (c->write_stages) {
        c->write_stages(&class_text, files.config.root);
        TRY_OR_DONE(json_parse(class_text.text, class_text.length, &class_stages, err));
    }
    status = read_stages(t, &files, c, class_stages ? class_stages : files.main.root, err);
done:
    json_free(class_stages);
    strbuf_free(&class_text);
    tokenizer_files_free(&files);
    if (status != FATA_OK) {
        tokenizer_close(t);
        t = NULL;
    }
    *out = t;
    return status;
}

tokenizer *tokenizer_new_bytes(void) {
    tokenizer *t = xcalloc(1, sizeof *t);
    t->is_bytes = true;
    t->decoder = decode_table_of_bytes(&t->arena);
    t->eos_id = -1;
    return t;
}

void tokenizer_close(tokenizer *t) {
    if (t) {
        normalizer_free(&t->normalizer);
        pretokenizer_free(&t->pretokenizer);
        arena_free(&t->arena);
        free(t);
    }
}

int32_t tokenizer_eos_id(const tokenizer *t) {
    return t->eos_id;
}

int32_t tokenizer_added_id(const tokenizer *t, const char *text, size_t length) {
    const added_token *token = added_tokens_find(&t->added, (span){text, length});
    return token ? token->id : -1;
}

detokenizer *detokenizer_new(const tokenizer *t, bool continues) {
    return detokenizer_from_table(&t->decoder, continues);
}

/* The state of one call to tokenizer_encode. */
typedef struct {
    const tokenizer *t;
    normalizer_scratch normalizer;
    pretokenizer_pass words;
    bpe_scratch bpe;
    soft_buffer ids;
} encoder;

static fata_status encode_word(void *user, span word, fata_error *err) {
    encoder *e = user;
    return bpe_encode(&e->t->model, &e->bpe, word, &e->ids, err);
}

/* Cuts out the added tokens of one kind, and sends what lies between them to the next stage. */
static fata_status encode_text(encoder *e, span text, bool is_normalized, bool is_first,
                               fata_error *err) {
    added_scan scan = {.set = &e->t->added, .text = text, .normalized = is_normalized};
    for (;; is_first = false) {
        span plain = {0};
        int32_t id = added_scan_next(&scan, &plain);
        if (is_normalized) {
            TRY(pretokenizer_split(&e->words, plain, is_first, err));
        } else {
            TRY(normalizer_apply(&e->t->normalizer, &e->normalizer, &plain, err));
            TRY(encode_text(e, plain, true, is_first, err));
        }
        if (id < 0) {
            return FATA_OK;
        }
        TRY(soft_buffer_push_id(&e->ids, id, err));
    }
}

static fata_status push_ids(encoder *e, const token_id_list *ids, fata_error *err) {
    for (int i = 0; i < ids->count; i++) {
        TRY(soft_buffer_push_id(&e->ids, ids->at[i], err));
    }
    return FATA_OK;
}

static fata_status encode(encoder *e, span text, bool add_special, fata_error *err) {
    if (span_check_utf8(text, err) != FATA_OK) {
        error_prefix(err, "cannot tokenize the text");
        return FATA_INVALID;
    }
    /* So that even no ids come in a buffer. */
    TRY(soft_buffer_reserve(&e->ids, 0, err));
    if (e->t->is_bytes) {
        for (size_t i = 0; i < text.length; i++) {
            TRY(soft_buffer_push_id(&e->ids, (unsigned char)text.at[i], err));
        }
        return FATA_OK;
    }
    if (add_special) {
        TRY(push_ids(e, &e->t->post.before, err));
    }
    TRY(encode_text(e, text, false, true, err));
    return add_special ? push_ids(e, &e->t->post.after, err) : FATA_OK;
}

fata_status tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special,
                             int32_t **ids, size_t *count, fata_error *err) {
    encoder e = {.t = t};
    e.words =
        (pretokenizer_pass){.pretokenizer = &t->pretokenizer, .take_word = encode_word, .user = &e};
    fata_status status = encode(&e, (span){length ? text : "", length}, add_special, err);
    normalizer_scratch_free(&e.normalizer);
    pretokenizer_pass_free(&e.words);
    bpe_scratch_free(&e.bpe);
    if (status != FATA_OK) {
        free(e.ids.bytes);
        e.ids = (soft_buffer){0};
    }
    *ids = e.ids.bytes;
    *count = e.ids.length / sizeof **ids;
    return status;
}

const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length) {
    span text = id >= 0 && id < t->decoder.count ? t->decoder.texts[id] : (span){0};
    *length = text.length;
    return text.at ? text.at : "";
}
