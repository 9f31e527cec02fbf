/* Fata compiles a language model into one persistent kernel and generates text with it. It also
 * finds, verifies and runs fused kernels for tensor programs.
 *
 * A model's `name` is a folder, a GGUF file, a Hugging Face id (ORG/NAME, optionally with :LABEL
 * for a GGUF file and @REVISION), or `random:` and a built-in shape or the path of a config.json.
 *
 * Wherever a tensor program's file is named, its text may stand instead, if that begins with "fata
 * " and has a line break.
 *
 * A struct that begins with `size` only ever grows: zero it, and set `size` to its sizeof. Zero is
 * each field's default, and a NULL options pointer means all defaults. `err` may be NULL. Closing
 * or freeing NULL is harmless. Fata never prints or exits. A call on a GPU leaves that GPU's
 * primary context current on the calling thread. */
#ifndef FATA_H
#define FATA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FATA_API __attribute__((visibility("default")))
#define FATA_VERSION "0.1.0"

typedef enum {
    FATA_OK,
    FATA_INVALID,     /* A file or an argument is wrong. */
    FATA_UNSUPPORTED, /* The input is valid, but Fata does not handle it. */
    FATA_IO,          /* A file or the network failed. */
    FATA_NO_MEMORY,   /* Host or device memory is too small. */
    FATA_DEVICE,      /* The GPU, its driver or NVRTC is missing or failed. */
    FATA_CANCELLED    /* A callback asked to stop. */
} fata_status;

/* The message of a call that did not return FATA_OK. The caller owns it, so reporting an error
 * never allocates. */
typedef struct {
    char message[1024];
} fata_error;

/* Reports a download: `done_bytes` of `total_bytes` of `file`. Returning false cancels it. */
typedef bool (*fata_progress_fn)(void *user, const char *file, int64_t done_bytes,
                                 int64_t total_bytes);

/* The library's version, to compare with FATA_VERSION. */
FATA_API const char *fata_version(void);

/* Frees memory that a call of this header has handed to the caller. */
FATA_API void fata_free(void *memory);

/* Downloads the newest commit of a model. The caller frees `*folder` with fata_free. For a GGUF
 * model it is the path of the file. */
FATA_API fata_status fata_pull(const char *name, fata_progress_fn progress, void *user,
                               char **folder, fata_error *err);

/* Describes the driver, the GPUs, CUDA's libraries and the CPU, one to a line. The caller frees the
 * text with fata_free. */
FATA_API char *fata_doctor(void);

/* A model's tokenizer and chat template. Any number of threads may use one. */
typedef struct fata_tokenizer fata_tokenizer;

FATA_API fata_status fata_tokenizer_open(const char *name, fata_progress_fn progress, void *user,
                                         fata_tokenizer **out, fata_error *err);
FATA_API void fata_tokenizer_close(fata_tokenizer *tokenizer);

/* Encodes UTF-8 text, with the special tokens that the model puts around it. The caller frees
 * `*tokens` with fata_free. */
FATA_API fata_status fata_tokenize(const fata_tokenizer *tokenizer, const char *text, size_t length,
                                   int32_t **tokens, size_t *count, fata_error *err);

/* The same without those special tokens. */
FATA_API fata_status fata_tokenize_bare(const fata_tokenizer *tokenizer, const char *text,
                                        size_t length, int32_t **tokens, size_t *count,
                                        fata_error *err);
/* Decodes tokens to UTF-8. Special tokens are spelt out if `with_special` is set, and an id that
 * has no text is passed over. The caller frees `*text` with fata_free. */
FATA_API fata_status fata_detokenize(const fata_tokenizer *tokenizer, const int32_t *tokens,
                                     size_t count, bool with_special, char **text, size_t *length,
                                     fata_error *err);

/* The bytes that a token adds to a text, which may split a character. The tokenizer owns them.
 * `*length` is 0 for a special token, and for an id that has no text. */
FATA_API const char *fata_token_bytes(const fata_tokenizer *tokenizer, int32_t token,
                                      size_t *length);

/* The id of the added token, special or not, that is spelt exactly so; or -1. */
FATA_API int32_t fata_added_token(const fata_tokenizer *tokenizer, const char *text, size_t length);

FATA_API bool fata_has_chat_template(const fata_tokenizer *tokenizer);
/* Replaces the model's chat templates by this Jinja source. A failure changes nothing. No other
 * thread may use the tokenizer during the call. */
FATA_API fata_status fata_set_chat_template(fata_tokenizer *tokenizer, const char *source,
                                            size_t length, fata_error *err);

/* Renders and encodes a chat. `json` is an object with the template's variables: `messages`, and
 * any others such as `tools`. `add_generation_prompt` is true unless it is given. With
 * `continue_final_message`, the prompt instead ends with the last message's text. A special token
 * that is typed in a message or a tool stays text: only the template's own become control tokens.
 */
