#include "reply/setup.h"

#include <string.h>

#include "base/util.h"

/* How much of a prompt is searched: for a delimiter at its very end, and for the anchor. */
enum { TAIL_TOKENS = 64, TURN_TOKENS = 8192 };

static marked_text decode_end(const reader_setup *s, const fata_reader_options *o, size_t count) {
    marked_text t = {.has_ended = true};
    detokenizer *decoder = detokenizer_new(s->tokens, true);
    strbuf piece = {0};
    for (size_t i = o->prompt_count - MIN(count, o->prompt_count); i < o->prompt_count; i++) {
        const marker *m = layout_marker(s->layout, o->prompt[i]);
        strbuf_truncate(&piece, 0);
        if (!m) {
            detokenizer_push(decoder, o->prompt[i], &piece);
        }
        marked_append(&t, m ? m->text : (span){piece.text, piece.length}, m ? BYTE_MARKER : 0);
    }
    strbuf_free(&piece);
    detokenizer_free(decoder);
    return t;
}

static match find_last(const delimiter *d, marked_text *t, int options) {
    match last = match_none(t);
    match m = {0};
    while ((m = delimiter_find(d, t, m.end, options | FIND_NOT_EMPTY)).kind == MATCH_WHOLE) {
        last = m;
    }
    return last;
}

static bool ends_text(const marked_text *t, match m) {
    return m.kind == MATCH_WHOLE && marked_skip_spaces(t, m.end) == t->bytes.length;
}

/* A template may write <think> to begin the reasoning, or </think> to turn it off. */
static void read_tail(reader_setup *s, marked_text *t) {
    for (int i = 0; i < s->layout->regions.count; i++) {
        const region *r = &s->layout->regions.at[i];
        int options = r->spec.may_be_spelled ? FIND_SPELLED : 0;
        match opening = find_last(&r->delimiters[OPEN], t, options);
        if (!region_is_call(r) && ends_text(t, opening)) {
            s->first_region = r;
            s->is_first_spelled = region_is_spelled(r, t, opening);
        }
        s->has_reasoned |= r->spec.kind == HOLDS_REASONING &&
                           ends_text(t, find_last(&r->delimiters[CLOSE], t, options));
    }
}

/* Follows the regions of text from the anchor on, for a prompt that ends in the midst of one. */
static void read_turn(reader_setup *s, marked_text *t) {
    match m = find_last(&s->layout->anchor, t, 0);
    while (m.kind == MATCH_WHOLE) {
        const region *opened = NULL;
        match first = match_none(t);
        for (int i = 0; i < s->layout->regions.count; i++) {
            const region *r = &s->layout->regions.at[i];
            match opening = delimiter_find(&r->delimiters[OPEN], t, m.end, FIND_NOT_EMPTY);
            if (!region_is_call(r) && match_precedes(opening, first)) {
                first = opening;
                opened = r;
            }
        }
        m = opened ? delimiter_find(&opened->delimiters[CLOSE], t, first.end, 0) : first;
        s->first_region = opened && m.kind != MATCH_WHOLE ? opened : s->first_region;
    }
}

static fata_status read_tools(reader_setup *s, const char *text, fata_error *err) {
    fata_status status = json_parse(text, strlen(text), &s->tools, err);
    if (status == FATA_OK && json_kind_of(s->tools) != JSON_ARRAY) {
        status = FAIL(err, FATA_INVALID, "found an object, expected a list");
    }
    if (status != FATA_OK) {
        error_prefix(err, "tools");
    } else if (json_count(s->tools) == 0) {
        json_free(s->tools);
        s->tools = NULL;
    }
    return status;
}

fata_status reader_setup_open(reader_setup *s, const reply_form *form, const tokenizer *tokens,
                              const fata_reader_options *options, fata_error *err) {
    *s = (reader_setup){*options, tokens,
                        .layout = reply_form_layout(form, options->is_constrained)};
    s->first_region = &s->layout->outside;
    if ((options->prompt_count && !options->prompt) || (options->stop_count && !options->stops)) {
        return FAIL(err, FATA_INVALID, "the prompt or the stop strings have a count, but are NULL");
    }
    TRY(options->tools ? read_tools(s, options->tools, err) : FATA_OK);
    for (size_t i = 0; i < options->stop_count; i++) {
        if (!options->stops[i] || !*options->stops[i]) {
            return FAIL(err, FATA_INVALID, "stop string %zu is empty", i);
        }
        LIST_PUSH(&s->arena, s->stops, span_of(arena_printf(&s->arena, "%s", options->stops[i])));
    }
    if (s->layout->anchor.regex) {
        marked_text turn = decode_end(s, options, TURN_TOKENS);
        read_turn(s, &turn);
        marked_free(&turn);
    }
    marked_text tail = decode_end(s, options, TAIL_TOKENS);
    read_tail(s, &tail);
    marked_free(&tail);
    return FATA_OK;
}

void reader_setup_close(reader_setup *s) {
    json_free(s->tools);
    arena_free(&s->arena);
}

static bool contains(span text, span part) {
    return memmem(text.at, text.length, part.at, part.length) != NULL;
}

bool reader_setup_has_stop(const reader_setup *s, span text) {
    for (int i = 0; i < s->stops.count; i++) {
        if (contains(text, s->stops.at[i])) {
            return true;
        }
    }
    return false;
}

int reader_setup_stop_in(const reader_setup *s, span found) {
    for (int i = 0; i < s->stops.count; i++) {
        span stop = without_spaces(s->stops.at[i]);
        bool is_tag =
            stop.length > 2 && strchr("<[", *stop.at) && strchr(">]", stop.at[stop.length - 1]);
        if (is_tag && contains(found, stop)) {
            return i;
        }
    }
    return -1;
}
