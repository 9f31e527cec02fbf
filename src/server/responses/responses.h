/* OpenAI's Responses API.
 *
 * A response's id is resp_ID, and that of one of its items is KIND_ID_INDEX, so a reference to an
 * item leads to the stored response. */
#ifndef FATA_SERVER_RESPONSES_RESPONSES_H
#define FATA_SERVER_RESPONSES_RESPONSES_H

#include "server/blocks.h"

#define RESPONSE_PREFIX "resp_"
enum { RESPONSE_ID_BYTES = sizeof RESPONSE_PREFIX - 1 + ID_BYTES };

/* The one argument of the function that stands for a custom tool, which takes plain text. */
#define CUSTOM_INPUT "input"

/* The params' state. */
typedef struct {
    buffer settings; /* The request's members that a response repeats, each after a comma. */
    buffer input;    /* STORED_INPUT. It is empty if the response is not to be stored. */
    /* The model sees only functions, with no namespaces. By such a function's name, this has the
     * tool's `type`, `name` and `namespace`. */
    json *tools;
    block_list items;
    int sequence_number;
} responses_state;

extern const endpoint responses_create, responses_count;

bool responses_read(request_params *params, const served_model *s, fields *request);

#endif