FATA_API fata_status fata_tokenize_chat(const fata_tokenizer *tokenizer, const char *json,
                                        size_t length, int32_t **tokens, size_t *count,
                                        fata_error *err);

/* The same for the chat of an agent, with tools, calls and results in OpenAI's form. What the
 * template cannot show is first fitted to it (docs/server.md), by rendering a few small chats. */
FATA_API fata_status fata_tokenize_history(const fata_tokenizer *tokenizer, const char *json,
                                           size_t length, int32_t **tokens, size_t *count,
                                           fata_error *err);

/* How a model writes its reasoning and its tool calls (docs/c-api.md). The texts are for building a
 * mask, and any may be NULL. In them, $gap is optional white space. */
typedef struct {
    const char *name;    /* As "hermes", "harmony" or "response_template". */
    const char *warning; /* NULL, or why the model's response_template is not followed. */
    /* If false, the chat template shows no tools. fata_tokenize_history then describes them in a
     * message, and asks for calls as `call` has them. */
    bool takes_tools;
    const char *reasoning_begin, *reasoning_end, *content_begin;
    const char *calls_begin, *calls_end; /* Around all of a reply's calls. */
    const char *call, *other_call;       /* Two ways to write one, with $name and $arguments. */
    const char *call_separator;          /* NULL if a reply has at most one call. */
    /* One argument, with $key and $value. If it is NULL, the arguments are a JSON object. */
    const char *argument, *argument_separator;
    const char *string_argument; /* The same for a string that has no quotes. */
    const char *quote;           /* Goes around a string that has no escapes. */
} fata_reply_form;

/* The tokenizer owns it, until its chat template changes. */
FATA_API const fata_reply_form *fata_reply_form_of(const fata_tokenizer *tokenizer);
/* Whether the token is part of that form, as </think> may be. Only the token then counts as the
 * tag, and the same letters in other tokens are text. */
FATA_API bool fata_is_marker(const fata_tokenizer *tokenizer, int32_t token);

/* Splits one reply of a chat, as it streams, into reasoning, content and tool calls. Push each
 * token, finish at the end, and after either take events until there are none. The events do not
 * depend on how the text is cut into tokens. One thread at a time may use a reader. */
typedef struct fata_reader fata_reader;

/* All that it points to is copied. */
typedef struct {
    size_t size;
    const int32_t *prompt; /* It may have begun the reasoning. */
    size_t prompt_count;
    /* A JSON list, as for the chat template. Without tools, calls are content. */
    const char *tools;
    /* The request's stop strings. One that is a tag of the form ends the reply in any part. */
    const char *const *stops;
    size_t stop_count;
    /* A call's events come as the model writes it. Otherwise they come once it is whole and good,
     * and there is no FATA_EVENT_CALL_BROKEN. */
    bool streams_calls;
    bool one_call;       /* Calls after the first are dropped. */
    bool calls_first;    /* A reply that begins as content has no calls. */
    bool is_constrained; /* A mask keeps the reply to the texts of fata_reply_form. */
} fata_reader_options;

typedef enum {
    FATA_EVENT_REASONING, /* A piece of the reasoning. */
    FATA_EVENT_CONTENT,   /* A piece of the answer. */
    FATA_EVENT_CALL,      /* A tool call begins. The text is the tool's name. */
    FATA_EVENT_ARGUMENTS, /* A piece of its arguments. Together they are a JSON object. */
    FATA_EVENT_CALL_END,
    /* In place of CALL_END: the call is malformed or cut off. Its arguments stay unfinished JSON,
     * so that nobody runs it, and what the model wrote follows as content. */
    FATA_EVENT_CALL_BROKEN
} fata_event_kind;

typedef struct {
    fata_event_kind kind;
    const char *text; /* UTF-8, with no NUL at its end. Valid until the next push or finish. */
    size_t length;
} fata_event;

typedef enum {
    FATA_PART_START, /* Reasoning may still begin. */
    FATA_PART_REASONING,
    FATA_PART_CONTENT,
    FATA_PART_CALL,
    FATA_PART_STOPPED /* By a stop string that is a tag. The caller should end the request. */
} fata_part;

/* The tokenizer must outlive the reader, and keep its chat template. */
FATA_API fata_status fata_reader_open(const fata_tokenizer *tokenizer,
                                      const fata_reader_options *options, fata_reader **out,
                                      fata_error *err);
/* A reader for another reply to the same request. The first reader must outlive it. Any thread may
 * call this. */
