/* The state is a set of threads, one for each way to read the bytes so far. A thread is inside a
 * rule that takes bytes, and links to the frames that follow it. Threads and frames lie on two
 * stacks, so trying a byte and undoing that costs nothing. */
#include "grammar/matcher.h"

#include <ctype.h>

#include "app/utf8.h"

/* Masks are made on the thread that runs the model, so one must not take long. */
enum { MAX_WORK = 2000000, MAX_FRAMES = 2000000 };
enum { BYTE_VALUES = 256 };

/* States inside a string, besides those of utf8_step. The last four count hexadecimal digits. */
enum { AFTER_BACKSLASH = 16, AFTER_U_D, HEX_1, HEX_2, HEX_3, HEX_4, STRING_CLOSED };

typedef struct {
    rule rule;
    /* Of a literal's or marker's bytes, or of a string's characters; or a key's hash. */
    int32_t count;
    int32_t state; /* Of a string. */
    int32_t next;  /* A frame, or 0 at the grammar's end. */
} thread;

typedef struct {
    rule rule;
    int32_t count; /* Of a repeat. */
    int32_t next;
    uint32_t turn; /* When it was last resumed. Threads that meet here go on as one. */
} frame;

struct matcher {
    const grammar *grammar;
    const vocabulary *vocabulary;
    thread *threads;
    frame *frames;
    int thread_count, thread_capacity, frame_count, frame_capacity;
    uint32_t turn;
    int work;
    bool reached_end;
    const char *failure;
    uint32_t *mask;
    bool mask_stands; /* The threads are as when it was made, as they stay inside a string. */
};

static bool spend(matcher *m) {
    if (++m->work > MAX_WORK || m->frame_count > MAX_FRAMES) {
        m->failure = "the schema allows too many readings of the same text";
    }
    return !m->failure;
}

static void add_thread(matcher *m, thread t) {
    m->threads = grow(m->threads, m->thread_count, &m->thread_capacity, sizeof t);
    m->threads[m->thread_count++] = t;
}

static int32_t add_frame(matcher *m, rule id, int32_t count, int32_t next) {
    m->frames = grow(m->frames, m->frame_count, &m->frame_capacity, sizeof *m->frames);
    m->frames[m->frame_count] = (frame){id, count, next, 0};
    return m->frame_count++;
}

/* Counting stops where it no longer matters, so that states repeat. */
static int32_t count_one(const rule_info *r, int32_t count) {
    return count + (r->most != UNBOUNDED || count < r->least);
}

/* Adds the threads that begin a rule, which the frame `next` follows. */
static void enter(matcher *m, rule id, int32_t next) {
    int32_t count = 0;
    while (spend(m)) {
        const rule_info *r = &m->grammar->rules[id];
        if (r->kind == RULE_PAIR) {
            next = r->second ? add_frame(m, r->second, 0, next) : next;
            id = r->first;
        } else if (r->kind == RULE_EITHER) {
            enter(m, r->first, next);
            id = r->second;
        } else if (r->kind == RULE_REPEAT) {
            if (count < r->most) {
                enter(m, r->first, add_frame(m, id, count_one(r, count), next));
            }
            if (count < r->least) {
                return;
            }
            id = NOTHING;
        } else if (r->kind != RULE_NOTHING) {
            add_thread(m, (thread){.rule = id, .next = next});
            return;
        } else if (next && m->frames[next].turn != m->turn) {
            frame *f = &m->frames[next];
            f->turn = m->turn;
            id = f->rule;
            count = f->count;
            next = f->next;
        } else {
            m->reached_end |= !next;
            return;
        }
    }
}

