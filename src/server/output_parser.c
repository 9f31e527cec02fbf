#include "server/output_parser.h"

#include "app/json_read.h"
#include "app/memory.h"
#include "app/raw_json.h"

output_parser output_parser_new(const parser_config *config) {
    return (output_parser){.config = config,
                           .state = config->first_state,
                           .trims = config->first_state == PARSE_REASONING,
                           .spells_think_end = config->spells_think_end};
}

void output_parser_free(output_parser *parser) {
    buffer_close(&parser->held);
    buffer_close(&parser->content);
    buffer_close(&parser->reasoning);
    events_free(&parser->events);
}

static void post_texts(output_parser *parser) {
    events_add(&parser->events, FATA_EVENT_REASONING, buffer_view(&parser->reasoning));
    events_add(&parser->events, FATA_EVENT_CONTENT, buffer_view(&parser->content));
    buffer_clear(&parser->reasoning);
    buffer_clear(&parser->content);
}

/* Copies the arguments from the call's own text, since json-c would clamp big integers. Returns
 * NULL if the key is written with escapes. */
static char *arguments_of(strview call, const char *key) {
    buffer text = {0};
    raw_json_copy(raw_json_member(call, key), &text);
    strview copied = buffer_view(&text);
    char *values = copied.length > 0 ? must(strndup(copied.at, copied.length)) : NULL;
    buffer_close(&text);
    return values;
}

/* Returns whether the text is a valid call of one of the tools, and records it if so. */
static bool take_call(output_parser *parser, strview text) {
    api_error error = {0};
    buffer without_big_ints = {0};
    raw_json_zero_big_ints(text, &without_big_ints);
    fields call = {.object = document_parse(buffer_view(&without_big_ints), "a call", &error),
                   .error = &error};
    buffer_close(&without_big_ints);
    strview name = string_of(field_any(&call, "name"));
    const char *key = field_any(&call, "arguments") ? "arguments" : "parameters";
    bool has_values = field_typed(&call, key, json_type_object) != NULL;
    const char *tool = NULL;
    for (size_t i = 0; i < parser->config->name_count && !error.status; i++) {
        tool = strcmp(parser->config->names[i], name.at) == 0 ? parser->config->names[i] : tool;
    }
    char *values = !tool ? NULL : has_values ? arguments_of(text, key) : must(strdup("{}"));
    bool is_call = values != NULL;
    if (is_call && !(parser->config->one_call && parser->events.good_calls > 0)) {
        post_texts(parser);
        events_add(&parser->events, FATA_EVENT_CALL, strview_of(tool));
        events_add(&parser->events, FATA_EVENT_ARGUMENTS, strview_of(values));
        events_add(&parser->events, FATA_EVENT_CALL_END, strview_of(""));
    }
    free(values);
    json_object_put(call.object);
    return is_call;
}

/* Returns whether the text is a proper prefix of the marker, so that more text could complete
 * it. */
static bool may_become(strview text, const char *spelled) {
    return text.length < strlen(spelled) && strview_starts_with(strview_of(spelled), text);
}

/* Appends the text to `out` except for trailing white space, which is dropped if a marker follows.
 * Returns what was held back. Here and below, `ends` means that no more text will come. */
static strview pass_visible(buffer *out, strview text, bool ends) {
    strview passed = ends ? text : strview_trim_end(text);
    buffer_add(out, passed);
    return strview_from(text, passed.length);
}

/* Appends to `out` the text that certainly comes before the marker and before the white space in
 * front of it. Returns the rest. */
static strview pass_until(buffer *out, strview text, const char *spelled, bool ends) {
    size_t end = strview_find(text, spelled);
    if (end == text.length && !ends) {
        end = text.length > strlen(spelled) ? text.length - strlen(spelled) : 0;
        while (end < text.length && !may_become(strview_from(text, end), spelled)) {
            end++;
        }
    }
    strview left = pass_visible(out, (strview){text.at, end}, ends && end == text.length);
    return strview_from(text, end - left.length);
}