FATA_API fata_reader *fata_reader_twin(const fata_reader *first);
FATA_API void fata_reader_close(fata_reader *reader);
/* Takes what a fata_token_fn gets. If `text` is NULL, the reader decodes the token itself. */
FATA_API void fata_reader_push(fata_reader *reader, int32_t token, const char *text, size_t length);
FATA_API void fata_reader_finish(fata_reader *reader);
/* Returns false if there is no event. */
FATA_API bool fata_reader_next(fata_reader *reader, fata_event *event);
FATA_API fata_part fata_reader_part(const fata_reader *reader);
/* The index of the one of `stops` that led to FATA_PART_STOPPED, or -1. */
FATA_API int32_t fata_reader_matched_stop(const fata_reader *reader);
/* Answers a request's stops_apply, so that stop strings match only content. It pushes the token and
 * drops the events, so it needs a twin of its own. */
FATA_API bool fata_reader_stops_apply(fata_reader *reader, int32_t token);

/* Structured output: the replies that a request may give. Any number of threads and requests may
 * use one grammar. Equal grammars of one tokenizer share their cached masks. */
typedef struct fata_grammar fata_grammar;

/* Compiles the text of a JSON Schema (docs/schemas.md). Free the grammar before its tokenizer is
 * closed, and after its requests have ended. */
FATA_API fata_status fata_grammar_from_schema(const fata_tokenizer *tokenizer, const char *json,
                                              size_t length, fata_grammar **out, fata_error *err);
FATA_API void fata_grammar_free(fata_grammar *grammar);

/* What a rule matches. */
typedef enum {
    FATA_RULE_LITERAL,   /* The text. */
    FATA_RULE_PAIR,      /* `first`, then `second`. */
    FATA_RULE_EITHER,    /* `first` or `second`. */
    FATA_RULE_REPEAT,    /* `first`, from `min` to `max` times. INT32_MAX is no limit. */
    FATA_RULE_ONE_OF,    /* One byte of the text. */
    FATA_RULE_NONE_OF,   /* One byte that is not in the text. */
    FATA_RULE_TOKEN,     /* Only the token `token`, which may be a special one. */
    FATA_RULE_SCHEMA,    /* JSON that fits the schema in the text. */
    FATA_RULE_ARGUMENTS, /* The same for a tool's parameters: with no type, it is an object. */
    /* Any bytes up to and including the text, if there is one, or `token`, if that is not -1. If
     * `min` is 0, the reply may end before either comes. */
    FATA_RULE_UNTIL
} fata_rule_kind;

typedef struct {
    fata_rule_kind kind;
    int32_t first, second; /* Rules, counted from 1. The rule 0 matches the empty text. */
    int32_t min, max, token;
    const char *text;
    size_t length;
    const char *name; /* What an error calls a schema. May be NULL. */
} fata_rule;

/* Compiles a grammar that puts schemas among other text, such as reasoning and tool calls. `root`
 * is the rule of the whole reply. Rules may be recursive, but not on the left. */
FATA_API fata_status fata_grammar_from_rules(const fata_tokenizer *tokenizer,
                                             const fata_rule *rules, size_t count, int32_t root,
                                             fata_grammar **out, fata_error *err);

/* Opens the reader of a chat's replies, and compiles their grammar in the model's own form, which
 * leaves reasoning free. `*grammar` is NULL if nothing is to be enforced. `json` is an object with
 * any of these keys:
 *
 *   schema      A JSON Schema for the content.
 *   tools       As for the chat template. The parameters of one with "strict" are enforced.
 *   needs_call  If true, the reply must call a tool, and all parameters are enforced.
 *   tool        The name of the one tool that it must call.
 *   stop        A list of the request's stop strings, for the reader.
 *   may_reason  If false, the reply begins no reasoning of its own. */
FATA_API fata_status fata_prepare_reply(const fata_tokenizer *tokenizer, const int32_t *prompt,
                                        size_t prompt_count, const char *json, fata_reader **reader,
                                        fata_grammar **grammar, fata_error *err);

/* Weights, compiled kernels and a KV cache on one device. One thread at a time may use a model,
 * except through fata_info, fata_submit, fata_cancel and fata_interrupt. */
typedef struct fata_model fata_model;

#define FATA_MAX_RANKS 8

/* An external weight: a row-major tensor that the caller owns, in the memory of the model's device.
 * Beside a linear layer's NAME.weight there may be NAME.lora_A.weight and NAME.lora_B.weight, of
 * the same type. The layer then adds (x Aᵀ) Bᵀ, so B must include the adapter's scale. */
typedef struct {
    const char *name; /* As in a checkpoint. */
    const char *type; /* "bf16", "f16" or "f32". */
    int32_t rank;
    const int64_t *dims;
    const void *address;
} fata_weight;

