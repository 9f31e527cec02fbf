#include "jinja/builtins/builtin.h"

const jinja_builtin *jinja_find_builtin(const jinja_builtin *table, jinja_value name) {
    for (; name.length && table->name; table++) {
        if (table->name[0] == name.bytes[0] && jinja_is_word(name, table->name)) {
            return table;
        }
    }
    return NULL;
}

const jinja_builtin *jinja_find_filter(jinja_value name) {
    const jinja_builtin *filter = jinja_find_builtin(jinja_scalar_filters, name);
    return filter ? filter : jinja_find_builtin(jinja_sequence_filters, name);
}

const jinja_builtin *jinja_find_test(jinja_value name) {
    return jinja_find_builtin(jinja_tests, name);
}

const jinja_builtin *jinja_find_global(jinja_value name) {
    return jinja_find_builtin(jinja_globals, name);
}

static void bind(jinja_call *c) {
    const jinja_builtin *b = c->builtin;
    jinja_value positional = c->all.positional;
    jinja_value keywords = c->all.keywords;
    size_t count = 0;
    for (; count < JINJA_PARAMETER_LIMIT && b->parameters[count]; count++) {
        c->arg[count] = count < positional.length ? positional.items[count]
                                                  : (jinja_value){.kind = JINJA_ABSENT};
    }
    if (positional.length > count) {
        jinja_fail(c->run, FATA_INVALID, "%s takes at most %zu arguments, found %zu", b->name,
                   count, positional.length);
    }
    for (size_t i = 0; i < keywords.length; i++) {
        jinja_value name = keywords.items[2 * i];
        size_t position = positional.length;
        while (position < count && !jinja_is_word(name, b->parameters[position])) {
            position++;
        }
        if (position < count) {
            c->arg[position] = keywords.items[2 * i + 1];
        } else {
            jinja_fail(c->run, FATA_INVALID, "%s got an unknown or repeated argument '%.*s'",
                       b->name, JINJA_SHOW(name));
        }
    }
    for (int i = 0; i < b->required; i++) {
        if (c->arg[i].kind == JINJA_ABSENT) {
            jinja_fail(c->run, FATA_INVALID, "%s needs the argument '%s'", b->name,
                       b->parameters[i]);
        }
    }
}

jinja_value jinja_invoke(jinja_run *run, const jinja_builtin *builtin, jinja_value self,
                         jinja_arguments arguments) {
    jinja_call c = {.run = run, .builtin = builtin, .self = self, .all = arguments};
    if (!builtin->variadic) {
        bind(&c);
    }
    if (!jinja_enter(run)) {
        return jinja_undefined();
    }
    jinja_value result = builtin->function(&c);
    jinja_leave(run);
    return result;
}

jinja_value jinja_refuse(jinja_run *run, const char *what, jinja_value name) {
    return JINJA_UNSUPPORTED(run, "the %s '%.*s' is not supported", what, JINJA_SHOW(name));
}

jinja_value jinja_unimplemented(const jinja_call *c) {
    return jinja_refuse(c->run, "function", jinja_word(c->builtin->name));
}

jinja_value jinja_need_string(const jinja_call *c, jinja_value v) {
    if (v.kind == JINJA_STRING) {
        return v;
    }
    jinja_wrong_type(c->run, c->builtin->name, "a string", v);
    return jinja_word("");
}

int64_t jinja_need_int(const jinja_call *c, jinja_value v, int64_t if_not_given) {
    if (jinja_is_integer(v)) {
        return v.integer;
    }
    if (jinja_is_given(v)) {
        jinja_wrong_type(c->run, c->builtin->name, "an integer", v);
    }
    return if_not_given;
}
