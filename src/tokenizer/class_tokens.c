/* Gathers added tokens from up to four files, in transformers' order, which decides their ids. */
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tokenizer/class.h"

enum { ROLE_LIMIT = 4096 };

static const char *const role_keys[ROLE_COUNT] = {
    [ROLE_BOS] = "bos_token",       [ROLE_EOS] = "eos_token",       [ROLE_UNK] = "unk_token",
    [ROLE_SEP] = "sep_token",       [ROLE_PAD] = "pad_token",       [ROLE_CLS] = "cls_token",
    [ROLE_MASK] = "mask_token",     [ROLE_PREFIX] = "prefix_token", [ROLE_MIDDLE] = "middle_token",
    [ROLE_SUFFIX] = "suffix_token", [ROLE_EOT] = "eot_token",       [ROLE_FILL] = "fill_token",
};

typedef struct {
    added_token token;
    int64_t listed_id;
    int order;
} listed_token;

typedef struct {
    const tokenizer_files *files;
    arena arena;
    LIST(listed_token) listed; /* Those that a file gives with an id. */
    LIST(added_token) special; /* Those with a role, and then the extra ones. */
    LIST(const char *) roles;  /* The key of each token that has a role. */
} gathering;

static fata_status read_token(const tokenizer_file *file, const char *key, const json *value,
                              bool special, added_token *out, fata_error *err) {
    fata_status status = added_token_from_json(value, special, out, err);
    if (status != FATA_OK) {
        error_prefix(err, "%s: %s", file->path, key);
    }
    return status;
}

static bool has_role(const tokenizer_class *c, int role) {
    return role < ROLE_PREFIX || c->default_tokens[role];
}

fata_status tokenizer_class_role(const tokenizer_class *c, const tokenizer_files *files,
                                 token_role role, added_token *out, fata_error *err) {
    const char *key = role_keys[role];
    const tokenizer_file *file =
        json_has(files->special_map.root, key) ? &files->special_map : &files->config;
    *out = (added_token){.special = true};
    if (has_role(c, role) && json_get(file->root, key)) {
        return read_token(file, key, json_get(file->root, key), true, out, err);
    }
    if (!json_has(file->root, key) && c->default_tokens[role]) {
        out->text = span_of(c->default_tokens[role]);
    }
    return FATA_OK;
}

/* A later token takes the place of an earlier one in the same role. */
static fata_status put_role(gathering *g, const char *key, added_token token, fata_error *err) {
    for (int i = 0; i < g->roles.count; i++) {
        if (strcmp(g->roles.at[i], key) == 0) {
            g->special.at[i] = token;
            return FATA_OK;
        }
    }
    if (g->roles.count == ROLE_LIMIT) {
        return FAIL(err, FATA_INVALID, "%s names over %d special tokens", g->files->config.path,
                    ROLE_LIMIT);
    }
    LIST_PUSH(&g->arena, g->roles, key);
    LIST_PUSH(&g->arena, g->special, token);
    return FATA_OK;
}

/* Whether the member defines a model-specific role, such as "image_token". Flags such as
 * "add_bos_token" do not. */
static bool is_own_role(const tokenizer_class *c, json_member m) {
    for (int role = 0; role < ROLE_COUNT; role++) {
        if (has_role(c, role) && strcmp(m.key, role_keys[role]) == 0) {
            return false;
        }
    }
    const char *suffix = strrchr(m.key, '_');
    return suffix && strcmp(suffix, "_token") == 0 &&
           (json_kind_of(m.value) == JSON_STRING || json_has(m.value, "content"));
}

