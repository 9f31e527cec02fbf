#include "server/split.h"

#include "app/fields.h"
#include "app/lexemes.h"

splitter split_new(const split_rules *rules) {
    return (splitter){.rules = rules,
                      .state = rules->first_state,
                      .trims = rules->first_state == SPLIT_REASONING,
                      .spells_think_end = rules->spells_think_end};
}

void split_free(splitter *s) {
    buffer_close(&s->held);
    buffer_close(&s->content);
    buffer_close(&s->reasoning);
    for (int i = 0; i < s->call_count; i++) {
        free(s->calls[i].arguments);
    }
    free(s->calls);
}

/* The call's own text, which keeps every digit. NULL if the key is spelled with escapes. */
static char *arguments_of(slice call, const char *key) {
    buffer text = {0};
    lexemes_copy(lexemes_member(call, key), &text);
    slice copied = text_view(&text);
    char *values = copied.length > 0 ? must(strndup(copied.at, copied.length)) : NULL;
    buffer_close(&text);
    return values;
}

/* Returns whether the text is a call of one of the tools. */
static bool take_call(splitter *s, slice text) {
    problem p = {0};
    buffer narrow = {0};
    lexemes_zero_wide(text, &narrow);
    fields call = {.object = document_parse(text_view(&narrow), "a call", &p), .problem = &p};
    buffer_close(&narrow);
    slice name = string_of(field_any(&call, "name"));
    const char *key = field_any(&call, "arguments") ? "arguments" : "parameters";
    bool has_values = field_typed(&call, key, json_type_object) != NULL;
    const char *tool = NULL;
    for (size_t i = 0; i < s->rules->name_count && !p.status; i++) {
        tool = strcmp(s->rules->names[i], name.at) == 0 ? s->rules->names[i] : tool;
    }
    char *values = !tool ? NULL : has_values ? arguments_of(text, key) : must(strdup("{}"));
    bool is_call = values != NULL;
    if (is_call && !(s->rules->one_call && s->call_count > 0)) {
        s->calls = grow(s->calls, s->call_count, &s->call_capacity, sizeof *s->calls);
        tool_call *added = &s->calls[s->call_count++];
        random_id(added->id);
        added->name = tool;
        added->arguments = values;
    } else {
        free(values);
    }
    json_object_put(call.object);
    return is_call;
}

/* Whether the text is too short to tell if it begins with the marker. */
static bool may_become(slice text, const char *spelled) {
    return text.length < strlen(spelled) && slice_begins(slice_of(spelled), text);
}

/* Passes on all but the white space at the end, which a marker's token may yet claim. */
static slice pass_visible(buffer *out, slice text, bool ends) {
    slice passed = ends ? text : slice_trim_end(text);
    text_add(out, passed);
    return slice_from(text, passed.length);
}

/* Passes on what surely comes before the marker and the white space that leads to it. */
static slice pass_until(buffer *out, slice text, const char *spelled, bool ends) {
    size_t end = slice_find(text, spelled);
    if (end == text.length && !ends) {
        end = text.length > strlen(spelled) ? text.length - strlen(spelled) : 0;
        while (end < text.length && !may_become(slice_from(text, end), spelled)) {
            end++;
        }
    }
    slice left = pass_visible(out, (slice){text.at, end}, ends && end == text.length);
    return slice_from(text, end - left.length);
}

static void pass_marker(splitter *s, marker m) {
    static const split_state next[MARKS] = {SPLIT_REASONING, SPLIT_LEAD, SPLIT_HERMES_CALL,
                                            SPLIT_TEXT};
    s->state = s->rules->stops_at[m] ? SPLIT_STOPPED : next[m];
    /* What proves to be no call is content, with its marker and the white space before that. */
    s->trims = m != MARK_CALL_BEGIN;
    s->searched = 0;
}

/* Moves on if the text begins with the marker, and returns what is left of it. */
static slice skip_marker(splitter *s, slice text, marker m) {
    if (!slice_begins(slice_trim_start(text), slice_of(marker_text(m)))) {
        return text;
    }
    pass_marker(s, m);
    s->spells_think_end = true;
    return slice_from(slice_trim_start(text), strlen(marker_text(m)));
}

static split_state state_after_lead(const split_rules *rules, slice text, bool ends) {
    if (rules->form == CALLS_LLAMA) {
        return text.length == 0 && !ends           ? SPLIT_LEAD
               : slice_begins(text, slice_of("{")) ? SPLIT_LLAMA_CALL
                                                   : SPLIT_PLAIN;
    }
    if (rules->form == CALLS_NONE) {
        return SPLIT_PLAIN;
    }
    if (!rules->calls_lead || (rules->spells_calls && slice_begins(text, slice_of(CALL_BEGIN)))) {
        return SPLIT_TEXT;
    }
    bool may_call = rules->spells_calls ? may_become(text, CALL_BEGIN) : text.length == 0;
    return may_call && !ends ? SPLIT_LEAD : SPLIT_PLAIN;
}