static void pass_marker(output_parser *parser, marker m) {
    static const parser_state next[MARKS] = {PARSE_REASONING, PARSE_BEFORE_CONTENT,
                                             PARSE_HERMES_CALL, PARSE_CONTENT};
    parser->state = parser->config->stops_at[m] ? PARSE_STOPPED : next[m];
    /* If a call turns out to be invalid, its marker and the white space before that become content,
     * so they are kept. */
    parser->trims = m != MARK_CALL_BEGIN;
    parser->searched = 0;
}

/* If the text begins with the spelled marker, changes state and returns the text after the
 * marker. */
static strview skip_marker(output_parser *parser, strview text, marker m) {
    if (!strview_starts_with(strview_trim_start(text), strview_of(marker_text(m)))) {
        return text;
    }
    pass_marker(parser, m);
    parser->spells_think_end = true;
    return strview_from(strview_trim_start(text), strlen(marker_text(m)));
}

static parser_state choose_content_state(const parser_config *config, strview text, bool ends) {
    if (config->call_format == CALLS_LLAMA) {
        return text.length == 0 && !ends                    ? PARSE_BEFORE_CONTENT
               : strview_starts_with(text, strview_of("{")) ? PARSE_LLAMA_CALL
                                                            : PARSE_ONLY_CONTENT;
    }
    if (config->call_format == CALLS_NONE) {
        return PARSE_ONLY_CONTENT;
    }
    if (!config->calls_only_at_start ||
        (config->spells_calls && strview_starts_with(text, strview_of(CALL_BEGIN)))) {
        return PARSE_CONTENT;
    }
    bool may_call = config->spells_calls ? may_become(text, CALL_BEGIN) : text.length == 0;
    return may_call && !ends ? PARSE_BEFORE_CONTENT : PARSE_ONLY_CONTENT;
}

/* </tool_call> may also occur inside one of the call's strings, so each occurrence is tried as the
 * end until the JSON is valid. */
static strview read_hermes_call(output_parser *parser, strview text, bool ends) {
    strview body = strview_from(strview_trim_start(text), strlen(CALL_BEGIN));
    for (;;) {
        size_t end =
            parser->searched + strview_find(strview_from(body, parser->searched), CALL_END);
        if (end == body.length && !ends) {
            return text;
        }
        size_t next = end == body.length ? end : end + strlen(CALL_END);
        if (take_call(parser, (strview){body.at, end})) {
            pass_marker(parser, MARK_CALL_END);
            return strview_from(body, next);
        }
        if (end == body.length || parser->config->stops_at[MARK_CALL_END]) {
            buffer_add(&parser->content, (strview){text.at, (size_t)(body.at + end - text.at)});
            parser->state = PARSE_STOPPED;
            return text;
        }
        parser->searched = next;
    }
}

/* Consumes as much text as the current state can, and returns the rest. */
static strview advance(output_parser *parser, strview text, bool ends) {
    if (parser->trims) {
        text = strview_trim_start(text);
        parser->trims = text.length == 0;
    }
    strview visible = strview_trim_start(text);
    switch (parser->state) {
    case PARSE_START:
        parser->state =
            ends || !may_become(visible, THINK_BEGIN) ? PARSE_BEFORE_CONTENT : parser->state;
        return skip_marker(parser, text, MARK_THINK_BEGIN);
    case PARSE_REASONING:
        if (!parser->spells_think_end) {
            return pass_visible(&parser->reasoning, text, ends);
        }
        text = pass_until(&parser->reasoning, text, THINK_END, ends);
        return skip_marker(parser, text, MARK_THINK_END);
    case PARSE_BEFORE_CONTENT:
        parser->state = choose_content_state(parser->config, visible, ends);
        return text;
    case PARSE_CONTENT:
        if (!parser->config->spells_calls) {
            return pass_visible(&parser->content, text, ends);
        }
        text = pass_until(&parser->content, text, CALL_BEGIN, ends);
        if (strview_starts_with(strview_trim_start(text), strview_of(CALL_BEGIN))) {
            pass_marker(parser, MARK_CALL_BEGIN);
        }
        return text;
    case PARSE_HERMES_CALL:
        return read_hermes_call(parser, text, ends);
    case PARSE_LLAMA_CALL:
        parser->state = ends ? PARSE_ONLY_CONTENT : parser->state;
        return ends && take_call(parser, text) ? strview_from(text, text.length) : text;
    case PARSE_STOPPED:
        return strview_from(text, text.length);
    default:
        buffer_add(&parser->content, text);
        return strview_from(text, text.length);
    }
}

