/* Drives the tokenizer for tests/python/test_tokenizer.py: `tokenizer_tool FOLDER|--bytes`.
 * Each line of input is a request, and gets one line of JSON:
 *
 *   encode ADD_SPECIAL HEX   the ids, or an error message
 *   decode CONTINUES ID...   the text that each id gave, and then what was held back
 *   eos                      the id */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/json.h"
#include "tokenizer/tokenizer.h"

static void encode(const tokenizer *t, bool add_special, const char *hex, strbuf *reply) {
    /* No terminator, so that the sanitizers see a read past the end. */
    size_t length = strspn(hex, "0123456789abcdef") / 2;
    char *text = xcalloc(length, 1);
    for (size_t i = 0; i < length; i++) {
        char digits[] = {hex[2 * i], hex[2 * i + 1], '\0'};
        text[i] = (char)strtol(digits, NULL, 16);
    }
    int32_t *ids = NULL;
    size_t count = 0;
    fata_error err;
    if (tokenizer_encode(t, text, length, add_special, &ids, &count, &err) == FATA_OK) {
        strbuf_puts(reply, "[");
        for (size_t i = 0; i < count; i++) {
            strbuf_printf(reply, "%s%d", i ? "," : "", ids[i]);
        }
        strbuf_puts(reply, "]");
    } else {
        json_write_string(reply, err.message, strlen(err.message));
    }
    free(ids);
    free(text);
}

static void decode(const tokenizer *t, bool continues, const char *ids, strbuf *reply) {
    detokenizer *d = detokenizer_new(t, continues);
    strbuf text = {0};
    strbuf_puts(reply, "[");
    for (char *end = NULL;; ids = end) {
        long id = strtol(ids, &end, 10);
        if (end == ids) {
            break;
        }
        detokenizer_push(d, (int32_t)id, &text);
        json_write_string(reply, text.text, text.length);
        strbuf_puts(reply, ",");
        strbuf_truncate(&text, 0);
    }
    detokenizer_finish(d, &text);
    json_write_string(reply, text.text, text.length);
    strbuf_puts(reply, "]");
    strbuf_free(&text);
    detokenizer_free(d);
}

static void answer(const tokenizer *t, const char *request, strbuf *reply) {
    char verb[8] = "";
    char flag = '0';
    int rest = 0;
    sscanf(request, "%7s %c %n", verb, &flag, &rest);
    if (strcmp(verb, "encode") == 0) {
        encode(t, flag == '1', request + rest, reply);
    } else if (strcmp(verb, "decode") == 0) {
        decode(t, flag == '1', request + rest, reply);
    } else {
        strbuf_printf(reply, "%d", tokenizer_eos_id(t));
    }
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: tokenizer_tool FOLDER|--bytes\n", stderr);
        return 2;
    }
    tokenizer *t = NULL;
    fata_error err;
    if (strcmp(argv[1], "--bytes") == 0) {
        t = tokenizer_new_bytes();
    } else if (tokenizer_open(argv[1], &t, &err) != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
        /* Not 1, which the sanitizers use. */
        return 3;
    }
    char *request = NULL;
    size_t capacity = 0;
    while (getline(&request, &capacity, stdin) > 0) {
        strbuf reply = {0};
        answer(t, request, &reply);
        puts(reply.text);
        strbuf_free(&reply);
    }
    free(request);
    tokenizer_close(t);
    return 0;
}
