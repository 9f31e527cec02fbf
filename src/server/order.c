#include "server/order.h"

#include <assert.h>
#include <float.h>

void order_open(order *o) {
    *o = (order){.copies = 1, .max_tokens = ALL_TOKENS, .top_scores = NO_SCORES};
}

void order_close(order *o) {
    for (int i = 0; i < o->prompt_count; i++) {
        fata_free(o->prompts[i].tokens);
        buffer_close(&o->prompts[i].echo);
        free(o->prompts[i].offsets);
    }
    for (size_t i = 0; i < o->stop_count; i++) {
        free(o->stops[i]);
    }
    for (size_t i = 0; i < o->split.name_count; i++) {
        free(o->split.names[i]);
    }
    free(o->split.names);
    free(o->sampling.biases.items);
    buffer_close(&o->cache_salt);
    grammar_free(&o->grammar);
}

static void read_stops(order *o, fields *f) {
    json *given = field_any(f, "stop");
    bool is_list = json_object_is_type(given, json_type_array);
    size_t count = is_list ? count_of(given) : given != NULL;
    if (count > MAX_STOPS) {
        field_refuse(f, "stop", "has %zu strings; the limit is %d", count, MAX_STOPS);
    }
    for (size_t i = 0; i < count && !f->problem->status; i++) {
        json *value = is_list ? json_object_array_get_idx(given, i) : given;
        slice stop = string_of(value);
        if (!json_object_is_type(value, json_type_string) || strlen(stop.at) != stop.length) {
            field_mismatch(f, "stop", "a string or an array of strings, without NUL");
        } else if (stop.length > MAX_STOP_BYTES) {
            field_refuse(f, "stop", "has a string of %zu bytes; the limit is %d", stop.length,
                         MAX_STOP_BYTES);
        } else if (stop.length > 0) {
            o->stops[o->stop_count++] = must(strdup(stop.at));
        }
    }
}

void order_read_sampling(order *o, fields *f, const char *repetition_key) {
    sampling_values *s = &o->sampling;
    s->temperature = field_real(f, "temperature", 0, MAX_FACTOR);
    s->top_p = field_real(f, "top_p", 0, 1);
    /* To the engine 0 is off, but a client means the likeliest token alone. */
    s->top_p.value = s->top_p.value > 0 ? s->top_p.value : FLT_MIN;
    s->min_p = field_real(f, "min_p", 0, 1);
    s->repetition_penalty = field_real(f, repetition_key, 0, MAX_FACTOR);
    s->presence_penalty = field_real(f, "presence_penalty", -MAX_FACTOR, MAX_FACTOR);
    s->frequency_penalty = field_real(f, "frequency_penalty", -MAX_FACTOR, MAX_FACTOR);
    /* Clients send -1 for no limit, and for no seed. */
    int64_t top_k = field_integer(f, "top_k", -1, INT32_MAX, 0);
    s->top_k = (optional_number){field_any(f, "top_k") != NULL, top_k > 0 ? (int32_t)top_k : 0};
    int64_t seed = field_integer(f, "seed", INT64_MIN, INT64_MAX, -1);
    s->seed = (optional_seed){seed != -1, (uint64_t)seed};
    read_stops(o, f);
}

/* The length keeps apart pairs whose texts would join to the same. */
void order_set_client(order *o, slice client) {
    fprintf(text_stream(&o->cache_salt), "%zu:", client.length);
    text_add(&o->cache_salt, client);
}

void order_read_salt(order *o, fields *f) {
    json *given = field_typed(f, "cache_salt", json_type_string);
    size_t length = string_of(given).length;
    if (length > MAX_SALT_BYTES) {
        field_refuse(f, "cache_salt", "has %zu bytes; the limit is %d", length, MAX_SALT_BYTES);
    } else if (length > 0) {
        /* As JSON it has no NUL, at which the engine would stop. */
        text_add(&o->cache_salt, document_print(given));
    }
}

void order_read_scores(order *o, fields *f) {
    int64_t tops = field_integer(f, "top_logprobs", 0, FATA_MAX_TOP_LOGPROBS, 0);
    if (field_flag(f, "logprobs", false)) {
        o->top_scores = (int32_t)tops;
    } else if (tops > 0) {
        field_refuse(f, "top_logprobs", "needs logprobs to be true");
    }
}

static order_prompt *add_prompt(order *o, int32_t *tokens, size_t count) {
    assert(o->prompt_count < MAX_CHOICES);
    order_prompt *added = &o->prompts[o->prompt_count++];
    *added = (order_prompt){.tokens = tokens, .count = count};
    return added;
}

void order_add_tokens(order *o, const service *s, int32_t *tokens, size_t count) {
    order_prompt *added = add_prompt(o, tokens, count);
    if (o->echoes && count < (size_t)fata_info(s->model)->context) {
        tokens_spell(s->tokenizer, tokens, count, &added->echo);
    }
}

bool order_add_text(order *o, const service *s, slice text, problem *p) {
    int32_t *tokens;
    size_t count;
    fata_error err;
    fata_status status = fata_tokenize(s->tokenizer, text.at, text.length, &tokens, &count, &err);
    if (!problem_check(p, "cannot encode the prompt: ", status, &err)) {
        return false;
    }
    order_prompt *added = add_prompt(o, tokens, count);
    if (o->echoes) {
        text_add(&added->echo, text);
    }
    if (o->echoes && o->top_scores != NO_SCORES && count < (size_t)fata_info(s->model)->context) {
        added->offsets = prompt_offsets(s, text, (token_list){tokens, count});
    }
    return true;
}

int order_find_bad_prompt(const order *o, const service *s) {
    const fata_model_info *info = fata_info(s->model);
    for (int i = 0; i < o->prompt_count; i++) {
        const order_prompt *prompt = &o->prompts[i];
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
