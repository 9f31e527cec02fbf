#include "server/params.h"

#include <assert.h>
#include <float.h>

#include "app/memory.h"

void params_open(request_params *params) {
    *params = (request_params){
        .choices_per_prompt = 1, .max_tokens = NO_TOKEN_LIMIT, .top_logprobs = NO_LOGPROBS};
}

void params_close(request_params *params) {
    for (int i = 0; i < params->prompt_count; i++) {
        fata_free(params->prompts[i].tokens);
        buffer_close(&params->prompts[i].echo);
        free(params->prompts[i].offsets);
    }
    for (size_t i = 0; i < params->stop_count; i++) {
        free(params->stops[i]);
    }
    fata_reader_close(params->parser_config.reader);
    free(params->sampling.biases.items);
    free(params->stop_tokens.tokens);
    fata_free(params->reasoning_end.tokens);
    free(params->client);
    if (params->state) {
        params->free_state(params->state);
    }
    buffer_close(&params->cache_salt);
    grammar_free(&params->grammar);
}

static void read_stops(request_params *params, fields *f, const char *key) {
    json *given = field_any(f, key);
    bool is_list = json_object_is_type(given, json_type_array);
    size_t count = is_list ? count_of(given) : given != NULL;
    if (count > MAX_STOPS) {
        field_refuse(f, key, "has %zu strings; the limit is %d", count, MAX_STOPS);
    }
    for (size_t i = 0; i < count && !f->error->status; i++) {
        json *value = is_list ? json_object_array_get_idx(given, i) : given;
        strview stop = string_of(value);
        if (!json_object_is_type(value, json_type_string) || strlen(stop.at) != stop.length) {
            field_mismatch(f, key, "a string or an array of strings, without NUL");
        } else if (stop.length > MAX_STOP_BYTES) {
            field_refuse(f, key, "has a string of %zu bytes; the limit is %d", stop.length,
                         MAX_STOP_BYTES);
        } else if (stop.length > 0) {
            params->stops[params->stop_count++] = must(strdup(stop.at));
        }
    }
}

static void read_sampler(sampling_values *s, fields *f) {
    s->temperature = field_real(f, "temperature", 0, MAX_FACTOR);
    s->top_p = field_real(f, "top_p", 0, 1);
    /* The engine takes a top_p of 0 as "off", but a client means only the likeliest token. */
    s->top_p.value = s->top_p.value > 0 ? s->top_p.value : FLT_MIN;
    s->min_p = field_real(f, "min_p", 0, 1);
    /* The first name is Ollama's and llama.cpp's. */
    const char *repetition_key =
        field_any(f, "repeat_penalty") ? "repeat_penalty" : "repetition_penalty";
    s->repetition_penalty = field_real(f, repetition_key, 0, MAX_FACTOR);
    s->presence_penalty = field_real(f, "presence_penalty", -MAX_FACTOR, MAX_FACTOR);
    s->frequency_penalty = field_real(f, "frequency_penalty", -MAX_FACTOR, MAX_FACTOR);
    /* Clients send -1 for no limit, and for no seed. */
    int64_t top_k = field_integer(f, "top_k", -1, INT32_MAX, 0);
    s->top_k = (optional_number){field_any(f, "top_k") != NULL, top_k > 0 ? (int32_t)top_k : 0};
    int64_t seed = field_integer(f, "seed", INT64_MIN, INT64_MAX, -1);
    s->seed = (optional_seed){seed != -1, (uint64_t)seed};
}

void params_read_sampling(request_params *params, const served_model *s, fields *f,
                          const char *stop_key) {
    read_sampler(&params->sampling, f);
    read_stops(params, f, stop_key);
    params->stop_tokens = field_tokens(s, f, "stop_token_ids");
    params->min_tokens = (int32_t)field_integer(f, "min_tokens", 0, INT32_MAX, 0);
    params->ignore_eos = field_flag(f, "ignore_eos", false);
}

