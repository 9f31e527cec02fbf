/* The parameters of a request for text, in a form that all APIs share. They borrow nothing from the
 * request's JSON. */
#ifndef FATA_SERVER_PARAMS_H
#define FATA_SERVER_PARAMS_H

#include "app/grammar.h"
#include "app/sampling.h"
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
    int32_t min_tokens;
    bool streams, echoes, ignore_eos;
    bool includes_usage, repeats_usage; /* At a stream's end, and in each of its events. */
    bool returns_tokens;                /* vLLM's token ids, or Ollama's `context`. */
    bool hides_reasoning;
    bool is_bare; /* A text prompt gets no special tokens around it, such as BOS. */
    sampling_values sampling;
    char *stops[MAX_STOPS];
    size_t stop_count;
    token_list stop_tokens;
    int32_t budget;           /* The most tokens of reasoning. */
    token_list reasoning_end; /* Empty if there is no budget. */
    char *client;             /* Its credentials. */
    buffer cache_salt;
    grammar grammar;
    parser_config parser_config;
    /* What an endpoint's reader leaves for its writer. May be NULL. */
    void *state;
    void (*free_state)(void *state);
} request_params;

void params_open(request_params *params);
void params_close(request_params *params);

/* Reads the keys for sampling and stopping. The APIs differ only in the key of the stop strings. */
void params_read_sampling(request_params *params, const served_model *s, fields *f,
                          const char *stop_key);
/* The prefix cache's salt is the client's credentials followed by the request's `cache_salt`. Call
 * these two in this order. */
void params_set_client(request_params *params, strview client);
void params_read_salt(request_params *params, fields *f);
/* Reads `model`, `stream`, the limit on tokens and all of the above, for an API that has one reply
 * to a request and streams its calls. */
void params_read_single(request_params *params, const served_model *s, fields *f,
                        const char *limit_key, const char *stop_key);
/* Reads `logprobs` as a boolean, and `top_logprobs`. */
void params_read_logprobs(request_params *params, fields *f);

/* Each adds a prompt. The first takes ownership of `tokens`. The last asks for the text between
 * `prefix` and the request's `suffix`. */
void params_add_tokens(request_params *params, const served_model *s, int32_t *tokens,
                       size_t count);
bool params_add_text(request_params *params, const served_model *s, strview text, api_error *error);
bool params_add_infill(request_params *params, const served_model *s, strview prefix,
                       fields *request);

/* Returns the index of the first prompt that the engine will refuse, or 0 if all are good. */
int params_find_bad_prompt(const request_params *params, const served_model *s);

#endif
