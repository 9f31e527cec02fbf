/* Finds a model's templates and special tokens where transformers looks, in the same order. */
#include "text/chat.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/util.h"
#include "text/jinja.h"

typedef enum { ROLE_DEFAULT, ROLE_TOOL_USE, ROLE_COUNT } role;

static const struct {
    const char *name, *file;
} roles[ROLE_COUNT] = {
    [ROLE_DEFAULT] = {"default", "chat_template.jinja"},
    [ROLE_TOOL_USE] = {"tool_use", "additional_chat_templates/tool_use.jinja"},
};

/* What transformers' tokenizer classes supply when the files don't mention a token. */
static const struct {
    const char *class_prefix, *unk, *bos, *eos, *pad;
} class_tokens[] = {
    {"GPT2Tokenizer", "<|endoftext|>", "<|endoftext|>", "<|endoftext|>", NULL},
    {"LlamaTokenizer", "<unk>", "<s>", "</s>", NULL},
    {"Qwen2Tokenizer", "<|endoftext|>", NULL, "<|endoftext|>", "<|endoftext|>"},
};

typedef struct {
    bool present;
    jinja_template *parsed; /* NULL if it is absent or did not parse. */
    fata_status status;
    fata_error error;
} variant;

struct chat_template {
    variant variants[ROLE_COUNT];
    json *defaults;
};

typedef struct {
    const char *name;
    const char *text; /* NULL for a token set to null. */
} special_token;

typedef struct {
    arena arena;
    const char *folder;
    json *config, *token_map; /* NULL when the file is absent. */
    LIST(special_token) tokens;
} loader;

static const char *path_of(loader *l, const char *name) {
    return arena_printf(&l->arena, "%s/%s", l->folder, name);
}

static void parse_variant(variant *v, const char *origin, const char *source, size_t length) {
    jinja_template_free(v->parsed);
    v->present = true;
    v->status = jinja_template_new(source, length, &v->parsed, &v->error);
    if (v->status != FATA_OK) {
        error_prefix(&v->error, "%s", origin);
    }
}

static fata_status read_template_files(loader *l, chat_template *t, fata_error *err) {
    for (role r = 0; r < ROLE_COUNT; r++) {
        const char *path = path_of(l, roles[r].file);
        if (path_is_taken(path)) {
            char *source;
            size_t length;
            TRY(file_read_text(path, JINJA_SOURCE_LIMIT_BYTES, &source, &length, err));
            parse_variant(&t->variants[r], path, source, length);
            free(source);
        }
    }
    return FATA_OK;
}

static fata_status add_config_template(chat_template *t, const char *origin, const char *name,
                                       const json *text, fata_error *err) {
    size_t length = 0;
    const char *source = json_string(text, &length);
    if (!name || !source) {
        return FAIL(err, FATA_INVALID,
                    "%s: expected a string, or a list of objects with a name and a template",
                    origin);
    }
    for (role r = 0; r < ROLE_COUNT; r++) {
        if (strcmp(name, roles[r].name) == 0) {
            parse_variant(&t->variants[r], origin, source, length);
        }
    }
    return FATA_OK;
}

static fata_status read_config_templates(loader *l, chat_template *t, const json *entry,
                                         fata_error *err) {
    const char *origin = path_of(l, "tokenizer_config.json: chat_template");
    if (json_kind_of(entry) < JSON_ARRAY) {
        return add_config_template(t, origin, roles[ROLE_DEFAULT].name, entry, err);
    }
    for (size_t i = 0; i < json_count(entry); i++) {
        const json *named = json_at(entry, i);
        TRY(add_config_template(t, origin, json_string(json_get(named, "name"), NULL),
                                json_get(named, "template"), err));
    }
    for (json_member m = {0}; json_next(entry, &m);) {
        TRY(add_config_template(t, origin, m.key, m.value, err));
    }
    return FATA_OK;
}

static void set_token(loader *l, const char *name, const char *text) {
    LIST_PUSH(&l->arena, l->tokens, (special_token){name, text});
}

static void add_class_tokens(loader *l) {
    const char *name = json_string(json_get(l->config, "tokenizer_class"), NULL);
    for (int i = 0; name && i < COUNT_OF(class_tokens); i++) {
        if (strncmp(name, class_tokens[i].class_prefix, strlen(class_tokens[i].class_prefix)) ==
            0) {
            set_token(l, "unk_token", class_tokens[i].unk);
            set_token(l, "bos_token", class_tokens[i].bos);
            set_token(l, "eos_token", class_tokens[i].eos);
            set_token(l, "pad_token", class_tokens[i].pad);
        }
    }
}

/* A token is a string, or an object with its `content`. Flags such as add_bos_token are neither. */
static const char *token_text(const json *token) {
    return json_string(json_kind_of(token) == JSON_OBJECT ? json_get(token, "content") : token,
                       NULL);
}

static void add_file_tokens(loader *l, const json *file) {
    for (json_member m = {0}; json_next(file, &m);) {
        const char *suffix = strrchr(m.key, '_');
        if (suffix && strcmp(suffix, "_token") == 0) {
            set_token(l, m.key, token_text(m.value));
        }
    }
    for (json_member m = {0}; json_next(json_get(file, "extra_special_tokens"), &m);) {
        set_token(l, m.key, token_text(m.value));
    }
}