typedef struct {
    size_t size;
    const char *device; /* "auto" (the default), "cpu", "cuda" or "cuda:N". */
    int32_t threads;    /* CPU threads. The default is one for each core. */
    /* How many tokens the KV cache holds, for all requests together. The default follows from free
     * memory (docs/c-api.md). */
    int32_t kv_tokens;
    bool no_megakernel; /* Runs each stage as a launch of its own. */
    bool profile;       /* Times each task, for fata_profile. */
    fata_progress_fn progress;
    void *user;
    /* To open a model on external weights, set this to the text of its config.json, which may also
     * have the keys of generation_config.json. No file is then read, and `name` is only a label.
     * The weights are used in place, unless the kernels need another layout. They must outlive the
     * model, and `device` must be the device that holds them. */
    const char *config_json;
    const fata_weight *weights;
    size_t weight_count;
    /* Prefills every prompt in full, so that no request's tokens depend on earlier ones. */
    bool no_prefix_cache;
    /* "auto" (the default), "stored", "packed", "fp8", "int8", "int4", or a type of GGUF such as
     * "q8_0" (docs/cli.md). */
    const char *weight_format;
    const char *lora; /* The folder of a PEFT adapter, or NULL. */
    /* The number of tensor-parallel ranks (docs/cli.md). A rank is a group of CPU threads, or a
     * GPU. GPUs are taken from the first on, unless a `device` such as "cuda:0,1" lists them. */
    int32_t ranks;
    /* Each process that mpirun started is one rank. All open the model, with the same options. Then
     * rank 0 uses it, and the others call fata_follow. A failure of one ends the model for all. */
    bool mpi;
    /* The most tokens in a request. The default is the model's limit. With longrope the default is
     * the original context length, and a larger value selects RoPE's long factors. */
    int32_t max_context;
    /* The most requests that run side by side, up to FATA_MAX_BATCH. That is also the default,
     * unless the KV cache is small. `max_batch` in fata_model_info has the number in effect. */
    int32_t max_batch;
    /* Starts the work of fata_prepare on other threads, while the weights load. */
    bool compile_ahead;
    /* The text of a manifest (docs/manifest.md), to run in place of the model's own. */
    const char *manifest;
    /* What the CPU does with a product's activations: "auto" (the default), "exact" or "rounded"
     * (docs/cli.md). */
    const char *activations;
} fata_model_options;

FATA_API fata_status fata_model_open(const char *name, const fata_model_options *options,
                                     fata_model **out, fata_error *err);
/* Cancels the requests that have not ended. */
FATA_API void fata_model_close(fata_model *model);
/* Does this rank's share of the work, until rank 0 closes its model. Then close this one. */
FATA_API fata_status fata_follow(fata_model *model, fata_error *err);

typedef struct {
    int32_t token;
    float bias; /* Added to the logit; -INFINITY bans the token. */
} fata_bias;

/* The options apply in this order: biases, penalties, temperature, top-k, top-p, min-p. Zero turns
 * each one off. */
typedef struct {
    size_t size;
    float temperature; /* 0 is greedy. */
    int32_t top_k;
    float top_p, min_p;
    float repetition_penalty;                  /* Over prompt and reply, as in transformers. */
    float presence_penalty, frequency_penalty; /* Over the reply alone, as in OpenAI's API. */
    const fata_bias *biases;
    size_t bias_count;
    bool seeded; /* If false, each request draws a random seed. */
    uint64_t seed;
} fata_sampling;

/* The temperature for a user who gave these filters but no temperature. A filter has no effect on
 * greedy decoding, so if `model_temperature` is 0 and any filter is on, the result is 1. Otherwise
 * it is `model_temperature`. Pass 0 for a filter that was not given; a top_p of 1 is off too. */
FATA_API float fata_default_temperature(float model_temperature, int32_t top_k, double top_p,
                                        double min_p);

/* Owned by the model. */
typedef struct {
    const char *device; /* As "NVIDIA H100 80GB HBM3, sm_90, 132 SMs". */
    /* NULL, or a warning about the latest fallback and its cause: "auto" chose the CPU, a large
     * step is not available, or the verifier could not prove a kernel. Any call that compiles a
     * kernel may set it, so do not read it while another thread uses the model. */
    const char *fallback;
    int32_t vocabulary;
    int32_t context; /* The most tokens in a request, prompt and reply together. */
    int64_t weight_bytes, kv_bytes;
    const fata_sampling *sampling; /* The defaults from generation_config.json. */
    const char *weight_format;     /* As "packed, 12.13 bits a weight". */
    int32_t rank;                  /* This process's rank, with the option `mpi`. */
    /* The size of the external weights that had to be copied. See fata_update_weights. */
    int64_t copied_bytes;
    int32_t max_batch;
} fata_model_info;

FATA_API const fata_model_info *fata_info(const fata_model *model);

