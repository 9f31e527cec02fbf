/* Finds a model's templates where transformers looks, in the same order. */
#include "tokenizer/chat.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/util.h"
#include "gguf/file.h"
#include "jinja/jinja.h"
#include "tokenizer/span.h"

typedef enum { ROLE_DEFAULT, ROLE_TOOL_USE, ROLE_COUNT } role;

static const char *const role_names[ROLE_COUNT] = {
    [ROLE_DEFAULT] = "default", [ROLE_TOOL_USE] = "tool_use"};

/* If two files have the same role, the later one wins. */
static const struct {
    role role;
    const char *name;
} template_files[] = {
    {ROLE_DEFAULT, "chat_template.jinja"},
    {ROLE_DEFAULT, "additional_chat_templates/default.jinja"},
    {ROLE_TOOL_USE, "additional_chat_templates/tool_use.jinja"},
};

/* If none of those files exists, the first of these with a "chat_template" key is used. The second
 * is the file of a multimodal processor. */
static const char *const config_files[] = {"tokenizer_config.json", "chat_template.json"};

typedef struct {
    bool present;
    jinja_template *parsed; /* NULL if it is absent or did not parse. */
    fata_status status;
    fata_error error;
} variant;

struct chat_template {
    variant variants[ROLE_COUNT];
};

static void parse_variant(variant *v, const char *origin, const char *source, size_t length) {
    jinja_template_free(v->parsed);
    v->present = true;
    v->status = jinja_template_new(source, length, &v->parsed, &v->error);
    if (v->status != FATA_OK) {
        error_prefix(&v->error, "%s", origin);
    }
}