/* The variables that every rendering starts from. Of two tokens of one name, the later counts. */
static fata_status make_defaults(const loader *l, json **defaults, fata_error *err) {
    strbuf text = {0};
    strbuf_puts(&text, "{");
    for (int i = 0; i < l->tokens.count; i++) {
        special_token token = l->tokens.at[i];
        for (int later = i + 1; token.text && later < l->tokens.count; later++) {
            if (strcmp(l->tokens.at[later].name, token.name) == 0) {
                token.text = NULL;
            }
        }
        if (token.text) {
            json_write_string(&text, token.name, strlen(token.name));
            strbuf_puts(&text, ":");
            json_write_string(&text, token.text, strlen(token.text));
            strbuf_puts(&text, ",");
        }
    }
    strbuf_puts(&text, "\"tools\":null,\"documents\":null,\"add_generation_prompt\":false}");
    fata_status status = json_parse(text.text, text.length, defaults, err);
    strbuf_free(&text);
    return status;
}

static fata_status read_tokens(loader *l, json **defaults, fata_error *err) {
    enum { TOKEN_LIMIT = 4096 };
    /* A config with added_tokens_decoder is new enough to be complete. */
    if (!json_has(l->config, "added_tokens_decoder")) {
        TRY(json_read_optional(path_of(l, "special_tokens_map.json"), &l->token_map, err));
    }
    add_class_tokens(l);
    add_file_tokens(l, l->config);
    add_file_tokens(l, l->token_map);
    if (l->tokens.count > TOKEN_LIMIT) {
        return FAIL(err, FATA_INVALID, "%s names %d special tokens; the limit is %d", l->folder,
                    l->tokens.count, TOKEN_LIMIT);
    }
    return make_defaults(l, defaults, err);
}

static fata_status variant_status(const variant *v, fata_error *err) {
    return v->status == FATA_OK ? FATA_OK : FAIL(err, v->status, "%s", v->error.message);
}

fata_status chat_template_open(const char *folder, chat_template **out, fata_error *err) {
    *out = NULL;
    fata_status status;
    loader l = {.folder = folder};
    chat_template *t = xcalloc(1, sizeof *t);
    TRY_OR_DONE(json_read_optional(path_of(&l, "tokenizer_config.json"), &l.config, err));
    TRY_OR_DONE(read_template_files(&l, t, err));
    if (!t->variants[ROLE_DEFAULT].present && !t->variants[ROLE_TOOL_USE].present) {
        const json *entry = json_get(l.config, "chat_template");
        if (!entry) {
            goto done;
        }
        TRY_OR_DONE(read_config_templates(&l, t, entry, err));
    }
    /* A faulty tool_use template fails only the chats that have tools. */
    TRY_OR_DONE(variant_status(&t->variants[ROLE_DEFAULT], err));
    TRY_OR_DONE(read_tokens(&l, &t->defaults, err));
    *out = t;
    t = NULL;
done:
    chat_template_close(t);
    json_free(l.config);
    json_free(l.token_map);
    arena_free(&l.arena);
    return status;
}

void chat_template_close(chat_template *t) {
    if (!t) {
        return;
    }
    for (role r = 0; r < ROLE_COUNT; r++) {
        jinja_template_free(t->variants[r].parsed);
    }
    json_free(t->defaults);
    free(t);
}

static fata_status check_objects(const json *variables, const char *name, fata_error *err) {
    const json *list = json_get(variables, name);
    bool valid = !list || json_kind_of(list) == JSON_ARRAY;
    for (size_t i = 0; i < json_count(list); i++) {
        valid = valid && json_kind_of(json_at(list, i)) == JSON_OBJECT;
    }
    return valid ? FATA_OK : FAIL(err, FATA_INVALID, "'%s' must be a list of objects", name);
}

static fata_status check_variables(const json *variables, fata_error *err) {
    TRY(check_objects(variables, "messages", err));
    TRY(check_objects(variables, "tools", err));
    TRY(check_objects(variables, "documents", err));
    if (json_count(json_get(variables, "messages")) == 0) {
        return FAIL(err, FATA_INVALID, "a chat needs at least one message in 'messages'");
    }
    const json *resume = json_get(variables, "continue_final_message");
    if (resume && json_flag(resume, true)) {
        return FAIL(err, FATA_UNSUPPORTED, "continue_final_message is not supported");
    }
    return FATA_OK;
}

fata_status chat_template_render(const chat_template *t, const json *variables, strbuf *out,
                                 fata_error *err) {
    TRY(check_variables(variables, err));
    bool use_tools = json_get(variables, "tools") && t->variants[ROLE_TOOL_USE].present;
    const variant *v = &t->variants[use_tools ? ROLE_TOOL_USE : ROLE_DEFAULT];
    if (!v->present) {
        return FAIL(err, FATA_INVALID, "the model has chat templates, but none named 'default'");
    }
    TRY(variant_status(v, err));
    fata_status status = jinja_render(v->parsed, t->defaults, variables, out, err);
    if (status != FATA_OK) {
        error_prefix(err, "chat template");
    }
    return status;
}
