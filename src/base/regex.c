#include "base/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

static pcre2_code *compile(const char *pattern) {
    int cause;
    size_t offset;
    return pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &cause,
                         &offset, NULL);
}

bool regex_is_valid(const char *pattern) {
    pcre2_code *code = compile(pattern);
    bool valid = code != NULL;
    pcre2_code_free(code);
    return valid;
}

bool regex_matches(const char *pattern, const char *text) {
    pcre2_code *code = compile(pattern);
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    bool matches =
        code && data &&
        pcre2_match(code, (PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, 0, data, NULL) >= 0;
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    return matches;
}
