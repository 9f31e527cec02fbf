/* The public calls on a tokenizer. */
#include <stdlib.h>

#include "api/arguments.h"
#include "engine/tokenizer.h"
#include "hub/hub.h"
#include "model/model.h"
#include "reply/response_template.h"
#include "tokenizer/continuation.h"

static fata_status read_files(fata_tokenizer *t, const char *name, fata_progress_fn progress,
                              void *user, fata_error *err) {
    char *folder;
    TRY(hub_resolve(name, HUB_CONFIG | HUB_TOKENIZER, progress, user, &folder, err));
    fata_status status = tokenizer_open(folder, &t->tokenizer, err);
    if (status == FATA_OK) {
        t->chat_status = chat_template_open(folder, &t->chat, &t->chat_error);
    }
    if (status == FATA_OK) {
        t->response_template = response_template_load(folder);
    }
    if (t->chat) {
        t->control = chat_template_control_tokens(t->chat, t->tokenizer);
    }
    free(folder);
    return status;
}

fata_status fata_tokenizer_open(const char *name, fata_progress_fn progress, void *user,
                                fata_tokenizer **out, fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(name);
    fata_tokenizer t = {0};
    if (model_random_shape(name)) {
        t.tokenizer = tokenizer_new_bytes();
    } else {
        TRY(read_files(&t, name, progress, user, err));
    }
    t.form = reply_form_new(t.tokenizer, t.chat, t.response_template);
    t.grammars = grammar_cache_new(t.tokenizer);
    *out = xcalloc(1, sizeof t);
    **out = t;
    return FATA_OK;
}

void fata_tokenizer_close(fata_tokenizer *t) {
    if (t) {
        reply_form_free(t->form);
        json_free(t->response_template);
        grammar_cache_free(t->grammars);
        free(t->control.text_from);
        chat_template_close(t->chat);
        tokenizer_close(t->tokenizer);
        free(t);
    }
}

static fata_status tokenize(const fata_tokenizer *t, const char *text, size_t length,
                            bool add_special, int32_t **tokens, size_t *count, fata_error *err) {
    text = length ? text : "";
    REQUIRE(t);
    REQUIRE(text);
    REQUIRE(tokens);
    REQUIRE(count);
    return tokenizer_encode(t->tokenizer, text, length, add_special, tokens, count, err);
}

fata_status fata_tokenize(const fata_tokenizer *t, const char *text, size_t length,
                          int32_t **tokens, size_t *count, fata_error *err) {
    return tokenize(t, text, length, true, tokens, count, err);
}

fata_status fata_tokenize_bare(const fata_tokenizer *t, const char *text, size_t length,
                               int32_t **tokens, size_t *count, fata_error *err) {
    return tokenize(t, text, length, false, tokens, count, err);
}

fata_status fata_detokenize(const fata_tokenizer *t, const int32_t *tokens, size_t count,
                            bool with_special, char **text, size_t *length, fata_error *err) {
    REQUIRE(t);
    REQUIRE(text);
    REQUIRE(length);
    if (count > 0) {
        REQUIRE(tokens);
    }
    strbuf decoded = {0};
    tokenizer_decode(t->tokenizer, tokens, count, with_special, &decoded);
    *length = decoded.length;
    *text = strbuf_take(&decoded);
    return FATA_OK;
}

const char *fata_token_bytes(const fata_tokenizer *t, int32_t token, size_t *length) {
    size_t own = 0;
    const char *bytes = t ? tokenizer_bytes(t->tokenizer, token, &own) : "";
    if (length) {
        *length = own;
    }
    return bytes;
}

int32_t fata_added_token(const fata_tokenizer *t, const char *text, size_t length) {
    return t && text ? tokenizer_added_id(t->tokenizer, text, length) : -1;
}

bool fata_has_chat_template(const fata_tokenizer *t) {
    return t && (t->chat || t->chat_status != FATA_OK);
}

fata_status fata_set_chat_template(fata_tokenizer *t, const char *source, size_t length,
                                   fata_error *err) {
    REQUIRE(t);
    REQUIRE(source);
    chat_template *chat;
    TRY(chat_template_new(source, length, &chat, err));
    chat_template_close(t->chat);
    free(t->control.text_from);
    t->chat = chat;
    t->chat_status = FATA_OK;
    t->control = chat_template_control_tokens(chat, t->tokenizer);
    reply_form_free(t->form);
    t->form = reply_form_new(t->tokenizer, chat, t->response_template);
    return FATA_OK;
}

static fata_status read_variables(const char *text, size_t length, json **out, bool *continues,
                                  fata_error *err) {
    static const char key[] = "add_generation_prompt";
    TRY(json_parse(text, length, out, err));
    if (json_kind_of(json_get(*out, "messages")) != JSON_ARRAY) {
        return FAIL(err, FATA_INVALID, "a chat must be an object with a list of messages");
    }
    const json *given = json_get(*out, "continue_final_message");
    if (given && json_kind_of(given) != JSON_BOOL) {
        return FAIL(err, FATA_INVALID, "continue_final_message must be true or false");
    }
    *continues = json_flag(given, false);
    if (!json_has(*out, key)) {
        json_set_flag(*out, key, !*continues);
    }
    if (*continues && json_flag(json_get(*out, key), false)) {
        return FAIL(err, FATA_INVALID, "continue_final_message and %s are both true", key);
    }
    return *continues ? continuation_mark((json *)json_get(*out, "messages"), err) : FATA_OK;
}

fata_status fata_tokenize_chat(const fata_tokenizer *t, const char *text, size_t length,
                               int32_t **tokens, size_t *count, fata_error *err) {
    REQUIRE(t);
    REQUIRE(text);
    REQUIRE(tokens);
    REQUIRE(count);
    if (t->chat_status != FATA_OK) {
        return FAIL(err, t->chat_status, "%s", t->chat_error.message);
    }
    if (!t->chat) {
        return FAIL(err, FATA_INVALID, "the model has no chat template");
    }
    fata_status status;
    json *variables = NULL;
    rendered_chat prompt = {0};
    bool continues = false;
    TRY_OR_DONE(read_variables(text, length, &variables, &continues, err));
    TRY_OR_DONE(chat_template_render(t->chat, t->tokenizer, variables, &prompt, err));
    TRY_OR_DONE(continues ? continuation_cut(&prompt, err) : FATA_OK);
    status = tokenizer_encode_chat(t->tokenizer, &t->control, &prompt, tokens, count, err);
done:
    json_free(variables);
    rendered_chat_free(&prompt);
    return status;
}