/* Tells a model that its external weights have changed or moved. This empties the prefix cache and
 * renews any copies, and compiles nothing. It returns FATA_UNSUPPORTED if a weight's type has
 * changed, if other weights are tied than before, if the weights are packed, or if the kernels
 * cannot read a new address. After a failure, call it again or close the model. No request may be
 * unfinished, or be submitted during the call. */
FATA_API fata_status fata_update_weights(fata_model *model, const fata_weight *weights,
                                         size_t count, fata_error *err);
/* Replaces the model's generation config by this text of a generation_config.json. A failure
 * changes nothing. No request may be unfinished, or be submitted during the call. */
FATA_API fata_status fata_update_generation_config(fata_model *model, const char *json,
                                                   fata_error *err);

/* Compiles every kernel that a request may need. Without this call, each is compiled on first use.
 */
FATA_API fata_status fata_prepare(fata_model *model, fata_error *err);

typedef struct {
    size_t size;
    /* Filled in by fata_usage. */
    int32_t running, waiting;  /* Requests. */
    int32_t pages, held_pages; /* KV pages. Held ones are in use by a request. */
} fata_model_usage;

FATA_API fata_status fata_usage(const fata_model *model, fata_model_usage *usage, fata_error *err);

/* Receives each token with the UTF-8 text that it completes, which may be empty. Text is held back
 * while it is part of a character or may begin a stop string, and what remains at the end arrives
 * with the token -1. There is also a call with the token -1 and no text after each step that leaves
 * a part of the prompt. Returning false ends the request, and drops the text that is held back. */
typedef bool (*fata_token_fn)(void *user, int32_t token, const char *text, size_t length);

#define FATA_MAX_TOP_LOGPROBS 20

/* Log-probabilities under the model's own distribution, before any sampling option applies. */
typedef struct {
    int32_t position; /* Counted from the start of the prompt. */
    int32_t token;
    float logprob;
    int32_t top_count;
    const int32_t *top_tokens; /* The likeliest first. */
    const float *top_logprobs;
} fata_logprobs;

typedef void (*fata_logprobs_fn)(void *user, const fata_logprobs *logprobs);

/* Constrains the next token. It is called before the reply and after each token's on_token, with
 * all bits of `allowed` clear, and sets bit `id % 32` of `allowed[id / 32]` for each allowed token.
 * It returns whether the reply may end here, which decides the end-of-sequence tokens' bits. */
typedef bool (*fata_mask_fn)(void *user, uint32_t *allowed);

typedef enum {
    /* An end-of-sequence token or a stop token, which is passed on with no text; a stop string; or
     * a mask that allows nothing else. */
    FATA_FINISH_STOP,
    FATA_FINISH_LENGTH,    /* max_tokens, or the end of the context. */
    FATA_FINISH_CANCELLED, /* By on_token, fata_cancel or fata_model_close. */
    FATA_FINISH_FAILED     /* See the request's `status` and `error`. */
} fata_finish;

typedef struct {
    size_t size;
    const int32_t *prompt;
    size_t prompt_count;
    int32_t max_tokens; /* The default is the generation config's, or as many as fit. */
    bool ignore_eos;    /* Also ignores the generation config's stop strings. */
    /* Decodes the tokens to text. Its end-of-sequence token also ends the request. May be NULL. */
    const fata_tokenizer *tokenizer;
    fata_token_fn on_token; /* May be NULL. */
    void *user;
    const fata_sampling *sampling; /* NULL takes the model's. */
    /* Stop strings, which need a tokenizer. The text ends before the first match. A string that
     * spells a special token also matches that token. */
    const char *const *stops;
    size_t stop_count;
    bool speculate;               /* Speculates by prompt lookup, which changes no token. */
    fata_logprobs_fn on_logprobs; /* May be NULL. Comes before the token's on_token. */
    int32_t top_logprobs;
    bool score_prompt; /* on_logprobs also gets each prompt token but the first. */
    /* May be NULL. A GPU computes the next step meanwhile. */
    fata_mask_fn on_mask;
    /* May be NULL. Called once the results are filled in; the request may then be freed. */
    void (*on_end)(void *user);

    /* Filled in when the request ends. Compiling counts in neither time. */
    fata_finish finish;
    /* FATA_INVALID if only this request failed: its logits were not finite, or every token was
     * banned. Any other failure is also returned by fata_advance. */
    fata_status status;
    fata_error error;
    int32_t token_count;
    int32_t cached_tokens; /* Prompt tokens that came from the prefix cache. */
    int32_t drafted_tokens, accepted_tokens;
    double prompt_ms; /* From submitting to the first token. */
    double decode_ms; /* From the first token to the last. */

    /* Requests share pages of the prefix cache only if their salts are equal. NULL is "". */
    const char *cache_salt;
    /* May be NULL. Called before each token's on_token, it returns whether stop strings apply to
     * that token. If they do not, the token's text is never part of a match. */
    bool (*stops_apply)(void *user, int32_t token);

    /* Each of these ids ends the request, also under ignore_eos. A mask is not changed for them. */
    const int32_t *stop_tokens;
    size_t stop_token_count;
    /* The reply's first `min_tokens` tokens are no end-of-sequence or stop tokens, and match none
     * of `stops`. A mask may still end it sooner. The default is the generation config's. */
    int32_t min_tokens;
    /* Filled in when the request ends: the index of the one of `stops` that matched, or -1. */
    int32_t matched_stop;

    /* May be NULL. It masks each token, and must outlive the request. If there is on_mask too, that
     * gets the grammar's bits and may clear some, and both must allow an end. */
    fata_grammar *grammar;
} fata_request;

