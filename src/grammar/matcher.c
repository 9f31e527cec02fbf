/* A nondeterministic pushdown automaton. Its state is a set of cursors, one for each way to parse
 * the bytes so far. A cursor is a position inside a rule that consumes bytes. It links to a chain
 * of frames, which are the rules that must follow. After the text `[tr`, for example:
 *
 *     cursor: "true", 2 bytes in  ->  frame: ("," item)*  ->  frame: "]"  ->  end
 *
 * Cursors and frames are kept on two stacks, and advancing pushes new ones. So a mask is computed
 * by a walk over the vocabulary's trie that undoes each byte by resetting two counts. */
#include "grammar/matcher.h"

#include <ctype.h>

#include "app/memory.h"
#include "grammar/shared.h"

/* Masks are computed on the model's thread, so these bound how long one can delay every request. */
enum { MAX_WORK = 2000000, MAX_FRAMES = 2000000 };
enum { BYTE_VALUES = 256 };

/* States inside a JSON string, in addition to those of utf8_next_state. HEX_n means that n digits
 * of a \u escape are missing, and AFTER_U_D follows "\ud". */
enum { AFTER_BACKSLASH = 16, AFTER_U_D, HEX_1, HEX_2, HEX_3, HEX_4, STRING_CLOSED };

typedef struct {
    rule rule;
    /* The bytes matched of a literal or a marker, the characters of a string so far, or a key's
     * hash. */
    int32_t count;
    int32_t state; /* Inside a string: the state of its UTF-8 or escape sequence. */
    int32_t next;  /* The frame that follows the rule, or 0 at the end of the grammar. */
} cursor;

typedef struct {
    rule rule;
    int32_t count; /* For a RULE_REPEAT: the repetitions so far. */
    int32_t next;
    /* When the frame was last resumed. Cursors that reach it on the same byte merge into one. */
    uint32_t epoch;
} frame;

struct matcher {
    const grammar *grammar;
    const vocabulary *vocabulary;
    cursor *cursors;
    frame *frames;
    int cursor_count, cursor_capacity, frame_count, frame_capacity;
    uint32_t epoch; /* Counts the bytes and markers that were tried. */
    int work;
    bool reached_end;
    const char *failure;
    uint32_t *mask;
    /* The cursors have not changed since `mask` was computed, as is usual inside a string. */
    bool mask_is_current;
};

static bool charge_work(matcher *m) {
    if (++m->work > MAX_WORK || m->frame_count > MAX_FRAMES) {
        m->failure = "the schema allows too many readings of the same text";
    }
    return !m->failure;
}

static void add_cursor(matcher *m, cursor t) {
    m->cursors = grow(m->cursors, m->cursor_count, &m->cursor_capacity, sizeof t);
    m->cursors[m->cursor_count++] = t;
}

static int32_t add_frame(matcher *m, rule id, int32_t count, int32_t next) {
    m->frames = grow(m->frames, m->frame_count, &m->frame_capacity, sizeof *m->frames);
    m->frames[m->frame_count] = (frame){id, count, next, 0};
    return m->frame_count++;
}

/* Increments the count of a repeat or a string. Without an upper bound it stops at `min`, so that
 * the state repeats and the mask can be reused. */
static int32_t count_one(const rule_info *r, int32_t count) {
    return count + (r->max != UNBOUNDED || count < r->min);
}

/* Adds a cursor for each way to begin the rule `id`, which the frame `next` follows. With NOTHING
 * as the rule, it resumes that frame. */
