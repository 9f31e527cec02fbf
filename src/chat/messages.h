/* A chat's messages, in the form that Hugging Face's chat templates expect. Every API's reader
 * builds this form:
 *
 *     {"role": "system", "user", "assistant" or "tool", "content": TEXT,
 *      "reasoning_content": TEXT, "name": TEXT, "tool_call_id": TEXT,
 *      "tool_calls": [{"id": TEXT, "type": "function",
 *                      "function": {"name": TEXT, "arguments": OBJECT}}]}
 *
 * Only the role and the content are always there. */
#ifndef FATA_CHAT_MESSAGES_H
#define FATA_CHAT_MESSAGES_H

#include "app/buffer.h"
#include "app/json_read.h"

#define REASONING_KEY "reasoning_content"

/* Parses a request's body. A big integer in its `messages` becomes a string, since a model may
 * have written it in a call that the client must send back. One in its `tools` becomes a real:
 * JavaScript rounds the bounds of 64-bit integers up. */
json *messages_parse_body(strview body, const char *name, api_error *error);

/* Reads the `messages` of OpenAI's or Ollama's API into a new array, and logs unknown keys. */
json *messages_read(fields *request);
/* Appends one of them, and returns it. It logs nothing. */
json *message_read(json *messages, fields *f, bool is_last);

/* Has `read` add each of the request's `messages`, of which there must be one, to `messages`. */
void messages_read_each(json *messages, fields *request,
                        void (*read)(json *messages, fields *message, bool is_last));

/* Appends a message, and returns it. */
json *messages_add(json *messages, const char *role, strview content);
/* NULL if there is none. */
json *messages_last(json *messages);
/* Returns whether the last message is the assistant's and can be continued, which one that calls
 * tools cannot. */
bool messages_end_with_reply(json *messages);

/* `message` may be NULL. */
bool message_has_role(json *message, const char *role);
strview message_text(json *message, const char *key);
/* Sets nothing if the text is empty. */
void message_set_reasoning(json *message, strview text);
/* Adds a call. `id` may be NULL. `arguments` may be any value, or a string of JSON. */
void message_add_call(json *message, json *id, strview name, json *arguments);

const char *message_read_role(fields *f);
/* Appends the text of `f[key]`, which is a string or an array of parts. The model reads no image or
 * file. If the user has just sent one (`is_new`), it is refused. Elsewhere a note stands for it,
 * since the client would otherwise be refused for the rest of its chat. */
void message_read_content(fields *f, const char *key, bool is_new, buffer *out);
/* The same for one part. */
void message_read_part(fields *part, bool is_new, buffer *out);

/* Appends a tool to an array, in the form {"type": "function", "function": {...}}. `given` has its
 * description and `strict`. `parameters` may be NULL. */
void tools_add(json *tools, strview name, fields *given, json *parameters);
/* Validates a request's `tools`, and the choice among them. `named_tool` may be NULL. */
void tools_check(fields *request, const char *named_tool, bool needs_call);

#endif
