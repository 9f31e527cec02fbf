/* fata_prepare_reply. Like the server, it is built on the rest of fata.h. */
#include "app/memory.h"
#include "chat/messages.h"
#include "constraints/reply.h"

static void prepare(const fata_tokenizer *tokenizer, fata_reader_options options, fields *chat,
                    fata_reader **reader, grammar *g) {
    fields schema = fields_child(chat, "schema");
    reply_demands demands = {
        .tokenizer = tokenizer,
        .content = schema.object ? schema_compile(g, &schema, false) : NOTHING,
        .request = count_of(field_typed(chat, "tools", json_type_array)) ? chat : NULL,
        .named_tool = field_string(chat, "tool"),
        .may_reason = field_flag(chat, "may_reason", true) && reply_model_reasons(tokenizer)};
    demands.needs_call = field_flag(chat, "needs_call", false) || demands.named_tool;
    tools_check(chat, demands.named_tool, demands.needs_call);
    json *given = field_typed(chat, "stop", json_type_array);
    const char **stops = NEW(const char *, count_of(given));
    for (options.stops = stops; options.stop_count < count_of(given); options.stop_count++) {
        stops[options.stop_count] =
            string_of(json_object_array_get_idx(given, options.stop_count)).at;
    }
    if (fields_finish(chat, NULL)) {
        reply_prepare(g, &demands, options, reader, chat->error);
    }
    free(stops);
}

fata_status fata_prepare_reply(const fata_tokenizer *tokenizer, const int32_t *prompt,
                               size_t prompt_count, const char *text, fata_reader **reader,
                               fata_grammar **mask, fata_error *err) {
    api_error error = {0};
    grammar g = {0};
    fata_reader *opened = NULL;
    json *chat = NULL;
    if (tokenizer && text && reader && mask) {
        chat =
            messages_parse_body(strview_of(text), "the JSON of the tools and the schema", &error);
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
    return api_error_export(&error, err);
}
