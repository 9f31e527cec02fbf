/* Global functions: Jinja's, and the two that transformers adds. */
#include <locale.h>

#include "jinja/builtins/builtin.h"
#include "jinja/print.h"

static jinja_value global_range(const jinja_call *c) {
    int64_t first = jinja_need_int(c, c->arg[0], 0);
    if (c->arg[1].kind == JINJA_ABSENT) {
        return jinja_range(c->run, 0, first, 1);
    }
    int64_t stop = jinja_need_int(c, c->arg[1], 0);
    return jinja_range(c->run, first, stop, jinja_need_int(c, c->arg[2], 1));
}

static void store_all(jinja_run *run, jinja_buffer *to, jinja_value source) {
    if (source.kind == JINJA_DICT) {
        for (size_t i = 0; i < source.length && jinja_ok(run); i++) {
            jinja_store(run, to, source.items[2 * i], source.items[2 * i + 1]);
        }
        return;
    }
    if (source.kind == JINJA_UNDEFINED) {
        jinja_wrong_type(run, "dict", "a dict or pairs", source);
    }
    jinja_value list = jinja_list(run, source);
    for (size_t i = 0; i < list.length && jinja_ok(run); i++) {
        jinja_value pair = jinja_list(run, list.items[i]);
        if (pair.length == 2) {
            jinja_store(run, to, pair.items[0], pair.items[1]);
        } else {
            jinja_fail(run, FATA_INVALID, "expected a key and a value, found %zu items",
                       pair.length);
        }
    }
}

static jinja_value global_dict(const jinja_call *c) {
    jinja_value positional = c->all.positional;
    if (positional.length > 1) {
        return JINJA_INVALID(c->run, "%s takes at most 1 argument, found %zu", c->builtin->name,
                             positional.length);
    }
    jinja_buffer *pairs = jinja_alloc(c->run, sizeof *pairs);
    if (positional.length) {
        store_all(c->run, pairs, positional.items[0]);
    }
    store_all(c->run, pairs, c->all.keywords);
    return c->builtin->variant == JINJA_DICT
               ? jinja_collect(JINJA_DICT, *pairs)
               : (jinja_value){.kind = JINJA_NAMESPACE, .members = pairs};
}

static jinja_value global_raise(const jinja_call *c) {
    jinja_value message = jinja_str(c->run, c->arg[0]);
    return JINJA_INVALID(c->run, "%.*s", JINJA_SHOW(message));
}

static void put_time_field(jinja_run *run, jinja_buffer *to, jinja_value field,
                           struct timespec now) {
    char letter = field.bytes[field.length - 1];
    if (letter == 'f') {
        jinja_printf(run, to, "%06ld", now.tv_nsec / 1000);
    } else if (letter >= '0' && letter <= '9') {
        jinja_fail(run, FATA_UNSUPPORTED, "widths in strftime_now are not supported");
    } else if (letter != 'z' && letter != 'Z') { /* Python's datetime.now() knows no zone. */
        char format[4] = {0};
        char text[128];
        struct tm local;
        memcpy(format, field.bytes, field.length);
        localtime_r(&now.tv_sec, &local);
        locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
        jinja_append(run, to, text, strftime_l(text, sizeof text, format, &local, plain));
        freelocale(plain);
    }
}

static jinja_value global_strftime(const jinja_call *c) {
    jinja_value format = jinja_need_string(c, c->arg[0]);
    const uint8_t *origins = jinja_origins(c->run, format.bytes, format.length);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    jinja_buffer out = {0};
    for (size_t at = 0; at < format.length && jinja_charge(c->run, 16);) {
        size_t end = at + 1;
        if (format.bytes[at] == '%' && end < format.length) {
            bool flagged = end + 1 < format.length && strchr("-_0^#EO", format.bytes[end]);
            end += flagged ? 2 : 1;
            size_t written = out.length;
            put_time_field(c->run, &out, jinja_substring(format, at, end), now);
            jinja_inherit(c->run, &out, written, origins, at);
        } else {
            jinja_append(c->run, &out, format.bytes + at, 1);
        }
        at = end;
    }
    return jinja_text(out);
}

const jinja_builtin jinja_globals[] = {
    {"range", global_range, {"start", "stop", "step"}, .required = 1},
    {"dict", global_dict, .variant = JINJA_DICT, .variadic = true},
    {"namespace", global_dict, .variant = JINJA_NAMESPACE, .variadic = true},
    {"raise_exception", global_raise, {"message"}, .required = 1},
    {"strftime_now", global_strftime, {"format"}, .required = 1},
    {"cycler", jinja_unimplemented, .variadic = true},
    {"joiner", jinja_unimplemented, .variadic = true},
    {"lipsum", jinja_unimplemented, .variadic = true},
    {0},
};
