#include "grammar/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

/* Bounds the depth of a trie. No mask allows a longer token. */
enum { MAX_TOKEN_BYTES = 1024 };

typedef struct {
    const char *bytes;
    size_t length;
    int32_t id;
    int group; /* GROUPS if it is not plain. */
} entry;

static const struct {
    char_range ranges[4];
    int count;
} alphabets[GROUPS] = {
    {{{'a', 'z'}}, 1},
    {{{'A', 'Z'}, {'a', 'z'}}, 2},
    {{{' ', ' '}, {'A', 'Z'}, {'a', 'z'}}, 3},
    {{{'A', 'Z'}, {'_', '_'}, {'a', 'z'}}, 3},
    {{{'.', '.'}, {'A', 'Z'}, {'a', 'z'}}, 3},
    {{{'-', '-'}, {'0', '9'}, {'A', 'Z'}, {'a', 'z'}}, 4},
    {{{'(', '('}, {'A', 'Z'}, {'a', 'z'}}, 3},
    {{{' ', '"' - 1}, {'"' + 1, '/' - 1}, {'/' + 1, '\\' - 1}, {'\\' + 1, '~'}}, 4},
    {{{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, '~'}}, 3},
    {{{0xC0, 0x1FFF}, {0x3001, FIRST_SURROGATE - 1}}, 2},
    {{{' ', ' '}, {'a', 'z'}, {0xC0, 0x1FFF}, {0x3001, FIRST_SURROGATE - 1}}, 4},
    {{{' ', '"' - 1},
      {'"' + 1, '\\' - 1},
      {'\\' + 1, FIRST_SURROGATE - 1},
      {LAST_SURROGATE + 1, LAST_CHARACTER}},
     4},
};

/* Puts a token in its group, and in the mask of its exact length. */
static void classify(vocabulary *v, entry *e) {
    unsigned fitting = (1U << GROUPS) - 1;
    int32_t characters = 0;
    for (size_t at = 0; at < e->length && fitting; characters++) {
        int32_t c = 0;
        at += utf8_decode(e->bytes + at, e->length - at, &c);
        for (int i = 0; i < GROUPS; i++) {
            fitting &= ~((unsigned)!charset_has(alphabets[i].ranges, alphabets[i].count, c) << i);
        }
    }
    e->group = fitting && characters <= MAX_PLAIN_CHARACTERS ? __builtin_ctz(fitting) : GROUPS;
    if (e->group < GROUPS) {
        token_group *group = &v->groups[e->group];
        group->longest = MAX(group->longest, characters);
        mask_allow(group->mask, e->id);
        mask_allow(v->up_to + (size_t)characters * (size_t)v->words, e->id);
    }
}

static int compare_entries(const void *a, const void *b) {
    const entry *x = a;
    const entry *y = b;
    int order = memcmp(x->bytes, y->bytes, MIN(x->length, y->length));
    return order ? order : (x->length > y->length) - (x->length < y->length);
}

/* Fills in a node from the sorted tokens that share its `depth` bytes. Returns the number of nodes
 * in use, of which there were `used`. */
static int32_t fill_node(vocabulary *v, trie_node *nodes, trie_node *node, int32_t used,
                         const entry *first, const entry *end, size_t depth) {
    for (node->token = NO_TOKEN_ID; first < end && first->length == depth; first++) {
        v->twins[first->id] = node->token;
        node->token = first->id;
    }
    node->first_child = used;
    for (const entry *e = first; e < end; e++) {
        if (e == first || e->bytes[depth] != e[-1].bytes[depth]) {
            nodes[used++].byte = (unsigned char)e->bytes[depth];
            node->child_count++;
        }
    }
    for (trie_node *child = nodes + node->first_child; first < end; child++) {
        const entry *next = first;
        while (next < end && (unsigned char)next->bytes[depth] == child->byte) {
            next++;
        }
        used = fill_node(v, nodes, child, used, first, next, depth + 1);
        first = next;
    }
    return used;
}

enum { ANY_GROUP = -1 };

static const trie_node *build_trie(vocabulary *v, const entry *sorted, size_t count, int group) {
    entry *members = xcalloc(count, sizeof *members);
    entry *end = members;
    size_t most_nodes = 1;
    for (size_t i = 0; i < count; i++) {
        if (group == ANY_GROUP || sorted[i].group == group) {
            most_nodes += sorted[i].length;
            *end++ = sorted[i];
        }
    }
    trie_node *nodes = xcalloc(most_nodes, sizeof *nodes);
    int32_t used = fill_node(v, nodes, nodes, 1, members, end, 0);
    const trie_node *trie = arena_copy(&v->arena, nodes, (size_t)used * sizeof *nodes);
    free(nodes);
    free(members);
    return trie;
}

void vocabulary_open(vocabulary *v, const tokenizer *t) {
    *v = (vocabulary){.tokenizer = t, .size = tokenizer_id_count(t)};
    v->words = (int32_t)ceil_div(v->size, 32);
    size_t table_words = (MAX_PLAIN_CHARACTERS + 1) * (size_t)v->words;
    v->up_to = ARENA_NEW(&v->arena, uint32_t, table_words);
    v->twins = ARENA_NEW(&v->arena, int32_t, v->size);
    for (int i = 0; i < GROUPS; i++) {
        v->groups[i] = (token_group){alphabets[i].ranges, alphabets[i].count,
                                     .mask = ARENA_NEW(&v->arena, uint32_t, v->words)};
    }
    entry *entries = xcalloc((size_t)v->size, sizeof *entries);
    size_t count = 0;
    for (int32_t id = 0; id < v->size; id++) {
        entry e = {.id = id};
        e.bytes = tokenizer_bytes(t, id, &e.length);
        if (e.length > 0 && e.length <= MAX_TOKEN_BYTES) {
            classify(v, &e);
            entries[count++] = e;
            v->longest_bytes = MAX(v->longest_bytes, (int32_t)e.length);
        }
    }
    for (size_t i = (size_t)v->words; i < table_words; i++) {
        v->up_to[i] |= v->up_to[i - (size_t)v->words];
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    v->all = build_trie(v, entries, count, ANY_GROUP);
    v->others = build_trie(v, entries, count, GROUPS);
    for (int i = 0; i < GROUPS; i++) {
        v->groups[i].trie = build_trie(v, entries, count, i);
    }
    free(entries);
}

void vocabulary_close(vocabulary *v) {
    arena_free(&v->arena);
}
