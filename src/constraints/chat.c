/* fata_prepare_reply. Like the server, it is built on the rest of fata.h. */
#include "constraints/reply.h"
#include "constraints/spelling.h"

/* Only a token of its own shows that the model was trained to reason. */
static bool may_reason(const fata_tokenizer *tokenizer, fields *chat) {
    const char *begin = fata_reply_form_of(tokenizer)->reasoning_begin;
    return field_flag(chat, "may_reason", true) && begin &&
           spelling_has_token(&(speller){.tokenizer = tokenizer}, strview_of(begin));
}

static void check_choice(fields *chat, const reply_demands *d) {
    bool has_named = !d->named_tool;
    for (size_t i = 0; i < count_of(field_any(chat, "tools")); i++) {
        fields tool = fields_item(chat, "tools", i);
        field_required(&tool, "function", json_type_object);
        fields function = fields_child(&tool, "function");
        json *name = field_required(&function, "name", json_type_string);
        has_named = has_named || string_is(name, d->named_tool);
    }
    if (!has_named) {
        api_error_set(chat->error, STATUS_BAD_REQUEST,
                      "the chosen tool '%.200s' is not among the tools", d->named_tool);
    } else if (d->needs_call && !d->request) {
        api_error_set(chat->error, STATUS_BAD_REQUEST,
                      "a call is required, but there are no tools");
    }
}

static void prepare(const fata_tokenizer *tokenizer, fata_reader_options options, fields *chat,
                    fata_reader **reader, grammar *g) {
    fields schema = fields_child(chat, "schema");
    reply_demands demands = {
        .tokenizer = tokenizer,
        .content = schema.object ? schema_compile(g, &schema, false) : NOTHING,
        .request = count_of(field_typed(chat, "tools", json_type_array)) ? chat : NULL,
        .named_tool = field_string(chat, "tool"),
        .may_reason = may_reason(tokenizer, chat)};
    demands.needs_call = field_flag(chat, "needs_call", false) || demands.named_tool;
    check_choice(chat, &demands);
    if (fields_finish(chat, NULL)) {
        reply_prepare(g, &demands, options, reader, chat->error);
    }
}

fata_status fata_prepare_reply(const fata_tokenizer *tokenizer, const int32_t *prompt,
                               size_t prompt_count, const char *text, fata_reader **reader,
                               fata_grammar **mask, fata_error *err) {
    api_error error = {0};
    grammar g = {0};
    fata_reader *opened = NULL;
    json *chat = NULL;
    if (tokenizer && text && reader && mask) {
        chat = document_parse(strview_of(text), "the JSON of the tools and the schema", &error);
    } else {
        api_error_set(&error, STATUS_BAD_REQUEST, "%s: a pointer is NULL", __func__);
    }
    if (chat) {
        fata_reader_options options = {sizeof options, .prompt = prompt,
                                       .prompt_count = prompt_count};
        prepare(tokenizer, options, &(fields){chat, .error = &error}, &opened, &g);
        json_object_put(chat);
    }
    if (chat && !error.status) {
        *reader = opened;
        *mask = g.compiled;
        return FATA_OK;
    }
    fata_reader_close(opened);
    grammar_free(&g);
    if (err) {
        snprintf(err->message, sizeof err->message, "%.*s", (int)sizeof err->message - 1,
                 error.message);
    }
    return error.status == STATUS_BAD_REQUEST ? FATA_INVALID : FATA_NO_MEMORY;
}
