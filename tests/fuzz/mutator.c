/* Changed bytes seldom leave JSON or a program well formed, so half of all mutations instead
 * replace a whole number, word or string: by an awkward one, or by another from the same input. */
#include <ctype.h>
#include <string.h>

#include "base/random.h"
#include "base/util.h"
#include "harness.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

// clang-format off
static const char *const awkward[] = {
    "0", "1", "2", "3", "7", "-1", "32", "33", "64", "128", "1024", "4096", "65536", "16777216",
    "2147483647", "2147483648", "4294967296", "9223372036854775807", "-9223372036854775808",
    "0.5", "1e-320", "1e308", "1e999", "NaN", "null", "true", "false", "[]", "[0]", "[[]]", "{}",
    "\"\"", "\"\\u0000\"", "\"\\ud800\"", "\"é\"",
};
// clang-format on

static bool in_word(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '-' || c == '.';
}

/* The word at or after a random place, with its quotes if it has them. */
static part pick_word(part text, uint64_t draw) {
    size_t first = draw % (text.length + 1);
    while (first < text.length && !in_word(text.at[first])) {
        first++;
    }
    size_t end = first;
    while (first > 0 && in_word(text.at[first - 1])) {
        first--;
    }
    while (end < text.length && in_word(text.at[end])) {
        end++;
    }
    bool quoted =
        first > 0 && end < text.length && text.at[first - 1] == '"' && text.at[end] == '"';
    return (part){text.at + first - quoted, end - first + (quoted ? 2 : 0)};
}

static bool is_key(part text, part word) {
    return word.at + word.length < text.at + text.length && word.at[word.length] == ':';
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    enum { TRIES_FOR_A_VALUE = 8 };
    uint64_t draws = 0;
    part text = {(const char *)data, size};
    part old = pick_word(text, random_bits(seed, draws++));
    while (is_key(text, old) && draws < TRIES_FOR_A_VALUE) {
        old = pick_word(text, random_bits(seed, draws++));
    }
    const char *odd = awkward[random_bits(seed, draws++) % COUNT_OF(awkward)];
    part other = pick_word(text, random_bits(seed, draws++));
    uint64_t way = random_bits(seed, draws) % 6;
    part word = way == 0 ? other : (part){odd, strlen(odd)};
    char copy[64];
    if (way >= 3 || word.length > sizeof copy || size - old.length + word.length > capacity) {
        return LLVMFuzzerMutate(data, size, capacity);
    }
    size_t first = (size_t)(old.at - text.at);
    memcpy(copy, word.at, word.length);
    memmove(data + first + word.length, old.at + old.length, size - first - old.length);
    memcpy(data + first, copy, word.length);
    return size - old.length + word.length;
}
