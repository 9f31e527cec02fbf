#include "grammar/json_number.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"

/* From this many digits on a number has no fraction, which a double would round away. */
enum { WHOLE_DIGITS = 16 };
/* A cursor's state is one of these, plus NEGATIVE. */
enum { AT_START, IN_WHOLE, AFTER_POINT, IN_FRACTION, NEGATIVE };

static wide_int power_of_ten(int exponent) {
    wide_int power = 1;
    while (exponent-- > 0) {
        power *= 10;
    }
    return power;
}

/* The least magnitude that has too many digits. */
#define BEYOND (NUMBER_ONE * NUMBER_ONE * 100)

number_range number_range_all(bool is_integer) {
    return (number_range){1 - BEYOND, BEYOND - 1, is_integer ? NUMBER_ONE : 1};
}

/* Returns the least common multiple, or BEYOND. */
static wide_int common_multiple(wide_int a, wide_int b) {
    wide_int divisor = a;
    for (wide_int rest = b; rest;) {
        wide_int next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return a / divisor > BEYOND / b ? BEYOND : a / divisor * b;
}

void number_range_meet(number_range *r, const number_range *other) {
    *r = (number_range){MAX(r->min, other->min), MIN(r->max, other->max),
                        common_multiple(r->step, other->step)};
}

/* Converts the shortest decimal that reads as this double, and rounds it up. */
static wide_int to_units(double value, bool *is_exact) {
    if (!(fabs(value) < 0x1p53)) {
        *is_exact = fabs(value) < 1e19;
        return *is_exact ? (wide_int)value * NUMBER_ONE : value < 0 ? -BEYOND : BEYOND;
    }
    wide_int units = 0;
    int exponent = 0;
    /* 17 digits always read back. */
    for (int digits = 0; digits < 17; digits++) {
        char text[32];
        snprintf(text, sizeof text, "%.*e", digits, fabs(value));
        const char *at = text;
        for (units = 0; *at != 'e'; at++) {
            units = isdigit((unsigned char)*at) ? 10 * units + (*at - '0') : units;
        }
        exponent = (int)strtol(at + 1, NULL, 10) - digits + NUMBER_PLACES;
        if (strtod(text, NULL) == fabs(value)) {
            break;
        }
    }
    wide_int divisor = power_of_ten(MIN(-exponent, NUMBER_DIGITS));
    *is_exact = units % divisor == 0;
    units = units / divisor * power_of_ten(exponent);
    return value < 0 ? -units : units + !*is_exact;
}

static wide_int read_units(const json *value, int sign, bool *is_exact) {
    /* json_int clamps an integer that only fits 64 bits without a sign. */
    if (json_kind_of(value) == JSON_INT && json_int(value, 0) < INT64_MAX) {
        *is_exact = true;
        return sign * (wide_int)json_int(value, 0) * NUMBER_ONE;
    }
    double real = json_real(value, 0);
    if (json_kind_of(value) == JSON_INT && real == 0x1p63) {
        *is_exact = true;
        return sign * (wide_int)INT64_MAX * NUMBER_ONE;
    }
    return to_units(sign * real, is_exact);
}

void number_range_bound(number_range *r, const json *bound, int sign, bool excludes) {
    bool is_exact;
    wide_int least = read_units(bound, sign, &is_exact);
    double real = sign * json_real(bound, 0);
    if (excludes) {
        /* A validator reads the number as a double, which must still lie beyond the bound. */
        least = fabs(real) < 0x1p53 ? to_units(nextafter(real, INFINITY), &is_exact)
                                    : least + NUMBER_ONE;
    }
    r->min = sign > 0 ? MAX(r->min, least) : r->min;
    r->max = sign < 0 ? MIN(r->max, -least) : r->max;
}

bool number_range_divide(number_range *r, const json *divisor) {
    bool is_exact;
    wide_int step = read_units(divisor, 1, &is_exact);
    if (is_exact) {
        r->step = common_multiple(r->step, step);
    }
    return is_exact;
}

bool number_range_has(const number_range *r, const json *value) {
    bool is_exact;
    wide_int units = read_units(value, 1, &is_exact);
    number_range all = number_range_all(false);
    return (r->min == all.min || units - !is_exact >= r->min) &&
           (r->max == all.max || units <= r->max) &&
           (r->step == 1 || (is_exact && units % r->step == 0));
}

wide_int number_beyond(wide_int value) {
    return value + 1 +
           MIN((value < 0 ? -value : value) / power_of_ten(WHOLE_DIGITS - 1), NUMBER_ONE / 2);
}

/* Whether a magnitude from `low` to `high` gives a number of the range. */
static bool has_magnitude(const number_range *r, bool is_negative, wide_int low, wide_int high) {
    low = MAX(low, is_negative ? MAX(-r->max, 1) : r->min);
    high = MIN(high, is_negative ? -r->min : r->max);
    high = MIN(high, INT64_MAX * NUMBER_ONE); /* Many clients read no larger integer. */
    if (low > high) {
        return false;
    }
    wide_int first_whole = NUMBER_ONE * power_of_ten(WHOLE_DIGITS - 1);
    wide_int first = (low + r->step - 1) / r->step * r->step;
    if (first >= first_whole) {
        wide_int step = common_multiple(r->step, NUMBER_ONE);
        first = (first + step - 1) / step * step;
    }
    return first <= high;
}

bool number_range_is_empty(const number_range *r) {
    return !has_magnitude(r, false, 0, BEYOND) && !has_magnitude(r, true, 0, BEYOND);
}

/* Whether the digits so far, of which the last has the value `unit`, can be continued. */
static bool can_go_on(const number_range *r, const cursor *c, wide_int unit) {
    bool is_negative = c->state >= NEGATIVE;
    wide_int low = c->magnitude;
    if (unit > 1 && has_magnitude(r, is_negative, low, low + unit - 1) && r->step % unit != 0 &&
        low < NUMBER_ONE * power_of_ten(WHOLE_DIGITS - 1)) {
        return true;
    }
    while (c->state % NEGATIVE == IN_WHOLE && low > 0 && (low *= 10) < BEYOND) {
        unit *= 10;
        if (has_magnitude(r, is_negative, low, low + unit - 1)) {
            return true;
        }
    }
    return false;
}

/* Returns the place value of the digit, or 0 if none may come. */
static wide_int add_digit(cursor *c, int digit) {
    int part = c->state % NEGATIVE;
    if (part >= AFTER_POINT) {
        wide_int unit = power_of_ten(NUMBER_PLACES - ++c->count);
        c->state += IN_FRACTION - part;
        c->magnitude += digit * unit;
        return unit;
    }
    if (part == IN_WHOLE && (c->magnitude == 0 || c->magnitude >= BEYOND / 10)) {
        return 0;
    }
    c->state += IN_WHOLE - part;
    c->magnitude = 10 * c->magnitude + digit * NUMBER_ONE;
    return NUMBER_ONE;
}

int number_step(const number_range *r, cursor *c, unsigned char byte) {
    if (byte == '-' && c->state == AT_START) {
        c->state = NEGATIVE;
        return has_magnitude(r, true, 0, BEYOND) ? GOES_ON : 0;
    }
    if (byte == '.' && c->state % NEGATIVE == IN_WHOLE) {
        c->state += AFTER_POINT - IN_WHOLE;
        return can_go_on(r, c, NUMBER_ONE) ? GOES_ON : 0;
    }
    wide_int unit = isdigit(byte) ? add_digit(c, byte - '0') : 0;
    if (!unit) {
        return 0;
    }
    bool ends = has_magnitude(r, c->state >= NEGATIVE, c->magnitude, c->magnitude);
    return (ends ? ENDS : 0) | (can_go_on(r, c, unit) ? GOES_ON : 0);
}
