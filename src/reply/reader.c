#include "reply/reader.h"

#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

#define REPLACEMENT "\uFFFD"

static const region *outside(const reader *r) {
    return &r->setup->layout->outside;
}

void reader_begin(reader *r, const reader_setup *setup) {
    *r = (reader){setup, detokenizer_new(setup->tokens, true), .inside = setup->first_region,
                  .is_spelled = setup->is_first_spelled};
    r->follows_delimiter = r->inside != outside(r) || r->inside->spec.trim == TRIM_ENDS;
}

void reader_free(reader *r) {
    detokenizer_free(r->decoder);
    marked_free(&r->text);
    strbuf_free(&r->spaces);
    call_free(&r->call);
    arena_free(&r->arena);
    strbuf_free(&r->event_texts);
}

static void add_event(reader *r, fata_event_kind kind, span text) {
    if (r->taken_events == r->events.count) {
        r->taken_events = r->events.count = 0;
        strbuf_truncate(&r->event_texts, 0);
    }
    bool is_text =
        kind == FATA_EVENT_REASONING || kind == FATA_EVENT_CONTENT || kind == FATA_EVENT_ARGUMENTS;
    if (!is_text || r->events.count == 0 || r->events.at[r->events.count - 1].kind != kind) {
        LIST_PUSH(&r->arena, r->events, (queued_event){kind, 0});
    }
    strbuf_append(&r->event_texts, text.at, text.length);
    r->events.at[r->events.count - 1].end = r->event_texts.length;
}

bool reader_next(reader *r, fata_event *event) {
    if (r->taken_events == r->events.count) {
        return false;
    }
    const queued_event *next = &r->events.at[r->taken_events];
    size_t start = r->taken_events++ ? next[-1].end : 0;
    *event = (fata_event){next->kind, r->event_texts.text + start, next->end - start};
    return true;
}

/* A layout that drops the text outside its regions still loses no bad call, and none of what a mask
 * has asked for. */
static region_kind text_kind(const reader *r) {
    bool is_kept =
        r->inside == outside(r) && (r->is_in_bad_call || r->setup->options.is_constrained);
    return is_kept && r->inside->spec.kind == HOLDS_NOTHING ? HOLDS_CONTENT : r->inside->spec.kind;
}

static void add_text(reader *r, span text) {
    region_kind kind = text_kind(r);
    if (kind != HOLDS_NOTHING && text.length > 0) {
        add_event(r, kind == HOLDS_CONTENT ? FATA_EVENT_CONTENT : FATA_EVENT_REASONING, text);
        r->has_text[kind] = true;
    }
}

static void release_spaces(reader *r) {
    add_text(r, (span){r->spaces.text, r->spaces.length});
    strbuf_truncate(&r->spaces, 0);
}

static void pass_text(reader *r, size_t end) {
    const region_spec *spec = &r->inside->spec;
    int unseen = BYTE_HIDDEN | (r->is_in_bad_call ? 0 : BYTE_SPECIAL);
    bool is_before_close = r->list && r->list->delimiters[CLOSE].regex;
    for (; r->at < end; r->at++) {
        span byte = marked_slice(&r->text, r->at, r->at + 1);
        if (r->text.flags.text[r->at] & unseen) {
            continue;
        }
        if (!is_space(*byte.at) ||
            (spec->trim == TRIM_NOTHING && !(is_before_close && r->follows_delimiter))) {
            region_kind kind = text_kind(r);
            if (r->follows_delimiter && spec->join && kind != HOLDS_NOTHING && r->has_text[kind]) {
                add_text(r, span_of(spec->join));
            }
            release_spaces(r);
            add_text(r, byte);
            r->follows_delimiter = false;
        } else if (r->follows_delimiter) {
            r->text_from = r->at + 1;
        } else {
            strbuf_append(&r->spaces, byte.at, 1);
        }
    }
}

/* Goes on in a region after a delimiter that ends at `end`. */
static void enter(reader *r, const region *next, size_t end) {
    strbuf_truncate(&r->spaces, 0);
    r->inside = next;
    r->at = r->text_from = end;
    r->follows_delimiter = true;
    r->is_in_bad_call = false;
}

static void send_call(reader *r) {
    const call *c = &r->call;
    const fata_reader_options *options = &r->setup->options;
    bool is_unwanted = !c->tool || r->has_sent_end || (options->one_call && r->good_calls > 0);
    if (is_unwanted || c->final_bytes == 0 || !(options->streams_calls || c->is_complete)) {
        return;
    }
    if (!r->has_sent_call) {
        add_event(r, FATA_EVENT_CALL, span_from_json(json_get(c->tool, "name")));
        r->has_sent_call = true;
    }
    if (c->final_bytes > r->sent_bytes) {
        span arguments = {c->arguments.out.text, c->final_bytes};
        add_event(r, FATA_EVENT_ARGUMENTS, span_slice(arguments, r->sent_bytes, c->final_bytes));
        r->sent_bytes = c->final_bytes;
    }
    if (c->is_complete) {
        add_event(r, FATA_EVENT_CALL_END, span_of(""));
        r->has_sent_end = true;
    }
}