static fata_status read_template_files(arena *a, const char *folder, chat_template *t,
                                       fata_error *err) {
    for (int i = 0; i < COUNT_OF(template_files); i++) {
        const char *path = arena_printf(a, "%s/%s", folder, template_files[i].name);
        if (path_is_taken(path)) {
            char *source;
            size_t length;
            TRY(file_read_text(path, JINJA_SOURCE_LIMIT_BYTES, &source, &length, err));
            parse_variant(&t->variants[template_files[i].role], path, source, length);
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
        if (strcmp(name, role_names[r]) == 0) {
            parse_variant(&t->variants[r], origin, source, length);
        }
    }
    return FATA_OK;
}

static fata_status read_config_templates(chat_template *t, const char *origin, const json *entry,
                                         fata_error *err) {
    if (json_kind_of(entry) < JSON_ARRAY) {
        return add_config_template(t, origin, role_names[ROLE_DEFAULT], entry, err);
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

static fata_status variant_status(const variant *v, fata_error *err) {
    return v->status == FATA_OK ? FATA_OK : FAIL(err, v->status, "%s", v->error.message);
}

static bool has_any(const chat_template *t) {
    return t->variants[ROLE_DEFAULT].present || t->variants[ROLE_TOOL_USE].present;
}

static fata_status read_folder(const char *folder, chat_template *t, bool *found, fata_error *err) {
    fata_status status;
    arena memory = {0};
    json *config = NULL;
    TRY_OR_DONE(read_template_files(&memory, folder, t, err));
    *found = has_any(t);
    for (int i = 0; i < COUNT_OF(config_files) && !*found; i++) {
        const char *path = arena_printf(&memory, "%s/%s", folder, config_files[i]);
        json_free(config);
        config = NULL;
        TRY_OR_DONE(json_read_optional(path, &config, err));
        const json *entry = json_get(config, "chat_template");
        *found = entry != NULL;
        if (*found) {
            const char *origin = arena_printf(&memory, "%s: chat_template", path);
            TRY_OR_DONE(read_config_templates(t, origin, entry, err));
        }
    }
done:
    json_free(config);
    arena_free(&memory);
    return status;
}

static fata_status read_gguf(const char *path, chat_template *t, bool *found, fata_error *err) {
    static const char *const keys[ROLE_COUNT] = {[ROLE_DEFAULT] = "tokenizer.chat_template",
                                                 [ROLE_TOOL_USE] =
                                                     "tokenizer.chat_template.tool_use"};
    gguf_file *file;
    TRY(gguf_open(path, &file, err));
    for (role r = 0; r < ROLE_COUNT; r++) {
        const char *source = gguf_text(&file->keys, keys[r], "");
        if (*source) {
            const char *origin = arena_printf(&file->arena, "%s: %s", file->path, keys[r]);
            parse_variant(&t->variants[r], origin, source, strlen(source));
        }
    }
    *found = has_any(t);
    fata_status status = gguf_check_keys(file, err);
    gguf_close(file);
    return status;
}

fata_status chat_template_open(const char *path, chat_template **out, fata_error *err) {
    chat_template *t = xcalloc(1, sizeof *t);
    bool found = false;
    fata_status status = (file_exists(path) ? read_gguf : read_folder)(path, t, &found, err);
    /* A faulty tool_use template fails only the chats that have tools. */
    status = status == FATA_OK ? variant_status(&t->variants[ROLE_DEFAULT], err) : status;
    *out = status == FATA_OK && found ? t : NULL;
    chat_template_close(*out ? NULL : t);
    return status;
}

fata_status chat_template_new(const char *source, size_t length, chat_template **out,
                              fata_error *err) {
    jinja_template *parsed;
    TRY(jinja_template_new(source, length, &parsed, err));
    *out = xcalloc(1, sizeof **out);
    (*out)->variants[ROLE_DEFAULT] = (variant){.present = true, .parsed = parsed};
    return FATA_OK;
}

void chat_template_close(chat_template *t) {
    if (!t) {
        return;
    }
    for (role r = 0; r < ROLE_COUNT; r++) {
        jinja_template_free(t->variants[r].parsed);
    }
    free(t);
}

control_tokens chat_template_control_tokens(const chat_template *t, const tokenizer *tokens) {
    strbuf literals = {0};
    strbuf_puts(&literals, "");
    for (role r = 0; r < ROLE_COUNT; r++) {
        if (t->variants[r].parsed) {
            jinja_template_literals(t->variants[r].parsed, &literals);
        }
    }
    control_tokens control = tokenizer_control_tokens(tokens, literals.text, literals.length);
    strbuf_free(&literals);
    return control;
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
    return FATA_OK;
}

static bool has_key(const jinja_path *path, const char *key) {
    return path && path->key && strcmp(path->key, key) == 0;
}

static bool is_variable(const jinja_path *path) {
    return path && path->parent && !path->parent->parent;
}

/* Whether `path` is this member of one of the messages. */
static bool is_of_message(const jinja_path *path, const char *key) {
    const jinja_path *list = has_key(path, key) ? path->parent->parent : NULL;
    return is_variable(list) && has_key(list, "messages");
}

static bool is_word(span text) {
    return strspn(text.at, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-") ==
           text.length;
}

static text_origin origin_of(const jinja_path *path) {
    /* A role or a top-level variable that is a plain word is trusted, because templates build
     * tokens from them, as in '<|' + message.role + '|>'. */
    if ((is_variable(path) || is_of_message(path, "role")) &&
        is_word(span_from_json(path->value))) {
        return ORIGIN_TEMPLATE;
    }
    if (has_key(path, "text") && path->parent->parent) {
        path = path->parent->parent;
    }
    bool is_reply = is_of_message(path, "content") &&
                    span_is(span_from_json(json_get(path->parent->value, "role")), "assistant");
    return is_reply ? ORIGIN_REPLY : ORIGIN_CALLER;
}

/* The variables that every rendering starts from. */
static fata_status make_defaults(const tokenizer *tokens, json **defaults, fata_error *err) {
    strbuf text = {0};
    strbuf_printf(&text, "{%s\"tools\":null,\"documents\":null,\"add_generation_prompt\":false}",
                  tokenizer_named_tokens(tokens));
    fata_status status = json_parse(text.text, text.length, defaults, err);
    strbuf_free(&text);
    return status;
}

fata_status chat_template_render(const chat_template *t, const tokenizer *tokens,
                                 const json *variables, rendered_chat *out, fata_error *err) {
    TRY(check_variables(variables, err));
    bool use_tools = json_get(variables, "tools") && t->variants[ROLE_TOOL_USE].present;
    const variant *v = &t->variants[use_tools ? ROLE_TOOL_USE : ROLE_DEFAULT];
    if (!v->present) {
        return FAIL(err, FATA_INVALID, "the model has chat templates, but none named 'default'");
    }
    TRY(variant_status(v, err));
    json *defaults = NULL;
    TRY(make_defaults(tokens, &defaults, err));
    fata_status status = jinja_render(v->parsed, defaults, variables, origin_of, out, err);
    json_free(defaults);
    if (status != FATA_OK) {
        error_prefix(err, "chat template");
    }
    return status;
}