static fata_status gather_own_roles(gathering *g, const tokenizer_class *c,
                                    const tokenizer_file *file, fata_error *err) {
    static const char *const tables[] = {"model_specific_special_tokens", "extra_special_tokens"};
    added_token token;
    static const json_kind order[] = {JSON_OBJECT, JSON_STRING};
    for (int i = 0; i < COUNT_OF(order); i++) {
        for (json_member m = {0}; json_next(file->root, &m);) {
            if (json_kind_of(m.value) == order[i] && is_own_role(c, m)) {
                TRY(read_token(file, m.key, m.value, true, &token, err));
                TRY(put_role(g, m.key, token, err));
            }
        }
    }
    for (int i = 0; i < COUNT_OF(tables); i++) {
        for (json_member m = {0}; json_next(json_get(file->root, tables[i]), &m);) {
            TRY(read_token(file, tables[i], m.value, true, &token, err));
            TRY(put_role(g, m.key, token, err));
        }
    }
    return FATA_OK;
}

static fata_status gather_roles(gathering *g, const tokenizer_class *c, fata_error *err) {
    for (int role = 0; role < ROLE_COUNT; role++) {
        added_token token;
        TRY(tokenizer_class_role(c, g->files, (token_role)role, &token, err));
        if (token.text.at) {
            TRY(put_role(g, role_keys[role], token, err));
        }
    }
    TRY(gather_own_roles(g, c, &g->files->config, err));
    return gather_own_roles(g, c, &g->files->special_map, err);
}

static fata_status gather_list(gathering *g, const tokenizer_file *file, const char *key,
                               fata_error *err) {
    const json *tokens = json_get(file->root, key);
    for (size_t i = 0; i < json_count(tokens); i++) {
        added_token token;
        TRY(read_token(file, key, json_at(tokens, i), true, &token, err));
        LIST_PUSH(&g->arena, g->special, token);
    }
    return FATA_OK;
}

static fata_status gather_extras(gathering *g, fata_error *err) {
    static const char extra[] = "extra_special_tokens";
    static const char older_name[] = "additional_special_tokens";
    const tokenizer_file *config = &g->files->config;
    const tokenizer_file *map = &g->files->special_map;
    const char *key = json_count(json_get(config->root, extra)) > 0 ? extra : older_name;
    TRY(gather_list(g, config, key, err));
    bool has_list = json_has(config->root, key);
    return gather_list(g, map, has_list || json_has(map->root, extra) ? extra : older_name, err);
}

static bool is_among(const added_token *tokens, int count, span text) {
    for (int i = 0; i < count; i++) {
        if (tokens[i].text.length == text.length && span_starts_with(tokens[i].text, text)) {
            return true;
        }
    }
    return false;
}

static void list_token(gathering *g, added_token token, int64_t id) {
    LIST_PUSH(&g->arena, g->listed, (listed_token){token, id, g->listed.count});
}

static fata_status gather_listed(gathering *g, fata_error *err) {
    static const char key[] = "added_tokens_decoder";
    const tokenizer_files *files = g->files;
    added_token token;
    if (json_has(files->config.root, key)) {
        for (json_member m = {0}; json_next(json_get(files->config.root, key), &m);) {
            TRY(read_token(&files->config, key, m.value, false, &token, err));
            list_token(g, token, strtoll(m.key, NULL, 10));
        }
        return FATA_OK;
    }
    for (json_member m = {0}; json_next(files->legacy_added.root, &m);) {
        span text = span_of(m.key);
        TRY(tokenizer_file_blame(&files->legacy_added, span_check_utf8(text, err), err));
        bool special = is_among(g->special.at, g->special.count, text);
        token = (added_token){.text = text, .special = special, .normalized = !special};
        list_token(g, token, json_int(m.value, 0));
    }
    const json *tokens = json_get(files->main.root, "added_tokens");
    for (size_t i = 0; i < json_count(tokens); i++) {
        TRY(read_token(&files->main, "added_tokens", json_at(tokens, i), false, &token, err));
        list_token(g, token, json_int(json_get(json_at(tokens, i), "id"), 0));
    }
    return FATA_OK;
}