/* Surrogates are left out: a model can write any character as it is. */
static int escape_step(int state, unsigned char byte) {
    if (state == AFTER_BACKSLASH) {
        bool is_short = byte && strchr("\"\\/bfnrt", byte);
        return byte == 'u' ? HEX_4 : is_short ? UTF8_BETWEEN : UTF8_INVALID;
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
    return state == HEX_1 ? UTF8_BETWEEN : state - 1;
}

static int string_step(const rule_info *r, thread *t, unsigned char byte) {
    if (t->state != UTF8_BETWEEN) {
        return t->state >= AFTER_BACKSLASH ? escape_step(t->state, byte)
                                           : utf8_step(t->state, byte);
    }
    if (byte == '"') {
        return t->count >= r->least ? STRING_CLOSED : UTF8_INVALID;
    }
    if (byte < ' ' || t->count == r->most) {
        return UTF8_INVALID;
    }
    t->count = count_one(r, t->count);
    return byte == '\\' ? AFTER_BACKSLASH : utf8_step(UTF8_BETWEEN, byte);
}

static bool is_excluded(const rule_info *r, uint32_t hash) {
    for (size_t at = 0; at < r->text.length; at += sizeof hash) {
        if (memcmp(r->text.at + at, &hash, sizeof hash) == 0) {
            return true;
        }
    }
    return false;
}

/* Without the escapes \u and \/ a key has one spelling, so its hash tells it from the named ones. A
 * collision only rules out one more. */
static int key_step(const rule_info *r, thread *t, unsigned char byte) {
    uint32_t hash = (uint32_t)t->count;
    bool is_respelling = t->state == AFTER_BACKSLASH && (byte == 'u' || byte == '/');
    t->count = 0;
    int state = is_respelling ? UTF8_INVALID : string_step(r, t, byte);
    t->count = (int32_t)grammar_hash(hash, byte);
    return state == STRING_CLOSED && is_excluded(r, hash) ? UTF8_INVALID : state;
}

static void step_thread(matcher *m, thread t, unsigned char byte) {
    const rule_info *r = &m->grammar->rules[t.rule];
    const unsigned char *text = (const unsigned char *)r->text.at;
    bool fits = true;
    bool ends = true;
    if (r->kind == RULE_TOKEN) {
        fits = false;
    } else if (r->kind == RULE_STRING || r->kind == RULE_KEY) {
        t.state = (r->kind == RULE_KEY ? key_step : string_step)(r, &t, byte);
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
        add_thread(m, t);
    }
}

/* Gives a byte to the threads from `first` to the top, and stacks what they become. Returns whether
 * any took it. */
static bool step(matcher *m, int first, unsigned char byte) {
    int end = m->thread_count;
    m->turn++;
    m->reached_end = false;
    for (int i = first; i < end && spend(m); i++) {
        step_thread(m, m->threads[i], byte);
    }
    return m->thread_count > end || m->reached_end;
}

/* Spares trying every byte on every value of a long enum. */
static void find_next_bytes(const matcher *m, int first, bool may_come[BYTE_VALUES]) {
    memset(may_come, false, BYTE_VALUES);
    for (int i = first; i < m->thread_count; i++) {
        const rule_info *r = &m->grammar->rules[m->threads[i].rule];
        if (r->kind != RULE_LITERAL) {
            memset(may_come, true, BYTE_VALUES);
            return;
        }
        may_come[(unsigned char)r->text.at[m->threads[i].count]] = true;
    }
}

/* Allows those tokens among the nodes that the threads from `first` to the top can take. */
static void walk(matcher *m, const trie *t, int node, int end_node, int first) {
    int threads = m->thread_count;
    int frames = m->frame_count;
    if (node == end_node) {
        return;
    }
    bool may_come[BYTE_VALUES];
    find_next_bytes(m, first, may_come);
    for (; node < end_node; node = t->nodes[node].end) {
        const trie_node *n = &t->nodes[node];
        if (may_come[n->byte] && step(m, first, n->byte)) {
            for (int i = 0; i < n->count; i++) {
                mask_allow(m->mask, t->tokens[n->first + i].id);
            }
            walk(m, t, node + 1, n->end, threads);
        }
        m->thread_count = threads;
        m->frame_count = frames;
    }
}

static void allow_plain(matcher *m) {
    const vocabulary *v = m->vocabulary;
    int threads = m->thread_count;
    int32_t room = 0;
    for (int i = 0; i < threads; i++) {
        thread t = m->threads[i];
        const rule_info *r = &m->grammar->rules[t.rule];
        if (r->kind == RULE_UNTIL || (r->kind == RULE_KEY && t.state == UTF8_BETWEEN)) {
            room = UNBOUNDED;
        } else if (r->kind == RULE_STRING && t.state == UTF8_BETWEEN) {
            room = r->most - t.count > room ? r->most - t.count : room;
        } else {
            add_thread(m, t);
        }
    }
    if (room >= v->most_characters) {
        memcpy(m->mask, v->plain_mask, v->mask_words * sizeof *m->mask);
    } else {
        memset(m->mask, 0, v->mask_words * sizeof *m->mask);
        for (int i = 0; i < v->plain.token_count && room > 0; i++) {
            if (v->plain.tokens[i].characters <= room) {
                mask_allow(m->mask, v->plain.tokens[i].id);
            }
        }
        walk(m, &v->plain, 0, v->plain.node_count, threads);
    }
    m->thread_count = threads;
}

static void allow_markers(matcher *m) {
    for (int i = 0; i < m->thread_count; i++) {
        optional_number token = m->grammar->rules[m->threads[i].rule].token;
        /* A tokenizer may have more ids than its model. */
        if (token.is_set && token.value < m->vocabulary->size) {
            mask_allow(m->mask, token.value);
        }
    }
}

static bool may_end(const matcher *m) {
    bool found = m->reached_end;
    for (int i = 0; i < m->thread_count; i++) {
        const rule_info *r = &m->grammar->rules[m->threads[i].rule];
        found |= r->kind == RULE_UNTIL && !r->least;
    }
    return found;
}

bool matcher_mask(matcher *m, uint32_t *allowed) {
    const vocabulary *v = m->vocabulary;
    if (m->frame_count == 0) {
        add_frame(m, NOTHING, 0, 0);
        enter(m, m->grammar->root, 0);
    }
    bool reached_end = m->reached_end;
    if (!m->mask_stands) {
        allow_plain(m);
        walk(m, &v->others, 0, v->others.node_count, 0);
        allow_markers(m);
        m->mask_stands = true;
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

/* As step, for the threads that this token ends. */
static bool step_marker(matcher *m, int32_t token) {
    int end = m->thread_count;
    bool is_taken = false;
    m->turn++;
    for (int i = 0; i < end; i++) {
        optional_number awaited = m->grammar->rules[m->threads[i].rule].token;
        if (awaited.is_set && awaited.value == token) {
            m->reached_end &= is_taken;
            enter(m, NOTHING, m->threads[i].next);
            is_taken = true;
        }
    }
    return is_taken;
}

void matcher_take(matcher *m, int32_t token) {
    slice bytes = token_bytes(m->vocabulary->tokenizer, token);
    int before = m->thread_count;
    m->work = 0;
    bool is_marker = step_marker(m, token);
    int first = is_marker ? before : 0;
    for (size_t i = 0; i < bytes.length && !is_marker && !m->failure; i++) {
        int end = m->thread_count;
        /* Only an end of sequence can fail to fit, and no mask follows that. */
        step(m, first, (unsigned char)bytes.at[i]);
        first = end;
    }
    m->thread_count -= first;
    size_t size = (size_t)m->thread_count * sizeof *m->threads;
    m->mask_stands &=
        m->thread_count == before && memcmp(m->threads, m->threads + first, size) == 0;
    memmove(m->threads, m->threads + first, size);
}

matcher *matcher_new(const grammar *g, const vocabulary *v) {
    matcher *m = NEW(matcher, 1);
    *m = (matcher){.grammar = g, .vocabulary = v, .turn = 1, .mask = NEW(uint32_t, v->mask_words)};
    m->threads = grow(NULL, 0, &m->thread_capacity, sizeof *m->threads);
    return m;
}

void matcher_free(matcher *m) {
    if (m) {
        free(m->threads);
        free(m->frames);
        free(m->mask);
        free(m);
    }
}

const char *matcher_failure(const matcher *m) {
    return m ? m->failure : NULL;
}
