#include "grammar/vocabulary.h"

#include "app/memory.h"
#include "grammar/grammar.h"

/* Bounds the depth of a trie. No mask allows a longer token. */
enum { MAX_TOKEN_BYTES = 1024 };

static bool is_plain(strview bytes) {
    for (size_t i = 0; i < bytes.length; i++) {
        unsigned char c = (unsigned char)bytes.at[i];
        if (c < ' ' || c == '"' || c == '\\' || c == MARKER_END) {
            return false;
        }
    }
    return utf8_is_valid(bytes);
}

static int compare_tokens(const void *a, const void *b) {
    strview x = ((const vocabulary_token *)a)->bytes;
    strview y = ((const vocabulary_token *)b)->bytes;
    int order = memcmp(x.at, y.at, x.length < y.length ? x.length : y.length);
    return order ? order : (x.length > y.length) - (x.length < y.length);
}

/* Adds the nodes of the sorted tokens from `first` to `end`, which share their first `depth` bytes
 * and are all longer than that. */
static void add_nodes(trie *t, int first, int end, size_t depth) {
    while (first < end) {
        char byte = t->tokens[first].bytes.at[depth];
        int longer = first;
        int next = first;
        for (; next < end && t->tokens[next].bytes.at[depth] == byte; next++) {
            longer += t->tokens[next].bytes.length == depth + 1;
        }
        t->nodes = grow(t->nodes, t->node_count, &t->node_capacity, sizeof *t->nodes);
        int node = t->node_count++;
        add_nodes(t, longer, next, depth + 1);
        t->nodes[node] = (trie_node){t->node_count, first, longer - first, (unsigned char)byte};
        first = next;
    }
}

static void build(trie *t) {
    qsort(t->tokens, (size_t)t->token_count, sizeof *t->tokens, compare_tokens);
    add_nodes(t, 0, t->token_count, 0);
}

void vocabulary_open(vocabulary *v, const tokenizer *tokens_of, int32_t size) {
    *v = (vocabulary){.tokens_of = tokens_of, .size = size, .mask_words = ((size_t)size + 31) / 32};
    v->plain.tokens = NEW(vocabulary_token, size);
    v->others.tokens = NEW(vocabulary_token, size);
    v->plain_mask = NEW(uint32_t, v->mask_words);
    for (int32_t id = 0; id < size; id++) {
        strview bytes = token_bytes(tokens_of, id);
        if (bytes.length == 0 || bytes.length > MAX_TOKEN_BYTES) {
            continue;
        }
        vocabulary_token token = {bytes, id, (int32_t)utf8_count(bytes)};
        trie *t = is_plain(bytes) ? &v->plain : &v->others;
        t->tokens[t->token_count++] = token;
        if (t == &v->plain) {
            mask_allow(v->plain_mask, id);
            if (token.characters > v->max_characters) {
                v->max_characters = token.characters;
            }
        }
    }
    build(&v->plain);
    build(&v->others);
}

void vocabulary_close(vocabulary *v) {
    free(v->plain.tokens);
    free(v->plain.nodes);
    free(v->others.tokens);
    free(v->others.nodes);
    free(v->plain_mask);
}

bool vocabulary_has_marker(const vocabulary *v, const char *marker) {
    return bsearch(&(vocabulary_token){.bytes = strview_of(marker)}, v->others.tokens,
                   (size_t)v->others.token_count, sizeof(vocabulary_token), compare_tokens) != NULL;
}

void vocabulary_text(const tokenizer *tokens_of, const int32_t *tokens, size_t count, buffer *out) {
    for (size_t i = 0; i < count; i++) {
        buffer_add(out, token_bytes(tokens_of, tokens[i]));
    }
}