static void enter(matcher *m, rule id, int32_t next) {
    int32_t count = 0;
    while (charge_work(m)) {
        const rule_info *r = &m->grammar->rules[id];
        if (r->kind == RULE_PAIR) {
            next = r->second ? add_frame(m, r->second, 0, next) : next;
            id = r->first;
        } else if (r->kind == RULE_EITHER) {
            enter(m, r->first, next);
            id = r->second;
        } else if (r->kind == RULE_REPEAT) {
            if (count < r->max) {
                enter(m, r->first, add_frame(m, id, count_one(r, count), next));
            }
            if (count < r->min) {
                return;
            }
            id = NOTHING;
        } else if (r->kind != RULE_NOTHING) {
            add_cursor(m, (cursor){.rule = id, .next = next});
            return;
        } else if (next && m->frames[next].epoch != m->epoch) {
            frame *f = &m->frames[next];
            f->epoch = m->epoch;
            id = f->rule;
            count = f->count;
            next = f->next;
        } else {
            m->reached_end |= !next;
            return;
        }
    }
}

/* Escapes of surrogates are not allowed, since a lone one is invalid and a model can write any
 * character directly. */
static int next_escape_state(int state, unsigned char byte) {
    if (state == AFTER_BACKSLASH) {
        bool is_short = byte && strchr("\"\\/bfnrt", byte);
        return byte == 'u' ? HEX_4 : is_short ? UTF8_ACCEPT : UTF8_INVALID;
    }
    if (state == AFTER_U_D) {
        return byte >= '0' && byte <= '7' ? HEX_2 : UTF8_INVALID;
    }
    if (!isxdigit(byte)) {
        return UTF8_INVALID;
    }
    if (state == HEX_4 && (byte == 'd' || byte == 'D')) {
        return AFTER_U_D;
    }
    return state == HEX_1 ? UTF8_ACCEPT : state - 1;
}

static int next_string_state(const rule_info *r, cursor *t, unsigned char byte) {
    if (t->state != UTF8_ACCEPT) {
        return t->state >= AFTER_BACKSLASH ? next_escape_state(t->state, byte)
                                           : utf8_next_state(t->state, byte);
    }
    if (byte == '"') {
        return t->count >= r->min ? STRING_CLOSED : UTF8_INVALID;
    }
    if (byte < ' ' || t->count == r->max) {
        return UTF8_INVALID;
    }
    t->count = count_one(r, t->count);
    return byte == '\\' ? AFTER_BACKSLASH : utf8_next_state(UTF8_ACCEPT, byte);
}

static bool is_excluded(const rule_info *r, uint32_t hash) {
    for (size_t at = 0; at < r->text.length; at += sizeof hash) {
        if (memcmp(r->text.at + at, &hash, sizeof hash) == 0) {
            return true;
        }
    }
    return false;
}

/* The escapes \u and \/ are not allowed here. So a key can be written in only one way, and its hash
 * tells whether the schema names it. A collision merely forbids one more key. */
static int next_key_state(const rule_info *r, cursor *t, unsigned char byte) {
    uint32_t hash = (uint32_t)t->count;
    bool is_respelling = t->state == AFTER_BACKSLASH && (byte == 'u' || byte == '/');
    t->count = 0;
    int state = is_respelling ? UTF8_INVALID : next_string_state(r, t, byte);
    t->count = (int32_t)rules_hash(hash, byte);
    return state == STRING_CLOSED && is_excluded(r, hash) ? UTF8_INVALID : state;
}

static void advance_cursor(matcher *m, cursor t, unsigned char byte) {
    const rule_info *r = &m->grammar->rules[t.rule];
    const unsigned char *text = (const unsigned char *)r->text.at;
    bool fits = true;
    bool ends = true;
    if (r->kind == RULE_TOKEN) {
        fits = false;
    } else if (r->kind == RULE_STRING || r->kind == RULE_KEY) {
        t.state = (r->kind == RULE_KEY ? next_key_state : next_string_state)(r, &t, byte);
        fits = t.state != UTF8_INVALID;
        ends = t.state == STRING_CLOSED;
    } else if (r->kind == RULE_LITERAL) {
        fits = text[t.count++] == byte;
        ends = (size_t)t.count == r->text.length;
    } else if (r->kind != RULE_UNTIL) {
        fits = (memchr(text, byte, r->text.length) != NULL) == (r->kind == RULE_ONE_OF);
    } else if (r->text.length == 0) {
        ends = false;
    } else {
        t.count = text[t.count] == byte ? t.count + 1 : text[0] == byte;
        ends = (size_t)t.count == r->text.length;
    }
    if (fits && ends) {
        enter(m, NOTHING, t.next);
    } else if (fits) {
        add_cursor(m, t);
    }
}

