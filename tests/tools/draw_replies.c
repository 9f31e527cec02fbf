/* Draws random replies under schemas, and times their masks:
 *
 *     draw_replies TOKENIZER REPLIES MAX_TOKENS < SCHEMAS
 *
 * It reads a schema from each line, and prints a line of JSON for each. The replies of one schema
 * run side by side. A line that begins with "=" is a text: it is tokenized and followed under the
 * schema before it, for as long as the masks allow. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/random.h"
#include "base/util.h"
#include "engine/tokenizer.h"
#include "grammar/matcher.h"

typedef struct {
    fata_tokenizer *tokenizer;
    int32_t size;
    uint32_t *mask;
    int32_t *closers; /* The tokens that begin by ending a string, a list or an object. */
    int closer_count;
    uint64_t draws;
    int64_t tokens, total_ns, worst_ns;
} driver;

typedef struct {
    matcher *matcher;
    strbuf text;
    bool has_ended;
} reply;

static double cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static size_t mask_bytes(const driver *d) {
    return (size_t)ceil_div(d->size, 32) * sizeof *d->mask;
}

/* Does all that the engine does for a token, which is -1 at the start. Returns whether the reply
 * may end. */
static bool advance(driver *d, matcher *m, int32_t token, fata_error *err) {
    double start_ns = cpu_ns();
    if (token >= 0) {
        matcher_accept(m, token);
    }
    memset(d->mask, 0, mask_bytes(d));
    bool may_end;
    matcher_mask(m, d->mask, d->size, &may_end, err);
    int64_t ns = (int64_t)(cpu_ns() - start_ns);
    d->tokens++;
    d->total_ns += ns;
    d->worst_ns = MAX(d->worst_ns, ns);
    return may_end;
}

static bool is_allowed(const driver *d, int32_t token) {
    return d->mask[token / 32] >> token % 32 & 1;
}

static int32_t draw_below(driver *d, int32_t end) {
    return (int32_t)((uint32_t)random_bits(1, d->draws++) % (uint32_t)end);
}

/* Prefers closers, and more so as a reply grows, so that it ends. -1 if no token is allowed. */
static int32_t draw_token(driver *d, int step) {
    int32_t first = draw_below(d, d->closer_count);
    for (int i = draw_below(d, 100) < 20 + step / 2 ? 0 : d->closer_count; i < d->closer_count;
         i++) {
        if (is_allowed(d, d->closers[(first + i) % d->closer_count])) {
            return d->closers[(first + i) % d->closer_count];
        }
    }
    int32_t words = (int32_t)ceil_div(d->size, 32);
    int32_t word = draw_below(d, words);
    int32_t tried = 0;
    for (; tried < words && !d->mask[word]; tried++) {
        word = (word + 1) % words;
    }
    int32_t token = -1;
    while (tried < words && (token < 0 || !is_allowed(d, token))) {
        token = 32 * word + draw_below(d, 32);
    }
    return token;
}

static void print_text(const char *text, size_t length) {
    strbuf quoted = {0};
    json_write_string(&quoted, text, length);
    fputs(quoted.text, stdout);
    strbuf_free(&quoted);
}

static void draw_replies(driver *d, fata_grammar *g, int count, int max_tokens, fata_error *err) {
    reply *replies = calloc((size_t)count + 1, sizeof *replies);
    int32_t *latest = calloc((size_t)count + 1, sizeof *latest);
    for (int i = 0; i < count; i++) {
        replies[i].matcher = matcher_new(g);
        latest[i] = -1;
    }
    for (int turn = 0; turn < count * max_tokens; turn++) {
        reply *r = &replies[turn % count];
        int32_t *token = &latest[turn % count];
        if (!r->has_ended) {
            bool may_end = advance(d, r->matcher, *token, err);
            *token = may_end && draw_below(d, 3) == 0 ? -1 : draw_token(d, turn / count);
            r->has_ended = *token < 0;
            size_t length;
            const char *bytes = fata_token_bytes(d->tokenizer, *token, &length);
            strbuf_append(&r->text, bytes, length);
        }
    }
    fputs("\"replies\": [", stdout);
    for (int i = 0, printed = 0; i < count; i++) {
        if (replies[i].has_ended) {
            fputs(printed++ ? ", " : "", stdout);
            print_text(replies[i].text.text, replies[i].text.length);
        }
        matcher_free(replies[i].matcher);
        strbuf_free(&replies[i].text);
    }
    fputs("], ", stdout);
    free(replies);
    free(latest);
}

static void follow_text(driver *d, fata_grammar *g, const char *text, size_t length,
                        fata_error *err) {
    int32_t *tokens = NULL;
    size_t count = 0;
    tokenizer_encode(d->tokenizer->tokenizer, text, length, false, &tokens, &count, err);
    matcher *m = matcher_new(g);
    bool may_end = advance(d, m, -1, err);
    size_t taken = 0;
    while (taken < count && is_allowed(d, tokens[taken])) {
        may_end = advance(d, m, tokens[taken++], err);
    }
    printf("\"fits\": %s, ", may_end && taken == count ? "true" : "false");
    matcher_free(m);
    free(tokens);
}

static void find_closers(driver *d) {
    d->closers = calloc((size_t)d->size, sizeof *d->closers);
    for (int32_t token = 0; token < d->size; token++) {
        size_t length;
        const char *bytes = fata_token_bytes(d->tokenizer, token, &length);
        if (length > 0 && *bytes && strchr("\"]},", *bytes)) {
            d->closers[d->closer_count++] = token;
        }
    }
}

int main(int argc, char **argv) {
    driver d = {0};
    fata_error err = {"usage: draw_replies TOKENIZER REPLIES MAX_TOKENS < SCHEMAS"};
    if (argc != 4 || fata_tokenizer_open(argv[1], NULL, NULL, &d.tokenizer, &err) != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    d.size = tokenizer_id_count(d.tokenizer->tokenizer);
    d.mask = malloc(mask_bytes(&d));
    find_closers(&d);
    fata_grammar *g = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        d.tokens = d.total_ns = d.worst_ns = 0;
        err.message[0] = 0;
        fputs("{", stdout);
        if (*line != '=') {
            fata_grammar_free(g);
            double start_ns = cpu_ns();
            fata_grammar_from_schema(d.tokenizer, line, (size_t)length - 1, &g, &err);
            printf("\"accepted\": %s, \"compile_ms\": %f, ", g ? "true" : "false",
                   (cpu_ns() - start_ns) / 1e6);
            draw_replies(&d, g, g ? (int)strtol(argv[2], NULL, 10) : 0,
                         (int)strtol(argv[3], NULL, 10), &err);
        } else if (g) {
            follow_text(&d, g, line + 1, (size_t)length - 2, &err);
        }
        printf("\"tokens\": %lld, \"total_ms\": %f, \"worst_ms\": %f, \"error\": ",
               (long long)d.tokens, (double)d.total_ns / 1e6, (double)d.worst_ns / 1e6);
        print_text(err.message, strlen(err.message));
        puts("}");
    }
    fata_grammar_free(g);
    fata_tokenizer_close(d.tokenizer);
    free(line);
    free(d.mask);
    free(d.closers);
    return 0;
}
