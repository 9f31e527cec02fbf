/* The replies to an order as far as they have come, and how an endpoint reads and writes them. */
#ifndef FATA_SERVER_ANSWER_H
#define FATA_SERVER_ANSWER_H

#include "server/order.h"
#include "server/stamps.h"

/* A fata_logprobs that holds its own lists. The first token of a prompt has a NaN. */
typedef struct {
    int32_t position, token, top_count;
    float logprob;
    int32_t top_tokens[FATA_MAX_TOP_LOGPROBS];
    float top_logprobs[FATA_MAX_TOP_LOGPROBS];
} token_score;

enum { SCORE_LISTS = 4 };

/* One reply. Its texts, scores and calls are those that have not been sent yet. */
typedef struct {
    int index;
    const order_prompt *prompt;
    splitter split;
    token_list tokens; /* All of them, if the order gives a context. */
    int sent_calls;
    buffer scores[SCORE_LISTS]; /* The items of JSON arrays, in the endpoint's form. */
    size_t scored_characters;
    bool has_begun; /* Some of it was sent. */
    bool has_ended;
    /* Filled in when it has ended. */
    bool was_cut; /* By the limit on tokens. */
} choice;

typedef struct {
    const service *service;
    order order;
    char id[ID_BYTES];
    int64_t created; /* In Unix seconds. */
    double begun;    /* By now_seconds. */
    choice *choices; /* The copies of the first prompt come first. */
    int choice_count;
    /* Of the choices that have ended. Each prompt counts once. */
    int64_t prompt_tokens, cached_tokens, reply_tokens;
    double prompt_ms, decode_ms;
} answer;

typedef enum { API_OPENAI, API_OLLAMA } api;

typedef struct {
    /* On any thread. It may change the request. */
    bool (*read)(order *o, const service *s, fields *request);
    void (*add_score)(choice *c, const service *s, const token_score *score);
    /* A stream has a piece for each token and for each choice's end, and then its tail. */
    void (*put_piece)(FILE *out, answer *a, choice *c);
    void (*put_tail)(FILE *out, answer *a);
    void (*put_whole)(FILE *out, answer *a);
} endpoint;

void choice_free(choice *c);
void choice_mark_sent(choice *c);
size_t choice_unsent_bytes(choice *c);

/* The stream of one of the lists of scores, after a comma if that has items. */
FILE *choice_next_score(choice *c, int list);
/* Adds {"token", "logprob", "bytes", "top_logprobs"} to the first list. */
void choice_add_score(choice *c, const service *s, const token_score *score);

/* A token's text as a JSON string. Part of a character is written as bytes:\xNN. */
void put_token(FILE *out, slice bytes);
/* Writes `, "key": ` and the text as a string; or the items as an array. */
void put_text_member(FILE *out, const char *key, slice text);
void put_list_member(FILE *out, const char *key, buffer *items);
/* In the API's shape. */
void put_problem(FILE *out, api shape, const problem *p);

#endif
