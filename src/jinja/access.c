/* Attributes, items and slices, as Jinja's immutable sandbox gives them. */
#include "jinja/builtins/builtin.h"
#include "jinja/eval.h"
#include "jinja/operators.h"
#include "jinja/string.h"

/* Python's getattr, but absent when there is no such attribute. */
static jinja_value own_attribute(jinja_run *run, jinja_value v, jinja_value name) {
    const jinja_builtin *method = jinja_find_method(v, name);
    if (method) {
        jinja_value *self = jinja_alloc(run, sizeof *self);
        *self = v;
        return (jinja_value){.kind = JINJA_BUILTIN, .function = {method, self}};
    }
    if (jinja_is_mutator(v, name)) {
        return jinja_missing(name);
    }
    if (v.kind == JINJA_LOOP) {
        return jinja_loop_attribute(run, v.loop, name);
    }
    if (v.kind == JINJA_NAMESPACE) {
        const jinja_value *member = jinja_find(run, jinja_collect(JINJA_DICT, *v.members), name);
        /* The sandbox hides attributes that start with an underscore. */
        return member && !(name.length && name.bytes[0] == '_') ? *member : jinja_missing(name);
    }
    if (jinja_is_missing_attribute(v, name)) {
        return JINJA_UNSUPPORTED(run, "'%.*s' of a %s is not supported", JINJA_SHOW(name),
                                 jinja_kind_name(v));
    }
    return (jinja_value){.kind = JINJA_ABSENT};
}

/* Python's getitem, but absent when there is no such item. */
static jinja_value own_item(jinja_run *run, jinja_value v, jinja_value key) {
    if (v.kind == JINJA_DICT && jinja_is_hashable(run, key)) {
        const jinja_value *found = jinja_find(run, v, key);
        return found ? *found : (jinja_value){.kind = JINJA_ABSENT};
    }
    if (jinja_is_integer(key) &&
        (jinja_is_array(v) || v.kind == JINJA_RANGE || v.kind == JINJA_STRING)) {
        int64_t length = (int64_t)jinja_length(run, v);
        int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length) {
            return v.kind == JINJA_STRING
                       ? jinja_slice(run, v, jinja_int(index), jinja_int(index + 1), jinja_none())
                       : jinja_at(v, (size_t)index);
        }
    }
    return (jinja_value){.kind = JINJA_ABSENT};
}

jinja_value jinja_attribute(jinja_run *run, jinja_value v, jinja_value name) {
    if (v.kind == JINJA_UNDEFINED) {
        return jinja_wrong_type(run, "an attribute", "a value", v);
    }
    jinja_value found = own_attribute(run, v, name);
    if (found.kind == JINJA_ABSENT) {
        found = own_item(run, v, name);
    }
    return found.kind == JINJA_ABSENT ? jinja_missing(name) : found;
}

jinja_value jinja_item(jinja_run *run, jinja_value v, jinja_value key) {
    if (v.kind == JINJA_UNDEFINED) {
        return jinja_wrong_type(run, "a subscript", "a value", v);
    }
    jinja_value found = own_item(run, v, key);
    if (found.kind == JINJA_ABSENT && key.kind == JINJA_STRING) {
        found = own_attribute(run, v, key);
    }
    return found.kind == JINJA_ABSENT ? jinja_missing(key) : found;
}

static int64_t slice_bound(jinja_value bound, int64_t length, int64_t step, int64_t otherwise) {
    if (!jinja_is_given(bound)) {
        return otherwise;
    }
    int64_t index = bound.integer < 0 ? bound.integer + length : bound.integer;
    return step > 0 ? MIN(MAX(index, 0), length) : MIN(MAX(index, -1), length - 1);
}

static jinja_value strided(jinja_run *run, jinja_value v, int64_t from, int64_t to, int64_t step) {
    jinja_value source = jinja_list(run, v);
    jinja_buffer out = {0};
    for (int64_t i = from; (step > 0 ? i < to : i > to) && jinja_charge(run, 1); i += step) {
        if (v.kind == JINJA_STRING) {
            jinja_append(run, &out, source.items[i].bytes, source.items[i].length);
        } else {
            jinja_push(run, &out, source.items[i]);
        }
    }
    jinja_value result = v.kind == JINJA_STRING ? jinja_text(out) : jinja_collect(v.kind, out);
    result.safe = v.safe;
    return result;
}

jinja_value jinja_slice(jinja_run *run, jinja_value v, jinja_value start, jinja_value stop,
                        jinja_value step) {
    if (!jinja_is_array(v) && v.kind != JINJA_STRING && v.kind != JINJA_RANGE) {
        return jinja_wrong_type(run, "a slice", "a string or list", v);
    }
    jinja_value bounds[] = {start, stop, step};
    for (int i = 0; i < COUNT_OF(bounds); i++) {
        if (jinja_is_given(bounds[i]) && !jinja_is_integer(bounds[i])) {
            return jinja_wrong_type(run, "a slice", "integers", bounds[i]);
        }
    }
    /* No sequence is as long as the clamp, which keeps index + stride from overflowing. */
    int64_t stride = jinja_is_given(step) ? MIN(MAX(step.integer, INT32_MIN), INT32_MAX) : 1;
    if (stride == 0) {
        return JINJA_INVALID(run, "the step of a slice is zero");
    }
    int64_t length = (int64_t)jinja_length(run, v);
    int64_t from = slice_bound(start, length, stride, stride > 0 ? 0 : length - 1);
    int64_t to = slice_bound(stop, length, stride, stride > 0 ? length : -1);
    if (v.kind == JINJA_RANGE) {
        int64_t product;
        bool overflow = __builtin_mul_overflow(v.range.step, stride, &product);
        return jinja_range(run, v.range.start + from * v.range.step,
                           v.range.start + to * v.range.step, overflow ? INT64_MAX : product);
    }
    if (stride != 1) {
        return strided(run, v, from, to, stride);
    }
    to = MAX(from, to);
    if (v.kind == JINJA_STRING) {
        return jinja_substring(v, jinja_char_offset(run, v, (size_t)from),
                               jinja_char_offset(run, v, (size_t)to));
    }
    return (jinja_value){.kind = v.kind, .items = v.items + from, .length = (size_t)(to - from)};
}