/* Advances the cursors from `first` to the top of the stack by one byte, and pushes the results.
 * Returns whether any of them accepted the byte. */
static bool advance(matcher *m, int first, unsigned char byte) {
    int end = m->cursor_count;
    m->epoch++;
    m->reached_end = false;
    for (int i = first; i < end && charge_work(m); i++) {
        advance_cursor(m, m->cursors[i], byte);
    }
    return m->cursor_count > end || m->reached_end;
}

/* Finds the bytes that may come next, to avoid trying every byte on every value of a long enum. */
static void find_next_bytes(const matcher *m, int first, bool may_come[BYTE_VALUES]) {
    memset(may_come, false, BYTE_VALUES);
    for (int i = first; i < m->cursor_count; i++) {
        const rule_info *r = &m->grammar->rules[m->cursors[i].rule];
        if (r->kind != RULE_LITERAL) {
            memset(may_come, true, BYTE_VALUES);
            return;
        }
        may_come[(unsigned char)r->text.at[m->cursors[i].count]] = true;
    }
}

/* Sets the mask's bit of each token in the trie's nodes from `node` to `end_node` that the cursors
 * from `first` to the top accept. */
static void walk(matcher *m, const trie *t, int node, int end_node, int first) {
    int cursors = m->cursor_count;
    int frames = m->frame_count;
    if (node == end_node) {
        return;
    }
    bool may_come[BYTE_VALUES];
    find_next_bytes(m, first, may_come);
    for (; node < end_node; node = t->nodes[node].end) {
        const trie_node *n = &t->nodes[node];
        if (may_come[n->byte] && advance(m, first, n->byte)) {
            for (int i = 0; i < n->count; i++) {
                mask_allow(m->mask, t->tokens[n->first + i].id);
            }
            walk(m, t, node + 1, n->end, cursors);
        }
        m->cursor_count = cursors;
        m->frame_count = frames;
    }
}

/* Starts the mask with the plain tokens (see vocabulary.h). A cursor in a string or in free text
 * accepts every plain token that is short enough, so only the other cursors walk the trie. */
static void allow_plain(matcher *m) {
    const vocabulary *v = m->vocabulary;
    int cursors = m->cursor_count;
    int32_t characters_left = 0;
    for (int i = 0; i < cursors; i++) {
        cursor t = m->cursors[i];
        const rule_info *r = &m->grammar->rules[t.rule];
        if (r->kind == RULE_UNTIL || (r->kind == RULE_KEY && t.state == UTF8_ACCEPT)) {
            characters_left = UNBOUNDED;
        } else if (r->kind == RULE_STRING && t.state == UTF8_ACCEPT) {
            characters_left =
                r->max - t.count > characters_left ? r->max - t.count : characters_left;
        } else {
            add_cursor(m, t);
        }
    }
    if (characters_left >= v->max_characters) {
        memcpy(m->mask, v->plain_mask, v->mask_words * sizeof *m->mask);
    } else {
        memset(m->mask, 0, v->mask_words * sizeof *m->mask);
        for (int i = 0; i < v->plain.token_count && characters_left > 0; i++) {
            if (v->plain.tokens[i].characters <= characters_left) {
                mask_allow(m->mask, v->plain.tokens[i].id);
            }
        }
        walk(m, &v->plain, 0, v->plain.node_count, cursors);
    }
    m->cursor_count = cursors;
}

static void allow_markers(matcher *m) {
    for (int i = 0; i < m->cursor_count; i++) {
        optional_number token = m->grammar->rules[m->cursors[i].rule].token;
        /* A tokenizer may have more ids than its model. */
        if (token.is_set && token.value < m->vocabulary->size) {
            mask_allow(m->mask, token.value);
        }
    }
}

