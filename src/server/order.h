/* What a request asks for, in neither API's terms. It borrows nothing from the request's JSON. */
#ifndef FATA_SERVER_ORDER_H
#define FATA_SERVER_ORDER_H

#include "app/fields.h"
#include "app/sampling.h"
#include "grammar/grammar.h"
#include "server/prompt.h"
#include "server/split.h"

enum { MAX_CHOICES = 128, MAX_STOPS = 64, MAX_STOP_BYTES = 1024, MAX_SALT_BYTES = 1024 };
enum { ALL_TOKENS = -1, NO_SCORES = -1 };

typedef struct {
    int32_t *tokens;
    size_t count;
    buffer echo;
    size_t *offsets; /* As prompt_offsets gives them, for a text that is scored; or NULL. */
} order_prompt;

typedef struct {
    order_prompt prompts[MAX_CHOICES];
    int prompt_count;
    int copies;         /* The replies to each prompt. */
    int32_t max_tokens; /* Or ALL_TOKENS. */
    int32_t top_scores; /* The likeliest tokens to list beside each one; or NO_SCORES. */
    bool streams, reports_usage, echoes, ignore_eos, gives_context;
    sampling_values sampling;
    char *stops[MAX_STOPS];
    size_t stop_count;
    buffer cache_salt;
    grammar grammar;
    split_rules split;
} order;

void order_open(order *o);
void order_close(order *o);

/* The keys that both APIs spell alike, and `stop`. */
void order_read_sampling(order *o, fields *f, const char *repetition_key);
/* The salt of the prefix cache joins who the client is and, after that, its `cache_salt`. */
void order_set_client(order *o, slice client);
void order_read_salt(order *o, fields *f);
/* `logprobs` as a flag, with `top_logprobs`. */
void order_read_scores(order *o, fields *f);

/* Each adds a prompt. The first takes over `tokens`. */
void order_add_tokens(order *o, const service *s, int32_t *tokens, size_t count);
bool order_add_text(order *o, const service *s, slice text, problem *p);

/* The index of a prompt that the engine will refuse, or else 0. */
int order_find_bad_prompt(const order *o, const service *s);

#endif
