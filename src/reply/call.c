#include "reply/call.h"

#include <string.h>

#include "base/util.h"
#include "reply/tags.h"
#include "reply/types.h"

static void set_name(call *c, span name) {
    c->has_name = true;
    for (size_t i = 0; i < json_count(c->tools) && !c->tool; i++) {
        const json *tool = json_at(c->tools, i);
        tool = json_has(tool, "function") ? json_get(tool, "function") : tool;
        span own = span_from_json(json_get(tool, "name"));
        bool is_it = own.at && own.length == name.length && span_starts_with(own, name);
        c->tool = is_it ? tool : NULL;
    }
}

call call_begin(const region *r, match opening, const json *tools, bool is_constrained) {
    call c = {r, tools, is_constrained, .end = opening.end};
    c.object = (literal){.at = opening.end, .sound_until = opening.end};
    c.arguments = c.object;
    c.arguments.is_call = true;
    if (r->delimiters[OPEN].name_group || r->delimiters[NEXT].name_group) {
        set_name(&c, without_spaces(opening.name));
    }
    return c;
}

void call_free(call *c) {
    strbuf_free(&c->arguments.out);
    strbuf_free(&c->object.out);
    strbuf_free(&c->early_arguments);
}

static span written_from(const literal *l, size_t start) {
    return (span){l->out.text + start, l->out.length - start};
}

/* Llama, for one, writes numbers in quotes. */
static void retype_string(call *c) {
    literal *l = &c->arguments;
    strbuf text = {0};
    strbuf value = {0};
    literal_unquote(written_from(l, l->item_at), &text);
    if (types_convert(c->types, (span){text.text, text.length}, &c->region->quotes, &value)) {
        strbuf_truncate(&l->out, l->item_at);
        strbuf_append(&l->out, value.text, value.length);
    }
    strbuf_free(&text);
    strbuf_free(&value);
}

static void look_up_key(call *c) {
    strbuf key = {0};
    literal_unquote(written_from(&c->arguments, c->arguments.item_at), &key);
    c->types = types_of_parameter(json_get(c->tool, "parameters"), key.text);
    strbuf_free(&key);
}

static call_status failure(call *c, const literal *l, literal_step step, const marked_text *t) {
    c->end = l->sound_until;
    return step == LITERAL_BAD ? CALL_MALFORMED : t->has_ended ? CALL_CUT_OFF : CALL_WAITS;
}

static call_status read_arguments(call *c, marked_text *t) {
    literal *l = &c->arguments;
    while (!c->is_complete) {
        literal_step step = literal_advance(l, t, &c->region->quotes);
        if (l->out.length > 0 && *l->out.text != '{') {
            step = LITERAL_BAD;
        }
        if (step <= LITERAL_BAD) {
            return failure(c, l, step, t);
        }
        bool is_mistyped = l->depth == 1 && c->types & TYPES_BUT_STRING &&
                           !(c->types & TYPE_STRING) && l->out.text[l->item_at] == '"';
        if (l->depth == 1 && step == LITERAL_KEY) {
            look_up_key(c);
        } else if (is_mistyped && step == LITERAL_VALUE) {
            retype_string(c);
        }
        c->final_bytes = is_mistyped && l->quote ? l->item_at : l->out.length;
        c->is_complete = l->depth == 0;
    }
    c->end = l->at;
    return CALL_READ;
}

/* Returns whether the arguments that were put aside are an object. */
static bool take_early_arguments(call *c) {
    marked_text t = {.bytes = c->early_arguments, .has_ended = true};
    c->early_arguments = (strbuf){0};
    c->arguments.at = 0;
    bool is_object = read_arguments(c, &t) == CALL_READ &&
                     marked_skip_spaces(&t, c->arguments.at) == t.bytes.length;
    c->is_complete = is_object;
    c->final_bytes = is_object ? c->final_bytes : 0;
    marked_free(&t);
    return is_object;
}

