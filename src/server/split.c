#include "server/split.h"

#include "server/fields.h"
#include "server/lexemes.h"

splitter split_new(const split_rules *rules) {
    return (splitter){.rules = rules,
                      .state = rules->first_state,
                      .trims = rules->first_state == SPLIT_REASONING};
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
static bool may_become(slice text, const char *marker) {
    return text.length < strlen(marker) && slice_begins(slice_of(marker), text);
}

/* Passes on what surely comes before the marker and the white space that leads to it. */
static slice pass_until(buffer *out, slice text, const char *marker, bool ends) {
    size_t end = slice_find(text, marker);
    if (end == text.length && !ends) {
        end = text.length > strlen(marker) ? text.length - strlen(marker) : 0;
        while (end < text.length && !may_become(slice_from(text, end), marker)) {
            end++;
        }
    }
    slice passed = ends && end == text.length ? text : slice_trim_end((slice){text.at, end});
    text_add(out, passed);
    return slice_from(text, passed.length);
}

/* Moves on if the text begins with the marker, and returns what is left of it. */
static slice skip_marker(splitter *s, slice text, const char *marker, split_state next) {
    if (!slice_begins(slice_trim_start(text), slice_of(marker))) {
        return text;
    }
    s->state = next;
    s->trims = true;
    return slice_from(slice_trim_start(text), strlen(marker));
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
    if (!rules->calls_lead || slice_begins(text, slice_of(CALL_BEGIN))) {
        return SPLIT_TEXT;
    }
    return may_become(text, CALL_BEGIN) && !ends ? SPLIT_LEAD : SPLIT_PLAIN;
}

/* The closing marker may also stand in one of the call's strings, so each is tried. */
static slice read_hermes_call(splitter *s, slice text, bool ends) {
    slice body = slice_from(slice_trim_start(text), strlen(CALL_BEGIN));
    for (;;) {
        size_t end = s->searched + slice_find(slice_from(body, s->searched), CALL_END);
        if (end == body.length && !ends) {
            return text;
        }
        s->searched = end == body.length ? end : end + strlen(CALL_END);
        if (take_call(s, (slice){body.at, end})) {
            s->state = SPLIT_TEXT;
            s->trims = true;
            return slice_from(body, s->searched);
        }
        if (end == body.length) {
            s->state = SPLIT_PLAIN;
            return text;
        }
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
        return skip_marker(s, text, THINK_BEGIN, SPLIT_REASONING);
    case SPLIT_REASONING:
        text = pass_until(&s->reasoning, text, THINK_END, ends);
        return skip_marker(s, text, THINK_END, SPLIT_LEAD);
    case SPLIT_LEAD:
        s->state = state_after_lead(s->rules, visible, ends);
        return text;
    case SPLIT_TEXT:
        text = pass_until(&s->content, text, CALL_BEGIN, ends);
        if (slice_begins(slice_trim_start(text), slice_of(CALL_BEGIN))) {
            s->state = SPLIT_HERMES_CALL;
            s->searched = 0;
        }
        return text;
    case SPLIT_HERMES_CALL:
        return read_hermes_call(s, text, ends);
    case SPLIT_LLAMA_CALL:
        s->state = ends ? SPLIT_PLAIN : s->state;
        return ends && take_call(s, text) ? slice_from(text, text.length) : text;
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

void split_finish(splitter *s) {
    drain(s, true);
}
