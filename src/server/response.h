/* The replies to an order as far as they have come, and how an endpoint reads and writes them. */
#ifndef FATA_SERVER_RESPONSE_H
#define FATA_SERVER_RESPONSE_H

#include "server/params.h"

/* A fata_logprobs that holds its own lists. The first token of a prompt has a NaN. */
typedef struct {
    int32_t position, token, top_count;
    float logprob;
    int32_t top_tokens[FATA_MAX_TOP_LOGPROBS];
    float top_logprobs[FATA_MAX_TOP_LOGPROBS];
} token_logprobs;

enum { LOGPROB_LISTS = 4 };

/* One reply. Its texts, scores and calls are those that have not been sent yet. */
typedef struct {
    int index;
    const encoded_prompt *prompt;
    output_parser parser;
    token_list tokens; /* All of them, if the order gives a context. */
    int sent_calls;
    buffer logprobs[LOGPROB_LISTS]; /* The items of JSON arrays, in the endpoint's form. */
    size_t text_offset;
    bool has_begun; /* Some of it was sent. */
    bool has_ended;
    /* Filled in when it has ended. */
    bool hit_token_limit; /* By the limit on tokens. */
} choice;

typedef struct {
    const served_model *served;
    request_params params;
    char id[ID_BYTES];
    int64_t created; /* In Unix seconds. */
    double begun;    /* By now_seconds. */
    choice *choices; /* The copies of the first prompt come first. */
    int choice_count;
    /* Of the choices that have ended. Each prompt counts once. */
    int64_t prompt_tokens, cached_tokens, reply_tokens;
    double prompt_ms, decode_ms;
} response;

typedef enum { API_OPENAI, API_OLLAMA } api_kind;

typedef struct {
    /* On any thread. It may change the request. */
    bool (*read)(request_params *params, const served_model *s, fields *request);
    void (*add_logprobs)(choice *c, const served_model *s, const token_logprobs *entry);
    /* A stream has a piece for each token and for each choice's end, and then its tail. */
    void (*put_delta)(FILE *out, response *resp, choice *c);
    void (*put_stream_end)(FILE *out, response *resp);
    void (*put_body)(FILE *out, response *resp);
} endpoint;

void choice_free(choice *c);
void choice_mark_sent(choice *c);
size_t choice_unsent_bytes(choice *c);

/* The stream of one of the lists of scores, after a comma if that has items. */
FILE *choice_next_logprob(choice *c, int list);
/* Adds {"token", "logprob", "bytes", "top_logprobs"} to the first list. */
void choice_add_logprobs(choice *c, const served_model *s, const token_logprobs *entry);

/* A token's text as a JSON string. Part of a character is written as bytes:\xNN. */
void put_token(FILE *out, strview bytes);
/* Writes `, "key": ` and the text as a string; or the items as an array. */
void put_text_member(FILE *out, const char *key, strview text);
void put_list_member(FILE *out, const char *key, buffer *items);
/* In the API's shape. */
void put_api_error(FILE *out, api_kind shape, const api_error *error);

#endif
