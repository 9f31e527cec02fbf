/* The parameters of a request for text, in a form that all APIs share. They borrow nothing from the
 * request's JSON. */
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
    /* The text that goes before the reply, if the request has `echo`. */
    buffer echo;
    size_t *offsets; /* From prompt_offsets, for a text that is echoed with logprobs; else NULL. */
} encoded_prompt;

typedef struct {
    encoded_prompt prompts[MAX_CHOICES];
    int prompt_count;
    int choices_per_prompt; /* OpenAI's `n`. */
    int32_t max_tokens;     /* Or NO_TOKEN_LIMIT. */
    int32_t top_logprobs;   /* Alternatives to list for each token, or NO_LOGPROBS. */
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

/* Reads the sampling keys and `stop`. The APIs differ only in the key of the repetition penalty. */
void params_read_sampling(request_params *params, fields *f, const char *repetition_key);
/* The prefix cache's salt is the client's credentials followed by the request's `cache_salt`. Call
 * these two in this order. */
void params_set_client(request_params *params, strview client);
void params_read_salt(request_params *params, fields *f);
/* Reads `logprobs` as a boolean, and `top_logprobs`. */
void params_read_logprobs(request_params *params, fields *f);

/* Each adds a prompt. The first takes ownership of `tokens`. */
void params_add_tokens(request_params *params, const served_model *s, int32_t *tokens,
                       size_t count);
bool params_add_text(request_params *params, const served_model *s, strview text, api_error *error);

/* Returns the index of the first prompt that the engine will refuse, or 0 if all are good. */
int params_find_bad_prompt(const request_params *params, const served_model *s);

#endif
