/* Turns a chat, with its tools and its format, into a prompt and the rules for its reply. */
#ifndef FATA_SERVER_CONVERSATION_H
#define FATA_SERVER_CONVERSATION_H

#include "server/order.h"

typedef enum { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED } tool_choice;
typedef enum { FORMAT_TEXT, FORMAT_OBJECT, FORMAT_SCHEMA } reply_format;
typedef enum { THINK_DEFAULT, THINK_YES, THINK_NO } thinking;

/* What the API's own keys said. All is borrowed. */
typedef struct {
    tool_choice tool_choice;
    const char *named_tool; /* The only one that may be called, or NULL. */
    bool one_call;
    bool continues; /* The reply goes on with a final message of the assistant. */
    reply_format format;
    fields schema;
    thinking thinking;
    json *variables;    /* For the template; may be NULL. */
    token_list context; /* Ollama's: the turns before the messages. */
} conversation;

/* Reads the request's `messages` and `tools`, refuses each key that is left and is not `idle`, and
 * adds the prompt to the order. */
bool conversation_read(order *o, const service *s, conversation *c, fields *request,
                       const idle_key *idle);
/* For a prompt that is plain text: gives the order only the format's grammar. */
bool conversation_constrain(order *o, conversation *c, problem *p);

#endif
