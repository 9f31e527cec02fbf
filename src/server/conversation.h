/* Turns a chat request, with its tools and its response format, into a prompt, a grammar and the
 * configuration of the output parser. */
#ifndef FATA_SERVER_CONVERSATION_H
#define FATA_SERVER_CONVERSATION_H

#include "server/params.h"

typedef enum { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED } tool_choice;
typedef enum { FORMAT_TEXT, FORMAT_OBJECT, FORMAT_SCHEMA } reply_format;
typedef enum { THINK_DEFAULT, THINK_YES, THINK_NO } thinking;

/* The options of a chat that each API names in its own way. All pointers are borrowed. */
typedef struct {
    json *messages; /* As in messages.h. They are changed. */
    tool_choice tool_choice;
    const char *named_tool; /* The only one that may be called, or NULL. */
    bool one_call;
    bool continues; /* The reply continues the last message. */
    bool omits_generation_prompt;
    reply_format format;
    fields schema;
    thinking thinking;
    reasoning_effort effort;
    optional_number budget; /* The most tokens of reasoning. */
    json *variables;        /* The template's extra variables (chat_template_kwargs), or NULL. */
    token_list context;     /* Ollama's `context`: the tokens of earlier turns. */
} conversation;

/* Reads a word such as "low" under `key`. It also turns thinking on or off, unless that is set. */
void conversation_read_effort(conversation *c, fields *f, const char *key);
/* Reads Anthropic's `thinking`, which DeepSeek's and GLM's clients also send with chat completions.
 */
void conversation_read_thinking(conversation *c, fields *request);
/* Reads a number of tokens under `key`. -1 is no limit. */
void conversation_read_budget(conversation *c, fields *f, const char *key);
/* Reads the request's `tools`, which are in OpenAI's form, and adds the prompt to `params`. */
bool conversation_read(request_params *params, const served_model *s, conversation *c,
                       fields *request);
/* For a prompt without a chat template: only compiles the response format to a grammar. */
bool conversation_constrain(request_params *params, const served_model *s, conversation *c,
                            api_error *error);

#endif