/* Returns whether the call has ended. */
static bool read_call(reader *r) {
    call *c = &r->call;
    call_status status = call_advance(c, &r->text);
    send_call(r);
    if (status == CALL_WAITS) {
        return false;
    }
    r->list = c->region;
    r->next_from = status == CALL_CUT_OFF ? SIZE_MAX : c->end;
    if (c->is_complete && c->tool) {
        r->good_calls++;
        enter(r, outside(r), c->end);
        return true;
    }
    if (r->has_sent_call) {
        add_event(r, FATA_EVENT_CALL_BROKEN, span_of(""));
    }
    r->inside = outside(r);
    r->is_in_bad_call = true;
    r->at = r->call_at;
    pass_text(r, status == CALL_READ ? c->end : r->body_at);
    return true;
}

/* A delimiter that was found, and the region that it opens or closes. */
typedef struct {
    match match;
    const region *region;
    delimiter_role role;
} finding;

static void look_for(reader *r, const region *owner, delimiter_role role, size_t from, int options,
                     finding *best) {
    match m = delimiter_find(&owner->delimiters[role], &r->text, from, options);
    if (match_precedes(m, best->match)) {
        *best = (finding){m, owner, role};
    }
}

static void look_for_opening(reader *r, const region *next, finding *best) {
    bool is_call = region_is_call(next);
    if (is_call ? !r->setup->tools : next->spec.leads && r->has_reasoned) {
        return;
    }
    size_t from = MAX(r->at, r->opens_from);
    int options = next->spec.may_be_spelled ? FIND_SPELLED : 0;
    if (!next->spec.leads && !(is_call && r->setup->options.calls_first && r->good_calls == 0)) {
        look_for(r, next, OPEN, from, options, best);
    } else if (r->lead_at >= from) {
        look_for(r, next, OPEN, r->lead_at, options | FIND_HERE, best);
    }
}

static finding find_delimiter(reader *r) {
    finding best = {match_none(&r->text), r->inside, CLOSE};
    const layout *l = r->setup->layout;
    r->lead_at = marked_skip_spaces(&r->text, r->lead_at);
    for (int i = 0; i < l->regions.count && r->inside == outside(r); i++) {
        look_for_opening(r, &l->regions.at[i], &best);
    }
    if (r->list) {
        /* A comma in a bad call's string must not open a call, but a token can be trusted. */
        bool is_token = r->list->delimiters[NEXT].markers.count > 0;
        size_t from = MAX(MAX(r->at, r->opens_from), is_token ? 0 : r->next_from);
        look_for(r, r->list, NEXT, from, 0, &best);
        look_for(r, r->list, CLOSE, r->at, FIND_SPELLED | FIND_NOT_EMPTY, &best);
    }
    int options = r->is_spelled && r->inside != outside(r) ? FIND_SPELLED : 0;
    look_for(r, r->inside, CLOSE, r->at, options | FIND_NOT_EMPTY, &best);
    return best;
}

static void begin_call(reader *r, finding f) {
    call_free(&r->call);
    r->call = call_begin(f.region, f.match, r->setup->tools, r->setup->options.is_constrained);
    r->inside = f.region;
    r->call_at = f.match.start;
    r->body_at = f.match.end;
    r->sent_bytes = 0;
    r->has_sent_call = r->has_sent_end = false;
}

static void cross(reader *r, finding f) {
    if (f.role != CLOSE) {
        r->opens_from = f.match.start + 1;
        r->is_spelled = region_is_spelled(f.region, &r->text, f.match);
        r->list = NULL;
        if (region_is_call(f.region)) {
            begin_call(r, f);
        } else {
            enter(r, f.region, f.match.end);
        }
    } else if (f.region == r->list && r->is_in_bad_call) {
        pass_text(r, f.match.end);
        r->is_in_bad_call = false;
        r->list = NULL;
    } else {
        if (f.region->spec.kind == HOLDS_REASONING) {
            r->has_reasoned = true;
            r->lead_at = f.match.end;
        }
        enter(r, outside(r), f.match.end);
        r->list = NULL;
    }
}

/* Also notes which stop string it is. */
static bool is_stop_tag(reader *r, span tag) {
    int index = reader_setup_stop_in(r->setup, tag);
    r->matched_stop = index < 0 ? r->matched_stop : index;
    return index >= 0;
}

static void advance(reader *r) {
    while (!r->has_stopped) {
        if (region_is_call(r->inside) && !read_call(r)) {
            return;
        }
        finding f = find_delimiter(r);
        pass_text(r, f.match.start);
        if (f.match.kind != MATCH_WHOLE) {
            return;
        }
        r->has_stopped = is_stop_tag(r, marked_slice(&r->text, f.match.start, f.match.end));
        cross(r, f);
    }
}

static void append_valid(marked_text *t, span text) {
    for (size_t at = 0; at < text.length;) {
        size_t length = utf8_decode(text.at + at, text.length - at, &(int32_t){0});
        marked_append(t, length ? span_slice(text, at, at + length) : span_of(REPLACEMENT), 0);
        at += MAX(length, 1);
    }
}