/* A reader's event, whose text is the next `length` bytes of the transcript's `event_text`. */
typedef struct {
    fata_event_kind kind;
    size_t length;
} fata_transcript_event;

/* Gathers a reply, for a language whose own callbacks would be slow. Make it the request's `user`,
 * and give the request these callbacks. */
typedef struct {
    size_t size;
    fata_reader *reader; /* May be NULL. It gets each token. */
    /* Filled in by the callbacks. */
    int32_t *tokens;
    size_t token_count;
    char *text; /* With no NUL at its end. */
    size_t text_length;
    /* For each fata_logprobs: its own token, and then its likeliest ones. */
    int32_t *scored_tokens;
    float *logprobs;
    size_t logprob_count;
    fata_transcript_event *events; /* Pieces of one kind that follow each other are joined. */
    size_t event_count;
    char *event_text;
    size_t event_text_length;
    bool out_of_memory; /* The request was then cancelled. */
    /* May be NULL. A twin of the reader, for fata_transcript_stops_apply. If it stops, the request
     * is cancelled. */
    fata_reader *lookahead;
} fata_transcript;

FATA_API bool fata_transcript_on_token(void *transcript, int32_t token, const char *text,
                                       size_t length);
FATA_API void fata_transcript_on_logprobs(void *transcript, const fata_logprobs *logprobs);
FATA_API bool fata_transcript_stops_apply(void *transcript, int32_t token);
/* Takes the reader's last events, once the request has ended. */
FATA_API void fata_transcript_finish(fata_transcript *transcript);
/* Frees all that was gathered. The transcript can go on from there. */
FATA_API void fata_transcript_clear(fata_transcript *transcript);

/* Up to this many requests decode side by side, and the others wait in order. See `max_batch`. */
#define FATA_MAX_BATCH 256

/* Queues a request. The struct and its tokenizer must stay in place until the request has ended;
 * all else that it points to is copied. A refused request gets no callback. Any thread, and any
 * callback, may call fata_submit and fata_cancel. */
FATA_API fata_status fata_submit(fata_model *model, fata_request *request, fata_error *err);
/* Cancels a request, which then ends within fata_advance. Does nothing if it has ended. */
FATA_API void fata_cancel(fata_model *model, fata_request *request);
/* Asks a fata_advance that is under way to return after its present step. Any thread may call it.
 */
FATA_API void fata_interrupt(fata_model *model);

/* Works for a short while: a prefill step, or a run of decode steps. Callbacks come on this
 * thread. `*unfinished` counts the requests that are left; it may be NULL. An error ends those that
 * were running, and the model stays usable. */
FATA_API fata_status fata_advance(fata_model *model, size_t *unfinished, fata_error *err);

/* Submits any number of requests, or none if one is refused, and advances until they have ended.
 * If one fails alone, the others run to their ends, and its error is returned. */
FATA_API fata_status fata_generate(fata_model *model, fata_request *const *requests, size_t count,
                                   fata_error *err);

/* Feeds the tokens one in each step, and fills `logits`, which is [count, vocabulary]. Like
 * fata_bench, it is refused while a request is unfinished. */
FATA_API fata_status fata_logits(fata_model *model, const int32_t *tokens, size_t count,
                                 float *logits, fata_error *err);

typedef struct {
    size_t size;
    int32_t batch;                 /* The default is 1. */
    int32_t context;               /* The mean over the timed steps. The default is 512. */
    int32_t prompt_tokens;         /* For the time to the first token; 0 leaves that out. */
    const fata_sampling *sampling; /* NULL is greedy. */
    /* Filled in by fata_bench. */
    double step_ms;               /* The median of five runs. */
    double step_bytes;            /* Weights and KV that a step reads. */
    double read_bytes_per_second; /* A plain read of the device's memory. */
    double first_token_ms;
    /* If set, the requests' contexts rise from `context` to this, each by the same factor. */
    int32_t longest_context;
} fata_benchmark;

