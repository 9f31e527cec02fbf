/* cmocka, and assertions on statuses. */
#ifndef FATA_TESTS_CHECKS_H
#define FATA_TESTS_CHECKS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "base/error.h"

/* A test that has no use for cmocka's state. */
#define TEST(name) static void name(__attribute__((unused)) void **state)

static inline void assert_ok(fata_status status, const fata_error *err) {
    if (status != FATA_OK) {
        fail_msg("%s", err->message);
    }
}

static inline void assert_mentions(const fata_error *err, const char *text) {
    if (!strstr(err->message, text)) {
        fail_msg("'%s' does not mention '%s'", err->message, text);
    }
}

static inline void assert_refused(fata_status status, const fata_error *err, const char *text) {
    if (status == FATA_OK) {
        fail_msg("accepted, instead of a failure with '%s'", text);
    }
    assert_mentions(err, text);
}

#endif
