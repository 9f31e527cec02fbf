/* Turns a chat, with its tools and its format, into a prompt and the rules for its reply. */
#ifndef FATA_SERVER_CONVERSATION_H
#define FATA_SERVER_CONVERSATION_H

#include "server/params.h"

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

/* Reads the request's `messages` and `tools`, refuses each key that is left and is not `ignored`,
 * and adds the prompt to the order. */
bool conversation_read(request_params *params, const served_model *s, conversation *c,
                       fields *request, const ignored_key *ignored);
/* For a prompt that is plain text: gives the order only the format's grammar. */
bool conversation_constrain(request_params *params, conversation *c, api_error *error);

#endif