/* The KV cache must hold each request's context and FATA_BENCH_MARGIN tokens more, and the prompt.
 */
#define FATA_BENCH_MARGIN 128
FATA_API fata_status fata_bench(fata_model *model, fata_benchmark *benchmark, fata_error *err);

/* The model's last step, as a Chrome trace and as a table by stage. Needs the option `profile`.
 * The caller frees both with fata_free. */
FATA_API fata_status fata_profile(fata_model *model, char **trace_json, char **table,
                                  fata_error *err);

typedef struct {
    size_t size;
    /* "manifest", "graph", "canonical", "mugraph", "dot", "tiles", "plan", "cuda" (the default) or
     * "cubin". */
    const char *emit;
    const char *arch; /* "sm_90" (the default) and the like, or "cpu". */
    int32_t rows;     /* Of one of the device's buckets. The default is 1. */
    fata_progress_fn progress;
    void *user;
    bool loop; /* Shows a program as fata_loop_open compiles it, not as fata_program_open does. */
    const char *weight_format, *lora; /* As in fata_model_options, but "auto" is "stored". */
    int32_t ranks;       /* Tensor-parallel ranks, each on a whole device. For a loop, all have one
                            program. */
    int64_t max_context; /* As in fata_model_options. It chooses longrope's factors. */
    bool prefill;        /* Takes the prefill step of `rows`, where a decode step has as many. */
} fata_compile_options;

/* Shows one level of a model's decode step or, when `name` ends in ".fata", of the tensor program
 * in that file (docs/superoptimizer.md). The "graph" level is itself a program. Needs no GPU, and
 * no weights but for "manifest" (docs/manifest.md), which names them. From "mugraph" on, a
 * program's `*report` has the lines of fata_program_warnings. That of any cubin has the verifier's
 * verdict on the stages and the compiler's account of registers and spills. It is NULL if there is
 * nothing to say. `report` may be NULL. The caller frees both results with fata_free. */
FATA_API fata_status fata_compile(const char *name, const fata_compile_options *options,
                                  char **bytes, size_t *size, char **report, fata_error *err);

typedef enum {
    FATA_NOT_PROVED, /* Neither of the others could be shown. */
    FATA_EQUAL,      /* Over the reals, with the bound and assumptions of docs/superoptimizer.md. */
    FATA_DIFFERENT   /* At an element that was found in float64. */
} fata_verdict;

/* Decides whether the tensor programs in two files compute the same. Needs no GPU. `*detail` says
 * what was compared, which element differs, or why there is no proof; the caller frees it with
 * fata_free. `detail` may be NULL. */
FATA_API fata_status fata_verify(const char *path_a, const char *path_b, fata_verdict *result,
                                 char **detail, fata_error *err);

/* Receives a line of progress, a few times a second. Returning false cancels. */
typedef bool (*fata_line_fn)(void *user, const char *line);

typedef enum {
    FATA_STOP_EXHAUSTED, /* Nothing was left to try. */
    FATA_STOP_STATES,    /* A piece of the program reached the limit on states. */
    FATA_STOP_BUDGET
} fata_stop;

typedef struct {
    size_t size;
    const char *device; /* As in fata_model_options. */
    /* In place of a device, for a program: "sm_90" and the like. Candidates are then ranked by the
     * cost model alone, and the winner is run on the CPU. */
    const char *arch;
    int32_t threads;       /* For the search and the CPU. The default is one for each core. */
    double budget_seconds; /* For searching and timing. The default is 50, or 300 for a model. */
    bool again;            /* Searches even if a result is stored. */
    bool no_default; /* For a program: takes the default fuser's result only as a last resort. */
    bool no_pruning; /* Turns pruning off, to measure what it saves. */
    fata_line_fn on_line; /* May be NULL. */
    fata_progress_fn progress;
    void *user;
    const char *weight_format; /* For a model, as in fata_model_options. */
    /* Filled in by fata_optimize. */
    bool reused; /* A stored result was used, and nothing was searched. */
    bool timed;  /* If false, before_us and after_us are the cost model's estimates. */
    fata_stop stop;
    fata_verdict verdict;
    int64_t states;             /* How many the search visited. */
    double search_seconds;      /* Searching and verifying, without timing. */
    double before_us, after_us; /* One call, or a model's step for one request. */
} fata_optimization;

/* Finds the fastest kernels for a model or, when `name` ends in ".fata", for the tensor program in
 * that file (docs/superoptimizer.md). The result is stored in the user's cache folder, where
 * fata_model_open, fata_program_open and fata_compile find it. `*report` lists the candidates and
 * the winner's verdict; the caller frees it with fata_free. `report` may be NULL. */
