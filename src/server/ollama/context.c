#include "server/ollama/context.h"

#include "app/json_write.h"
#include "app/memory.h"
#include "chat/messages.h"

void context_continue_text(const served_model *s, token_list context, token_list *prompt) {
    token_list joined = {0};
    token_list_add(&joined, context);
    token_list_add(&joined, prompt_without_start(s, *prompt));
    fata_free(prompt->tokens);
    *prompt = joined;
}

/* The context ends inside a reply. To learn how the template closes a reply and begins the next
 * turn, this renders a dummy turn before the user's message. Many templates accept a system message
 * only at the start, so if there is one, the whole original prompt follows the closing instead, as
 * in Ollama. */
void context_continue_chat(const served_model *s, token_list context, json *chat,
                           token_list *prompt) {
    json *given = json_object_object_get(chat, "messages");
    bool has_system = count_of(given) > 1;
    json *messages = must(json_object_new_array());
    messages_add(messages, "user", strview_of("Hi"));
    prompt_add_reply(messages);
    if (!has_system) {
        json_object_array_add(messages, json_object_get(json_object_array_get_idx(given, 0)));
    }
    json_object_object_add(chat, "messages", messages);
    json_object_object_add(chat, "add_generation_prompt",
                           must(json_object_new_boolean(!has_system)));
    token_list joined = {0};
    token_list_add(&joined, context);
    if (!prompt_after_reply(s, chat, &joined) || has_system) {
        token_list_add(&joined, prompt_without_start(s, *prompt));
    }
    fata_free(prompt->tokens);
    *prompt = joined;
}

/* The bytes from the start of the stop string, which the reply's last token completed, to the end
 * of the reply. */
static size_t stopped_bytes(const served_model *s, token_list reply, const char *stop) {
    buffer decoded = {0};
    detokenize(s->tokenizer, reply.tokens, reply.count, &decoded);
    strview text = buffer_view(&decoded);
    size_t reach =
        strlen(stop) + token_bytes(s->tokenizer, reply.tokens[reply.count - 1]).length - 1;
    strview tail = strview_from(text, reach < text.length ? text.length - reach : 0);
    size_t bytes = tail.length - strview_find(tail, stop);
    buffer_close(&decoded);
    return bytes;
}

void context_put(FILE *out, const response *resp, choice *c) {
    token_list *reply = &c->tokens;
    if (c->matched_stop && reply->count > 0) {
        prompt_cut(resp->served, stopped_bytes(resp->served, *reply, c->matched_stop), reply);
    }
    /* Drop the end-of-sequence token: context_continue_chat adds the template's own. */
    if (!c->hit_token_limit && reply->count > 0) {
        int32_t last = reply->tokens[reply->count - 1];
        reply->count -= token_bytes(resp->served->tokenizer, last).length == 0;
    }
    token_list whole = {0};
    token_list_add(&whole, (token_list){c->prompt->tokens, c->prompt->count});
    token_list_add(&whole, *reply);
    fputs(", \"context\": ", out);
    json_put_ids(out, whole.tokens, whole.count);
    free(whole.tokens);
}