/* The closing marker may also stand in one of the call's strings, so each is tried. */
static slice read_hermes_call(splitter *s, slice text, bool ends) {
    slice body = slice_from(slice_trim_start(text), strlen(CALL_BEGIN));
    for (;;) {
        size_t end = s->searched + slice_find(slice_from(body, s->searched), CALL_END);
        if (end == body.length && !ends) {
            return text;
        }
        size_t next = end == body.length ? end : end + strlen(CALL_END);
        if (take_call(s, (slice){body.at, end})) {
            pass_marker(s, MARK_CALL_END);
            return slice_from(body, next);
        }
        if (end == body.length || s->rules->stops_at[MARK_CALL_END]) {
            text_add(&s->content, (slice){text.at, (size_t)(body.at + end - text.at)});
            s->state = SPLIT_STOPPED;
            return text;
        }
        s->searched = next;
    }
}

/* Does what the state can, and returns the text that is left. */
static slice advance(splitter *s, slice text, bool ends) {
    if (s->trims) {
        text = slice_trim_start(text);
        s->trims = text.length == 0;
    }
    slice visible = slice_trim_start(text);
    switch (s->state) {
    case SPLIT_OPENING:
        s->state = ends || !may_become(visible, THINK_BEGIN) ? SPLIT_LEAD : s->state;
        return skip_marker(s, text, MARK_THINK_BEGIN);
    case SPLIT_REASONING:
        if (!s->spells_think_end) {
            return pass_visible(&s->reasoning, text, ends);
        }
        text = pass_until(&s->reasoning, text, THINK_END, ends);
        return skip_marker(s, text, MARK_THINK_END);
    case SPLIT_LEAD:
        s->state = state_after_lead(s->rules, visible, ends);
        return text;
    case SPLIT_TEXT:
        if (!s->rules->spells_calls) {
            return pass_visible(&s->content, text, ends);
        }
        text = pass_until(&s->content, text, CALL_BEGIN, ends);
        if (slice_begins(slice_trim_start(text), slice_of(CALL_BEGIN))) {
            pass_marker(s, MARK_CALL_BEGIN);
        }
        return text;
    case SPLIT_HERMES_CALL:
        return read_hermes_call(s, text, ends);
    case SPLIT_LLAMA_CALL:
        s->state = ends ? SPLIT_PLAIN : s->state;
        return ends && take_call(s, text) ? slice_from(text, text.length) : text;
    case SPLIT_STOPPED:
        return slice_from(text, text.length);
    default:
        text_add(&s->content, text);
        return slice_from(text, text.length);
    }
}

static void drain(splitter *s, bool ends) {
    slice held = text_view(&s->held);
    slice rest = held;
    split_state before;
    do {
        before = s->state;
        rest = advance(s, rest, ends);
    } while (s->state != before);
    text_drop(&s->held, held.length - rest.length);
}

void split_push(splitter *s, slice text) {
    text_add(&s->held, text);
    drain(s, false);
}

marker split_find_marker(splitter *s, int32_t token) {
    marker m = marker_of(&s->rules->tokens, token);
    bool is_leading = s->state == SPLIT_OPENING || s->state == SPLIT_LEAD;
    bool is_first = is_leading && slice_trim_start(text_view(&s->held)).length == 0;
    bool may_call = s->state == SPLIT_TEXT || (s->rules->calls_lead ? is_first : is_leading);
    const bool fits[MARKS + 1] = {
        [MARK_THINK_BEGIN] = s->state == SPLIT_OPENING && is_first,
        [MARK_THINK_END] = s->state == SPLIT_REASONING,
        [MARK_CALL_BEGIN] = s->rules->form == CALLS_HERMES && may_call,
        [MARK_CALL_END] = s->state == SPLIT_HERMES_CALL,
    };
    return fits[m] ? m : MARKS;
}

void split_push_marker(splitter *s, marker m) {
    /* Either way, a call ends where its JSON is whole. */
    if (m != MARK_CALL_END) {
        slice held = text_view(&s->held);
        slice blank = pass_visible(m == MARK_THINK_END ? &s->reasoning : &s->content, held, false);
        text_drop(&s->held, held.length - blank.length);
        pass_marker(s, m);
    }
    if (m == MARK_CALL_BEGIN || m == MARK_CALL_END) {
        split_push(s, slice_of(marker_text(m)));
    }
}

/* A call is taken for content only once it has closed without being valid, or, in Llama's form, if
 * it does not begin with its name. */
size_t split_find_content(splitter *s, slice text) {
    split_push(s, text);
    size_t passed = text_view(&s->content).length;
    slice held = text_view(&s->held);
    text_clear(&s->content);
    text_clear(&s->reasoning);
    bool is_call = s->state == SPLIT_LLAMA_CALL
                       ? slice_begins(slice_trim_start(held), slice_of("{\"name\":"))
                       : s->state == SPLIT_HERMES_CALL && s->searched == 0 && passed == 0;
    if (is_call || s->state == SPLIT_REASONING || s->state == SPLIT_STOPPED) {
        return text.length;
    }
    return passed + held.length < text.length ? text.length - passed - held.length : 0;
}

void split_finish(splitter *s) {
    drain(s, true);
}