static int compare_listed(const void *a, const void *b) {
    const listed_token *left = a;
    const listed_token *right = b;
    if (left->listed_id != right->listed_id) {
        return left->listed_id < right->listed_id ? -1 : 1;
    }
    return left->order - right->order;
}

static bool same_flags(const added_token *a, const added_token *b) {
    return a->special == b->special && a->normalized == b->normalized &&
           a->single_word == b->single_word && a->lstrip == b->lstrip && a->rstrip == b->rstrip;
}

static void put_listed(gathering *g, const vocab *model, added_tokens *set, arena *a) {
    listed_token *listed = g->listed.at;
    if (listed) {
        qsort(listed, (size_t)g->listed.count, sizeof *listed, compare_listed);
    }
    for (int i = 0; listed && i < g->listed.count; i++) {
        added_token token = listed[i].token;
        const added_token *old = added_tokens_find(set, token.text);
        bool is_superseded =
            i + 1 < g->listed.count && listed[i + 1].listed_id == listed[i].listed_id;
        if (!is_superseded && !(old && same_flags(old, &token))) {
            token.special = token.special || is_among(g->special.at, g->roles.count, token.text);
            added_tokens_put(set, a, model, token);
        }
    }
}

static fata_status put_main(const tokenizer_file *file, const vocab *model, added_tokens *set,
                            arena *a, fata_error *err) {
    const json *tokens = json_get(file->root, "added_tokens");
    for (size_t i = 0; i < json_count(tokens); i++) {
        added_token token;
        TRY(read_token(file, "added_tokens", json_at(tokens, i), false, &token, err));
        added_tokens_put(set, a, model, token);
    }
    return FATA_OK;
}

static fata_status mark_control_tokens(const tokenizer_file *config, added_tokens *set,
                                       fata_error *err) {
    static const char key[] = "chat_control_tokens";
    const json *list = json_get(config->root, key);
    set->has_control_list = list != NULL;
    if (list && json_kind_of(list) != JSON_ARRAY) {
        return FAIL(err, FATA_INVALID, "%s: %s must be a list of tokens", config->path, key);
    }
    for (size_t i = 0; i < json_count(list); i++) {
        added_token token;
        TRY(read_token(config, key, json_at(list, i), false, &token, err));
        int32_t index = vocab_find(&set->index, token.text);
        if (index >= 0) {
            set->tokens.at[index].listed_control = true;
        }
    }
    return FATA_OK;
}

static void write_named(const gathering *g, strbuf *out) {
    for (int i = 0; i < g->roles.count; i++) {
        json_write_string(out, g->roles.at[i], strlen(g->roles.at[i]));
        strbuf_puts(out, ":");
        json_write_string(out, g->special.at[i].text.at, g->special.at[i].text.length);
        strbuf_puts(out, ",");
    }
}

fata_status tokenizer_class_add_tokens(const tokenizer_class *c, const tokenizer_files *files,
                                       const vocab *model, added_tokens *set, arena *a,
                                       strbuf *named, fata_error *err) {
    fata_status status = FATA_OK;
    gathering g = {.files = files};
    TRY_OR_DONE(gather_roles(&g, c, err));
    TRY_OR_DONE(gather_extras(&g, err));
    TRY_OR_DONE(gather_listed(&g, err));
    if (!c->write_components) {
        TRY_OR_DONE(put_main(&files->main, model, set, a, err));
    }
    put_listed(&g, model, set, a);
    for (int i = 0; i < g.special.count; i++) {
        span text = g.special.at[i].text;
        if (c->resets_special_flags) {
            added_tokens_put(set, a, model, (added_token){.text = text, .special = true});
        } else if (!added_tokens_find(set, text)) {
            added_tokens_put(set, a, model, g.special.at[i]);
        }
    }
    set->split_special = json_flag(json_get(files->config.root, "split_special_tokens"), false);
    write_named(&g, named);
    status = mark_control_tokens(&files->config, set, err);
done:
    arena_free(&g.arena);
    return status;
}
