/* Puts the components together from a model's files. */
#include "tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/file.h"
#include "tokenizer/from_gguf.h"
#include "tokenizer/internal.h"

/* `components` is the root of tokenizer.json, or the JSON that the tokenizer class defines
 * instead. */
static fata_status read_encoder(tokenizer *t, const tokenizer_files *files, const json *components,
                                span class_unk, fata_error *err) {
    arena *a = &t->arena;
    const json *root = files->main.root;
    const json *model = json_get(components, "model");
    bpe_options options = {
        .unk_token = class_unk.at ? class_unk : span_from_json(json_get(model, "unk_token")),
        .fuse_unk = json_flag(json_get(model, "fuse_unk"), false),
        .byte_fallback = json_flag(json_get(model, "byte_fallback"), false),
        .ignore_merges = json_flag(json_get(model, "ignore_merges"), false),
    };
    const json *tokens = files->vocab.root;
    const json *merges = files->merges.root;
    if (root) {
        TRY(bpe_check_model(json_get(root, "model"), err));
        tokens = json_get(json_get(root, "model"), "vocab");
        merges = json_get(json_get(root, "model"), "merges");
    }
    TRY(bpe_read(&t->model, a, tokens, merges, files->nul_stand_in, options, err));
    TRY(normalizer_read(&t->normalizer, a, json_get(components, "normalizer"), err));
    TRY(pretokenizer_read(&t->pretokenizer, a, json_get(components, "pre_tokenizer"), err));
    return post_processor_read(&t->post, a, json_get(root, "post_processor"), err);
}

static fata_status fix_regex(tokenizer *t, const tokenizer_files *files, fata_error *err) {
    const char *regex = tokenizer_class_fixed_regex(files, t->model.vocab.entries.count);
    if (!regex || t->pretokenizer.count == 0) {
        return FATA_OK;
    }
    if (t->pretokenizer.count == 1) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s: fix_mistral_regex is not supported on a pre_tokenizer of one operation",
                    files->config.path);
    }
    return pretokenizer_replace_first(&t->pretokenizer, regex, err);
}

static fata_status find_roles(tokenizer *t, const tokenizer_files *files, const tokenizer_class *c,
                              fata_error *err) {
    for (int role = 0; role < ROLE_COUNT; role++) {
        added_token token;
        TRY(tokenizer_class_role(c, files, (token_role)role, &token, err));
        const added_token *added = token.text.at ? added_tokens_find(&t->added, token.text) : NULL;
        t->role_ids[role] = added ? added->id : -1;
        if (added && role == ROLE_FILL) {
            t->fill_token = added->text;
        }
    }
    return FATA_OK;
}

/* The config's flags count only when there is no tokenizer.json, whose post-processor replaced
 * them. */
static void add_ends(tokenizer *t, const tokenizer_files *files, const tokenizer_class *c) {
    const json *flags = files->main.root ? NULL : files->config.root;
    if (c->adds_bos) {
        t->post = (post_processor){0};
    }
    if (json_flag(json_get(flags, "add_bos_token"), c->adds_bos) && t->role_ids[ROLE_BOS] >= 0) {
        LIST_PUSH(&t->arena, t->post.before, t->role_ids[ROLE_BOS]);
    }
    if (json_flag(json_get(flags, "add_eos_token"), false) && t->role_ids[ROLE_EOS] >= 0) {
        LIST_PUSH(&t->arena, t->post.after, t->role_ids[ROLE_EOS]);
    }
}

static fata_status read_components(tokenizer *t, const tokenizer_files *files,
                                   const tokenizer_class *c, const json *components,
                                   fata_error *err) {
    arena *a = &t->arena;
    added_token unk = {0};
    if (c->bpe_has_unk) {
        TRY(tokenizer_class_role(c, files, ROLE_UNK, &unk, err));
    }
    TRY(tokenizer_file_blame(&files->main, read_encoder(t, files, components, unk.text, err), err));
    TRY(fix_regex(t, files, err));
    TRY(tokenizer_class_add_tokens(c, files, &t->model.vocab, &t->added, a, &t->named, err));
    TRY(find_roles(t, files, c, err));
    add_ends(t, files, c);
    TRY(added_tokens_finish(&t->added, a, &t->normalizer, err));
    fata_status status = decode_table_read(&t->decoder, a, json_get(components, "decoder"),
                                           &t->model.vocab, &t->added, err);
    return tokenizer_file_blame(&files->main, status, err);
}

static fata_status read_folder(tokenizer *t, const char *folder, fata_error *err) {
    fata_status status = FATA_OK;
    tokenizer_files files = {0};
    const tokenizer_class *c = NULL;
    strbuf class_text = {0};
    json *class_components = NULL;
    TRY_OR_DONE(tokenizer_files_read(&files, folder, err));
    TRY_OR_DONE(tokenizer_class_choose(&files, &c, err));
    if (c->write_components) {
        c->write_components(&class_text, files.config.root);
        TRY_OR_DONE(json_parse(class_text.text, class_text.length, &class_components, err));
    }
    status =
        read_components(t, &files, c, class_components ? class_components : files.main.root, err);
done:
    json_free(class_components);
    strbuf_free(&class_text);
    tokenizer_files_free(&files);
    return status;
}

fata_status tokenizer_open(const char *path, tokenizer **out, fata_error *err) {
    tokenizer *t = xcalloc(1, sizeof *t);
    fata_status status =
        file_exists(path) ? tokenizer_read_gguf(t, path, err) : read_folder(t, path, err);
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
    t->role_ids[ROLE_EOS] = -1;
    return t;
}

void tokenizer_close(tokenizer *t) {
    if (t) {
        normalizer_free(&t->normalizer);
        pretokenizer_free(&t->pretokenizer);
        strbuf_free(&t->named);
        arena_free(&t->arena);
        free(t);
    }
}

int32_t tokenizer_eos_id(const tokenizer *t) {
    return t->role_ids[ROLE_EOS];
}

const char *tokenizer_named_tokens(const tokenizer *t) {
    return t->named.text ? t->named.text : "";
}

control_tokens tokenizer_control_tokens(const tokenizer *t, const char *literals, size_t length) {
    return added_tokens_control(&t->added, (span){literals, length});
}

int32_t tokenizer_added_id(const tokenizer *t, const char *text, size_t length) {
    const added_token *token = added_tokens_find(&t->added, (span){text, length});
    return token ? token->id : -1;
}

int32_t tokenizer_id_count(const tokenizer *t) {
    return t->decoder.count;
}

const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length) {
    span text = id >= 0 && id < t->decoder.count ? t->decoder.texts[id] : (span){0};
    *length = text.length;
    return text.at ? text.at : "";
}