static void drain(output_parser *parser, bool ends) {
    strview held = buffer_view(&parser->held);
    strview rest = held;
    parser_state before;
    do {
        before = parser->state;
        rest = advance(parser, rest, ends);
    } while (parser->state != before);
    buffer_drop(&parser->held, held.length - rest.length);
    post_texts(parser);
}

void output_parser_push(output_parser *parser, strview text) {
    buffer_add(&parser->held, text);
    drain(parser, false);
}

marker output_parser_find_marker(output_parser *parser, int32_t token) {
    marker m = marker_of(&parser->config->tokens, token);
    bool is_at_start = parser->state == PARSE_START || parser->state == PARSE_BEFORE_CONTENT;
    bool is_first = is_at_start && strview_trim_start(buffer_view(&parser->held)).length == 0;
    bool may_call = parser->state == PARSE_CONTENT ||
                    (parser->config->calls_only_at_start ? is_first : is_at_start);
    const bool fits[MARKS + 1] = {
        [MARK_THINK_BEGIN] = parser->state == PARSE_START && is_first,
        [MARK_THINK_END] = parser->state == PARSE_REASONING,
        [MARK_CALL_BEGIN] = parser->config->call_format == CALLS_HERMES && may_call,
        [MARK_CALL_END] = parser->state == PARSE_HERMES_CALL,
    };
    return fits[m] ? m : MARKS;
}

void output_parser_push_marker(output_parser *parser, marker m) {
    /* A closing token gets no special treatment: like a spelled marker, it ends the call only if
     * the JSON before it is complete. */
    if (m != MARK_CALL_END) {
        strview held = buffer_view(&parser->held);
        strview blank =
            pass_visible(m == MARK_THINK_END ? &parser->reasoning : &parser->content, held, false);
        buffer_drop(&parser->held, held.length - blank.length);
        pass_marker(parser, m);
        post_texts(parser);
    }
    if (m == MARK_CALL_BEGIN || m == MARK_CALL_END) {
        output_parser_push(parser, strview_of(marker_text(m)));
    }
}

/* An unfinished call does not count as content, unless it has already had a closing marker without
 * being valid or, in Llama's format, does not begin with {"name":. */
size_t output_parser_find_content(output_parser *parser, strview text) {
    event_queue *q = &parser->events;
    events_clear(q);
    output_parser_push(parser, text);
    const reply_event *last = q->count ? &q->at[q->count - 1] : NULL;
    size_t passed = last && last->kind == FATA_EVENT_CONTENT ? last->text.length : 0;
    strview held = buffer_view(&parser->held);
    bool is_call = parser->state == PARSE_LLAMA_CALL
                       ? strview_starts_with(strview_trim_start(held), strview_of("{\"name\":"))
                       : parser->state == PARSE_HERMES_CALL && parser->searched == 0 && passed == 0;
    if (is_call || parser->state == PARSE_REASONING || parser->state == PARSE_STOPPED) {
        return text.length;
    }
    return passed + held.length < text.length ? text.length - passed - held.length : 0;
}

void output_parser_finish(output_parser *parser) {
    drain(parser, true);
}