/* The length prefix keeps client "ab" with salt "c" apart from client "a" with salt "bc". */
void params_set_client(request_params *params, strview client) {
    params->client = must(strndup(client.at, client.length));
    fprintf(buffer_stream(&params->cache_salt), "%zu:", client.length);
    buffer_add(&params->cache_salt, client);
}

void params_read_salt(request_params *params, fields *f) {
    json *given = field_typed(f, "cache_salt", json_type_string);
    size_t length = string_of(given).length;
    if (length > MAX_SALT_BYTES) {
        field_refuse(f, "cache_salt", "has %zu bytes; the limit is %d", length, MAX_SALT_BYTES);
    } else if (length > 0) {
        /* The engine reads the salt as a C string, and in its JSON form any NUL is escaped. */
        buffer_add(&params->cache_salt, document_print(given));
    }
}

void params_read_single(request_params *params, const served_model *s, fields *f,
                        const char *limit_key, const char *stop_key) {
    served_model_check_name(s, field_string(f, "model"), f->error);
    params->max_tokens = (int32_t)field_integer(f, limit_key, 0, INT32_MAX, NO_TOKEN_LIMIT);
    params->streams = params->parser_config.streams_calls = field_flag(f, "stream", false);
    params_read_sampling(params, s, f, stop_key);
    params_read_salt(params, f);
}

void params_read_logprobs(request_params *params, fields *f) {
    int64_t tops = field_integer(f, "top_logprobs", 0, FATA_MAX_TOP_LOGPROBS, 0);
    if (field_flag(f, "logprobs", false)) {
        params->top_logprobs = (int32_t)tops;
    } else if (tops > 0) {
        field_refuse(f, "top_logprobs", "needs logprobs to be true");
    }
}

static encoded_prompt *add_prompt(request_params *params, int32_t *tokens, size_t count) {
    assert(params->prompt_count < MAX_CHOICES);
    encoded_prompt *added = &params->prompts[params->prompt_count++];
    *added = (encoded_prompt){.tokens = tokens, .count = count};
    return added;
}

void params_add_tokens(request_params *params, const served_model *s, int32_t *tokens,
                       size_t count) {
    encoded_prompt *added = add_prompt(params, tokens, count);
    if (params->echoes && count < (size_t)fata_info(s->model)->context) {
        detokenize(s->tokenizer, tokens, count, &added->echo);
    }
}

bool params_add_text(request_params *params, const served_model *s, strview text,
                     api_error *error) {
    int32_t *tokens;
    size_t count;
    fata_error err;
    fata_status status = (params->is_bare ? fata_tokenize_bare : fata_tokenize)(
        s->tokenizer, text.at, text.length, &tokens, &count, &err);
    if (!api_error_check(error, "cannot encode the prompt: ", status, &err)) {
        return false;
    }
    encoded_prompt *added = add_prompt(params, tokens, count);
    if (params->echoes) {
        buffer_add(&added->echo, text);
    }
    if (params->echoes && params->top_logprobs != NO_LOGPROBS &&
        count < (size_t)fata_info(s->model)->context) {
        added->offsets = prompt_offsets(s, text, (token_list){tokens, count});
    }
    return true;
}

bool params_add_infill(request_params *params, const served_model *s, strview prefix,
                       fields *request) {
    buffer text = {0};
    bool ok = prompt_infill(s, prefix, string_of(field_any(request, "suffix")), &text)
                  ? params_add_text(params, s, buffer_view(&text), request->error)
                  : field_refuse(request, "suffix",
                                 "needs a model with tokens for filling in the middle");
    buffer_close(&text);
    return ok;
}

int params_find_bad_prompt(const request_params *params, const served_model *s) {
    const fata_model_info *info = fata_info(s->model);
    for (int i = 0; i < params->prompt_count; i++) {
        const encoded_prompt *prompt = &params->prompts[i];
        bool is_bad = prompt->count == 0 || prompt->count >= (size_t)info->context;
        for (size_t at = 0; at < prompt->count && !is_bad; at++) {
            is_bad = prompt->tokens[at] >= info->vocabulary;
        }
        if (is_bad) {
            return i;
        }
    }
    return 0;
}
