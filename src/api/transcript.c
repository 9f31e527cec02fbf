/* Callbacks that gather a reply in a fata_transcript. */
#include <stdlib.h>
#include <string.h>

#include "fata.h"

/* An array's capacity follows from its length, so the struct need not store it. */
static size_t capacity_for(size_t count) {
    size_t capacity = count ? 64 : 0;
    while (capacity < count) {
        capacity *= 2;
    }
    return capacity;
}

/* Appends `more` elements to an array of `count`, and returns the array. */
static void *append(fata_transcript *t, void *array, size_t count, const void *elements,
                    size_t more, size_t element_bytes) {
    if (more == 0 || t->out_of_memory) {
        return array;
    }
    size_t capacity = capacity_for(count + more);
    char *grown =
        capacity > capacity_for(count) ? reallocarray(array, capacity, element_bytes) : array;
    if (!grown) {
        t->out_of_memory = true;
        return array;
    }
    memcpy(grown + count * element_bytes, elements, more * element_bytes);
    return grown;
}

static bool continues_last(const fata_transcript *t, fata_event_kind kind) {
    return kind != FATA_EVENT_CALL && t->event_count > 0 &&
           t->events[t->event_count - 1].kind == kind;
}

static void take_events(fata_transcript *t) {
    for (fata_event e; fata_reader_next(t->reader, &e);) {
        size_t added = !continues_last(t, e.kind);
        t->events = append(t, t->events, t->event_count, &(fata_transcript_event){e.kind, 0}, added,
                           sizeof *t->events);
        t->event_text = append(t, t->event_text, t->event_text_length, e.text, e.length, 1);
        if (!t->out_of_memory) {
            t->event_count += added;
            t->events[t->event_count - 1].length += e.length;
            t->event_text_length += e.length;
        }
    }
}

bool fata_transcript_on_token(void *transcript, int32_t token, const char *text, size_t length) {
    fata_transcript *t = transcript;
    t->text = append(t, t->text, t->text_length, text, length, 1);
    t->tokens = append(t, t->tokens, t->token_count, &token, token >= 0, sizeof token);
    if (!t->out_of_memory) {
        t->text_length += length;
        t->token_count += token >= 0;
    }
    if (t->reader) {
        fata_reader_push(t->reader, token, text, length);
        take_events(t);
    }
    return !t->out_of_memory && fata_reader_part(t->lookahead) != FATA_PART_STOPPED;
}

bool fata_transcript_stops_apply(void *transcript, int32_t token) {
    return fata_reader_stops_apply(((fata_transcript *)transcript)->lookahead, token);
}

void fata_transcript_finish(fata_transcript *t) {
    if (t && t->reader) {
        fata_reader_finish(t->reader);
        take_events(t);
    }
}

static void add_logprobs(fata_transcript *t, const int32_t *tokens, const float *logprobs,
                         size_t count) {
    t->scored_tokens = append(t, t->scored_tokens, t->logprob_count, tokens, count, sizeof *tokens);
    t->logprobs = append(t, t->logprobs, t->logprob_count, logprobs, count, sizeof *logprobs);
    t->logprob_count += t->out_of_memory ? 0 : count;
}

void fata_transcript_on_logprobs(void *transcript, const fata_logprobs *logprobs) {
    add_logprobs(transcript, &logprobs->token, &logprobs->logprob, 1);
    add_logprobs(transcript, logprobs->top_tokens, logprobs->top_logprobs,
                 (size_t)logprobs->top_count);
}

void fata_transcript_clear(fata_transcript *t) {
    if (t) {
        free(t->tokens);
        free(t->text);
        free(t->scored_tokens);
        free(t->logprobs);
        free(t->events);
        free(t->event_text);
        *t = (fata_transcript){.size = t->size, .reader = t->reader, .lookahead = t->lookahead};
    }
}