FATA_API fata_status fata_optimize(const char *name, fata_optimization *optimization, char **report,
                                   fata_error *err);

/* A tensor program, compiled for one device. One thread at a time may use it. Its launches share a
 * workspace, so they must not overlap: put them on one stream, or order them. */
typedef struct fata_program fata_program;

typedef struct {
    size_t size;
    const char *device; /* "cpu", "cuda" or "cuda:N". Required. */
    int32_t threads;    /* CPU threads. The default is one for each core. */
    bool no_tuning;     /* Takes the default fuser's kernels even if a result is stored. */
} fata_program_options;

FATA_API fata_status fata_program_open(const char *path, const fata_program_options *options,
                                       fata_program **out, fata_error *err);
/* The program's launches must have ended. */
FATA_API void fata_program_close(fata_program *compiled);

/* Owned by the program. */
typedef struct {
    const char *name;
    const char *role; /* "input", "weight", "step", "scalar", "state" or "output". */
    const char *type; /* "bf16", "f16", "f32", "i32" or "i64". */
    int32_t rank;
    /* If not 0, the tensor is paged: a page has this many positions, and strides[0] is the distance
     * between pages. */
    int32_t page_length;
    const int64_t *dims;
    /* In elements, or -1 for a stride that a scalar input gives. Gaps in pages must hold zeros. */
    const int64_t *strides;
} fata_tensor;

/* The inputs in the program's order, then the outputs; NULL past the last. */
FATA_API const fata_tensor *fata_program_tensor(const fata_program *compiled, size_t index);

/* A line for each kernel that the cost model puts far above its floor on a GPU, with the likeliest
 * cause; or NULL. Owned by the program. */
FATA_API const char *fata_program_warnings(const fata_program *compiled);

/* Takes an address on the device for each tensor, a multiple of 16, and for a scalar its value, as
 * (void *)(intptr_t)value. What is written must overlap no other tensor. A GPU queues one or more
 * kernels on the CUDA stream, which may be NULL or be capturing a graph; the CPU returns when it
 * has ended. */
FATA_API fata_status fata_program_launch(fata_program *compiled, void *const *addresses,
                                         size_t count, void *stream, fata_error *err);
/* Waits for the stream, and reports a launch that timed out. */
FATA_API fata_status fata_program_wait(fata_program *compiled, void *stream, fata_error *err);

/* A program that states one step of decoding, compiled as a model is: its kernel loops on the
 * device, over the caller's tensors. The output `next`, one i32 for each row, gives the following
 * step its tokens. Row r is request r. One thread at a time may use a loop. */
typedef struct fata_loop fata_loop;

typedef struct {
    size_t size;
    const char *device; /* "cpu", "cuda" or "cuda:N". Required. */
    int32_t threads;    /* CPU threads. The default is one for each core. */
    bool profile;       /* Times each task, for fata_loop_profile. */
    /* With more than one, this is process `rank` of that many under mpirun. Each gives a program of
     * its own, whose allreduces pair up in order. All open and run their loops together, and a
     * failure or a refusal of one ends them for all. */
    int32_t ranks, rank;
} fata_loop_options;

/* Takes an address for each input whose role is not "step", in the program's order, then for each
 * output. The tensors are row-major and unpaged, on a GPU at multiples of 16, and must outlive the
 * loop. */
FATA_API fata_status fata_loop_open(const char *path, void *const *addresses, size_t count,
                                    const fata_loop_options *options, fata_loop **out,
                                    fata_error *err);
FATA_API void fata_loop_close(fata_loop *loop);

/* Receives each step's tokens: one for each row, and -1 for a row that has ended. Returning false
 * cancels the run. A GPU is then a few steps ahead, and those are still reported. */
typedef bool (*fata_step_fn)(void *user, const int32_t *tokens);

typedef struct {
    size_t size;
    const int32_t *tokens, *positions; /* For the first step, one for each row. */
    size_t rows;                       /* Any further rows of the program are idle. */
    int32_t steps;                     /* The most to run. Each cache must be long enough. */
    const int32_t *end_ids;            /* A row ends when it gives one of these. */
    size_t end_id_count;               /* At most 14. */
    fata_step_fn on_step;              /* May be NULL. */
    void *user;
} fata_loop_request;

/* Returns when all rows have ended. A GPU runs on a stream of Fata's own, so the caller's work on
 * the tensors must have ended. */
FATA_API fata_status fata_loop_run(fata_loop *loop, const fata_loop_request *request,
                                   fata_error *err);

/* As fata_profile. */
FATA_API fata_status fata_loop_profile(fata_loop *loop, char **trace_json, char **table,
                                       fata_error *err);

#ifdef __cplusplus
}
#endif

#endif