static bool may_end(const matcher *m) {
    bool found = m->reached_end;
    for (int i = 0; i < m->cursor_count; i++) {
        const rule_info *r = &m->grammar->rules[m->cursors[i].rule];
        found |= r->kind == RULE_UNTIL && !r->min;
    }
    return found;
}

static bool fill_mask(matcher *m, uint32_t *allowed) {
    const vocabulary *v = m->vocabulary;
    if (m->frame_count == 0) {
        add_frame(m, NOTHING, 0, 0);
        enter(m, m->grammar->root, 0);
    }
    bool reached_end = m->reached_end;
    if (!m->mask_is_current) {
        allow_plain(m);
        walk(m, &v->others, 0, v->others.node_count, 0);
        allow_markers(m);
        m->mask_is_current = true;
        m->reached_end = reached_end;
    }
    uint32_t any = 0;
    for (size_t i = 0; i < v->mask_words && !m->failure; i++) {
        any |= allowed[i] = m->mask[i];
    }
    if (!any && !may_end(m) && !m->failure) {
        m->failure = "the model has no token for what the format needs next";
    }
    return !m->failure && may_end(m);
}

/* As `advance`, for the cursors whose rule is completed by this marker token. */
static bool advance_by_marker(matcher *m, int32_t token) {
    int end = m->cursor_count;
    bool is_taken = false;
    m->epoch++;
    for (int i = 0; i < end; i++) {
        optional_number awaited = m->grammar->rules[m->cursors[i].rule].token;
        if (awaited.is_set && awaited.value == token) {
            m->reached_end &= is_taken;
            enter(m, NOTHING, m->cursors[i].next);
            is_taken = true;
        }
    }
    return is_taken;
}

void matcher_accept(matcher *m, int32_t token) {
    strview bytes = token_bytes(m->vocabulary->tokens_of, token);
    int before = m->cursor_count;
    m->work = 0;
    bool is_marker = advance_by_marker(m, token);
    int first = is_marker ? before : 0;
    for (size_t i = 0; i < bytes.length && !is_marker && !m->failure; i++) {
        int end = m->cursor_count;
        /* The mask allowed this token, so only an end-of-sequence token can fail to match, and no
         * mask is needed after that. */
        advance(m, first, (unsigned char)bytes.at[i]);
        first = end;
    }
    m->cursor_count -= first;
    size_t size = (size_t)m->cursor_count * sizeof *m->cursors;
    m->mask_is_current &=
        m->cursor_count == before && memcmp(m->cursors, m->cursors + first, size) == 0;
    memmove(m->cursors, m->cursors + first, size);
}

matcher *matcher_new(fata_grammar *shared) {
    const grammar *g = &shared->rules;
    const vocabulary *v = shared->vocabulary;
    matcher *m = NEW(matcher, 1);
    *m = (matcher){.grammar = g, .vocabulary = v, .epoch = 1, .mask = NEW(uint32_t, v->mask_words)};
    m->cursors = grow(NULL, 0, &m->cursor_capacity, sizeof *m->cursors);
    return m;
}

void matcher_free(matcher *m) {
    if (m) {
        free(m->cursors);
        free(m->frames);
        free(m->mask);
        free(m);
    }
}

fata_status matcher_mask(matcher *m, uint32_t *allowed, int32_t size, bool *may_end_out,
                         fata_error *err) {
    size_t words = m->vocabulary->mask_words;
    size_t wanted = ((size_t)size + 31) / 32;
    uint32_t *own = NEW(uint32_t, words);
    *may_end_out = fill_mask(m, own);
    memcpy(allowed, own, (words < wanted ? words : wanted) * sizeof *own);
    free(own);
    return m->failure ? FAIL(err, FATA_INVALID, "%s", m->failure) : FATA_OK;
}
