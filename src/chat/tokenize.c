/* fata_tokenize_history. Like the server, it is built on the rest of fata.h. */
#include "chat/history.h"
#include "chat/messages.h"

/* A key that only the caller's template knows is passed on to it. */
static void read_message(json *messages, fields *f, bool is_last) {
    json *message = message_read(messages, f, is_last);
    if (f->error->status) {
        return;
    }
    json_object_iter member;
    json_object_object_foreachC(f->object, member) {
        if (!member_of(message, member.key) && strcmp(member.key, "tool_calls") != 0) {
            document_share(message, member.key, member.val);
        }
    }
}

static void tokenize(const fata_tokenizer *tokenizer, fields *chat, token_list *out) {
    json *messages = document_array();
    messages_read_each(messages, chat, read_message);
    json_object_object_add(chat->object, "messages", messages);
    tools_check(chat, NULL, false);
    if (count_of(field_any(chat, "tools")) == 0) {
        json_object_object_del(chat->object, "tools");
    }
    if (!chat->error->status) {
        template_traits traits = traits_find(tokenizer);
        history_render(tokenizer, &traits, chat->object, out, chat->error);
    }
}

fata_status fata_tokenize_history(const fata_tokenizer *tokenizer, const char *text, size_t length,
                                  int32_t **tokens, size_t *count, fata_error *err) {
    api_error error = {0};
    if (!tokenizer || !text || !tokens || !count) {
        api_error_set(&error, STATUS_BAD_REQUEST, "%s: a pointer is NULL", __func__);
        return api_error_export(&error, err);
    }
    token_list prompt = {0};
    json *chat = messages_parse_body((strview){text, length}, "the chat", &error);
    if (chat) {
        tokenize(tokenizer, &(fields){chat, .error = &error}, &prompt);
        json_object_put(chat);
    }
    *tokens = prompt.tokens;
    *count = prompt.count;
    return api_error_export(&error, err);
}