static void begin_member(call *c) {
    const region_spec *spec = &c->region->spec;
    span quoted = written_from(&c->object, c->object.item_at);
    span key = span_slice(quoted, 1, quoted.length - 1);
    bool is_arguments = spec->arguments_key
                            ? span_is(key, spec->arguments_key)
                            : span_is(key, "arguments") || span_is(key, "parameters");
    if (is_arguments && !c->is_complete && !c->early_arguments.text) {
        c->member = MEMBER_ARGUMENTS;
    } else {
        bool is_name = span_is(key, spec->name_key ? spec->name_key : "name");
        c->member = is_name && !c->has_name ? MEMBER_NAME : MEMBER_OTHER;
    }
    c->member_at = c->object.out.length;
}

static void end_member(call *c) {
    span value = without_spaces(written_from(&c->object, c->member_at + strlen(":")));
    strbuf text = {0};
    if (*value.at == '"') {
        literal_unquote(value, &text);
        value = without_spaces((span){text.text, text.length});
    }
    if (c->member == MEMBER_NAME) {
        set_name(c, value);
    } else if (c->member == MEMBER_ARGUMENTS) {
        value = value.length == 0 || span_is(value, "null") ? span_of("{}") : value;
        strbuf_append(&c->early_arguments, value.at, value.length);
    }
    c->member = MEMBER_OTHER;
    strbuf_free(&text);
}

/* Arguments that follow the name are read where they stand, so that they stream. */
static bool is_at_arguments(const call *c, const marked_text *t) {
    const literal *l = &c->object;
    size_t at = marked_skip_spaces(t, l->at);
    return c->member == MEMBER_ARGUMENTS && c->has_name && l->depth == 1 && !l->quote &&
           l->state == EXPECT_VALUE && at < t->bytes.length && t->bytes.text[at] == '{';
}

static call_status read_inner_arguments(call *c, marked_text *t) {
    call_status status = read_arguments(c, t);
    if (status == CALL_READ) {
        literal_skip_value(&c->object, c->end);
        c->is_in_value = false;
        c->member = MEMBER_OTHER;
    }
    return status;
}

static call_status read_object(call *c, marked_text *t) {
    literal *l = &c->object;
    for (;;) {
        if (!c->is_in_value && is_at_arguments(c, t)) {
            c->is_in_value = true;
            c->arguments.at = c->arguments.sound_until = l->at;
        }
        call_status status = c->is_in_value ? read_inner_arguments(c, t) : CALL_READ;
        if (status != CALL_READ) {
            return status;
        }
        literal_step step = literal_advance(l, t, &c->region->quotes);
        step = l->out.length > 0 && *l->out.text != '{' ? LITERAL_BAD : step;
        if (step <= LITERAL_BAD && c->is_complete) {
            /* Models often leave the last brace out, and nothing is in doubt then. */
            return step == LITERAL_BAD || t->has_ended ? CALL_READ : CALL_WAITS;
        }
        if (step <= LITERAL_BAD) {
            return failure(c, l, step, t);
        }
        if (l->depth == 1 && step == LITERAL_KEY) {
            begin_member(c);
        } else if (l->depth == 1 && step == LITERAL_VALUE) {
            end_member(c);
        } else if (l->depth == 0 && !c->is_complete && !c->early_arguments.text) {
            strbuf_puts(&c->early_arguments, "{}");
        }
        bool is_usable = !c->has_name || !c->early_arguments.text || take_early_arguments(c);
        c->end = l->depth <= 1 && step == LITERAL_VALUE ? l->at : c->end;
        if (!is_usable || l->depth == 0) {
            return is_usable ? CALL_READ : CALL_MALFORMED;
        }
    }
}

call_status call_advance(call *c, marked_text *t) {
    switch (c->region->spec.kind) {
    case HOLDS_OBJECT:
        return read_object(c, t);
    case HOLDS_TAGS:
        return tags_read(c, t);
    case HOLDS_PAIRS:
        return tags_read_pairs(c, t);
    default:
        return read_arguments(c, t);
    }
}
