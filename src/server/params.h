/* What a request asks for, in neither API's terms. It borrows nothing from the request's JSON. */
#ifndef FATA_SERVER_PARAMS_H
#define FATA_SERVER_PARAMS_H

#include "app/sampling.h"
#include "grammar/grammar.h"
#include "server/output_parser.h"
#include "server/prompt.h"

enum { MAX_CHOICES = 128, MAX_STOPS = 64, MAX_STOP_BYTES = 1024, MAX_SALT_BYTES = 1024 };
enum { NO_TOKEN_LIMIT = -1, NO_LOGPROBS = -1 };

typedef struct {
    int32_t *tokens;
    size_t count;
    buffer echo;
    size_t *offsets; /* As prompt_offsets gives them, for a text that is scored; or NULL. */
} encoded_prompt;

typedef struct {
    encoded_prompt prompts[MAX_CHOICES];
    int prompt_count;
    int choices_per_prompt; /* The replies to each prompt. */
    int32_t max_tokens;     /* Or NO_TOKEN_LIMIT. */
    int32_t top_logprobs;   /* The likeliest tokens to list beside each one; or NO_LOGPROBS. */
    bool streams, includes_usage, echoes, ignore_eos, returns_context;
    sampling_values sampling;
    char *stops[MAX_STOPS];
    size_t stop_count;
    buffer cache_salt;
    grammar grammar;
    parser_config parser_config;
} request_params;

void params_open(request_params *params);
void params_close(request_params *params);

/* The keys that both APIs spell alike, and `stop`. */
void params_read_sampling(request_params *params, fields *f, const char *repetition_key);
/* The salt of the prefix cache joins who the client is and, after that, its `cache_salt`. */
void params_set_client(request_params *params, strview client);
void params_read_salt(request_params *params, fields *f);
/* `logprobs` as a flag, with `top_logprobs`. */
void params_read_logprobs(request_params *params, fields *f);

/* Each adds a prompt. The first takes over `tokens`. */
void params_add_tokens(request_params *params, const served_model *s, int32_t *tokens,
                       size_t count);
bool params_add_text(request_params *params, const served_model *s, strview text, api_error *error);

/* The index of a prompt that the engine will refuse, or else 0. */
int params_find_bad_prompt(const request_params *params, const served_model *s);

#endif