/* Takes the token's own text off the end of `text`, and returns whether it was there. */
static bool take_own_text(const reader *r, int32_t token, span *text) {
    span own;
    own.at = tokenizer_bytes(r->setup->tokens, token, &own.length);
    size_t start = text->length - own.length;
    if (own.length == 0 || own.length > text->length ||
        !span_starts_with(span_slice(*text, start, text->length), own)) {
        return false;
    }
    text->length = start;
    return true;
}

/* Ends a character that the tokens so far have left unfinished, and returns whether there is one.
 */
static bool end_character(reader *r) {
    strbuf rest = {0};
    detokenizer_finish(r->decoder, &rest);
    marked_append(&r->text, (span){rest.text, rest.length}, 0);
    bool has_one = rest.length > 0;
    strbuf_free(&rest);
    return has_one;
}

/* Returns whether the token is a marker that a stop string names. */
static bool append_token(reader *r, int32_t token, span text) {
    strbuf decoded = {0};
    detokenizer_push(r->decoder, token, &decoded);
    r->decodes = !text.at;
    text = r->decodes ? (span){decoded.text, decoded.length} : text;
    if (r->has_replaced && text.length > 0) {
        size_t skipped = span_starts_with(text, span_of(REPLACEMENT)) ? strlen(REPLACEMENT) : 0;
        text = span_slice(text, skipped, text.length);
        r->has_replaced = false;
    }
    const marker *m = layout_marker(r->setup->layout, token);
    bool is_special = m && !take_own_text(r, token, &text);
    bool is_stop = m && is_stop_tag(r, m->text);
    append_valid(&r->text, text);
    strbuf_free(&decoded);
    /* A decoder passes over special tokens, so it would end a broken character after the marker. */
    r->has_replaced |= is_special && end_character(r) && !r->decodes;
    if (m) {
        int flags = BYTE_MARKER | (is_special ? BYTE_SPECIAL : 0) | (is_stop ? BYTE_HIDDEN : 0);
        marked_append(&r->text, m->text, flags);
    }
    return is_stop;
}

void reader_push(reader *r, int32_t token, span text) {
    if (r->has_stopped || r->text.has_ended) {
        return;
    }
    bool is_stop = append_token(r, token, text);
    advance(r);
    if (is_stop) {
        reader_finish(r);
        r->has_stopped = true;
    }
}

/* After a good call, the start of its closing delimiter is not content. The rest may well be an
 * end-of-sequence token that never came. */
static void drop_unfinished_close(reader *r) {
    size_t at = marked_skip_spaces(&r->text, r->at);
    if (r->list && !r->is_in_bad_call) {
        match m = delimiter_find(&r->list->delimiters[CLOSE], &r->text, at, FIND_HERE);
        bool is_cut = m.kind == MATCH_PENDING && !marked_has_marker(&r->text, at, m.end);
        r->at = is_cut ? m.end : r->at;
    }
}

void reader_finish(reader *r) {
    if (r->has_stopped || r->text.has_ended) {
        return;
    }
    if (r->decodes) {
        end_character(r);
    }
    advance(r);
    drop_unfinished_close(r);
    r->text.has_ended = true;
    advance(r);
    if (!r->has_stopped && r->inside->spec.trim == TRIM_AT_DELIMITERS) {
        release_spaces(r);
    }
}

fata_part reader_part(const reader *r) {
    if (r->has_stopped || region_is_call(r->inside)) {
        return r->has_stopped ? FATA_PART_STOPPED : FATA_PART_CALL;
    }
    if (r->inside->spec.kind == HOLDS_REASONING) {
        return FATA_PART_REASONING;
    }
    bool may_reason = r->inside == outside(r) && !r->has_reasoned && !r->setup->has_reasoned;
    return may_reason && r->lead_at >= r->at ? FATA_PART_START : FATA_PART_CONTENT;
}

/* Whether the text that is held back is far enough into a delimiter to be taken for one. */
static bool is_in_delimiter(const reader *r) {
    size_t end = r->text.bytes.length;
    span held = marked_slice(&r->text, r->at, end);
    return marked_has_marker(&r->text, r->at, end) || memchr(held.at, '>', held.length) ||
           (r->list && r->follows_delimiter && held.length > 0);
}

bool reader_stops_apply(reader *r, int32_t token) {
    size_t from = r->text.bytes.length;
    reader_push(r, token, (span){0});
    r->taken_events = r->events.count;
    size_t own_bytes;
    tokenizer_bytes(r->setup->tokens, token, &own_bytes);
    if (layout_marker(r->setup->layout, token) || own_bytes == 0) {
        /* Any other special token belongs to no part, and may end the reply anywhere. */
        return !layout_marker(r->setup->layout, token);
    }
    size_t end = r->text.bytes.length;
    if (r->has_stopped || text_kind(r) != HOLDS_CONTENT || is_in_delimiter(r)) {
        return false;
    }
    /* One token may hold both the white space after a delimiter and the content's first word. */
    size_t first = r->follows_delimiter ? marked_skip_spaces(&r->text, r->at) : r->text_from;
    return first <= from ||
           (first < end && !reader_setup_has_stop(r->setup, marked_slice(&r->text, from, first)));
}
