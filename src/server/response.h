/* A response while it is being generated, the interface that each API's endpoints implement, and
 * the JSON that their writers share. */
#ifndef FATA_SERVER_RESPONSE_H
#define FATA_SERVER_RESPONSE_H

#include "server/params.h"

/* A copy of a fata_logprobs that holds its own arrays, so that it can be posted to another thread.
 * The first token of a prompt has NaN as its logprob. */
typedef struct {
    int32_t position, token, top_count;
    float logprob;
    int32_t top_tokens[FATA_MAX_TOP_LOGPROBS];
    float top_logprobs[FATA_MAX_TOP_LOGPROBS];
} token_logprobs;

/* /v1/completions reports logprobs in four parallel arrays. The other endpoints use one. */
enum { LOGPROB_LISTS = 4 };

/* One reply. Its events and logprobs hold only what has not been sent yet. */
typedef struct {
    int index;
    const encoded_prompt *prompt;
    output_parser parser;
    token_list tokens; /* The whole reply, kept only with `returns_tokens`. */
    size_t sent_tokens;
    int32_t token_count, last_token;
    int32_t reasoning_tokens; /* Up to the last that had text of the reasoning. */
    /* The items of JSON arrays, already in the endpoint's format. */
    buffer logprobs[LOGPROB_LISTS];
    /* The next token's `text_offset` in /v1/completions, in characters. */
    size_t text_offset;
    bool has_begun; /* Some of it was sent. */
    bool has_ended;
    /* These two are valid once it has ended. */
    bool hit_token_limit;
    const char *matched_stop; /* The stop string that ended it, or NULL. */
} choice;

typedef struct {
    const served_model *served;
    request_params params;
    char id[ID_BYTES];
    int64_t created; /* In Unix seconds. */
    double begun;    /* By now_seconds. */
    choice *choices; /* The choices of the first prompt come first. */
    int choice_count;
    /* Totals over the choices that have ended. Each prompt counts once. */
    int64_t prompt_tokens, cached_tokens, reply_tokens, reasoning_tokens;
    double prompt_ms, decode_ms;
} response;

typedef enum { API_OPENAI, API_OLLAMA, API_ANTHROPIC } api_kind;

typedef struct {
    /* Validates the request's JSON, which it may change, and fills in `params`. It runs on a job
     * thread, and the other functions on the event loop's. */
    bool (*read)(request_params *params, const served_model *s, fields *request);
    /* NULL if the reader never asks for logprobs. */
    void (*add_logprobs)(choice *c, const served_model *s, const token_logprobs *entry);
    /* A stream calls put_delta for each token and for the end of each choice, and put_stream_end
     * last. A response that is not streamed calls only put_body. Without put_delta an endpoint
     * generates nothing, and without put_stream_end it never streams. */
    void (*put_delta)(FILE *out, response *resp, choice *c);
    void (*put_stream_end)(FILE *out, response *resp);
    void (*put_body)(FILE *out, response *resp);
    /* Either may be NULL. A stream begins with the first. If it fails, the second comes before the
     * API's error event. */
    void (*put_stream_start)(FILE *out, response *resp);
    void (*put_stream_failure)(FILE *out, response *resp, const api_error *error);
} endpoint;

void choice_free(choice *c);
void choice_mark_sent(choice *c);
size_t choice_unsent_bytes(choice *c);

/* Returns the stream for the next item of a list of logprobs, after writing a comma if one is
 * needed. */
FILE *choice_next_logprob(choice *c, int list);
/* Adds {"token", "logprob", "bytes", "top_logprobs"} to the first list. */
void choice_add_logprobs(choice *c, const served_model *s, const token_logprobs *entry);

/* Writes a token's text as a JSON string. One that is not valid UTF-8 becomes bytes:\xNN. */
void put_token(FILE *out, strview bytes);
/* These write `, "key": ` and then a string or an array. */
void put_text_member(FILE *out, const char *key, strview text);
void put_list_member(FILE *out, const char *key, buffer *items);
/* Begins a server-sent event that has a name, up to `{"type": "NAME"`. put_event_end closes it. */
void put_event_start(FILE *out, const char *name);
void put_event_end(FILE *out);
/* Writes an error in the format of the given API, as a body or as a stream's last event. */
void put_api_error(FILE *out, api_kind api, const api_error *error, bool is_event);

#endif
