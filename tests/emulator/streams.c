/* A launch that only polls stays resident, with its stream's later work behind it. Time stays slow
 * while the host may yet queue what it polls for, and runs fast once the host waits in vain. With
 * one stream nothing can come, so work ends in the call that queues it. */
#include "streams.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/random.h"
#include "base/util.h"

enum {
    PARAM_ALIGNMENT = 128, /* That of CUtensorMap. */
    /* A call that only queues returns after so many, in case a polling loop looks like progress. */
    QUEUEING_ROUNDS = 20000,
    VAIN_QUERIES = 100,
    /* Of the host's clock: how long a stuck GPU waits for another thread to queue something. */
    GRACE_MS = 2000,
    PROCESS_GRACE_MS = 20000,
    NAP_NS = 1000000,
};

typedef struct entry {
    arena arena;
    work work;
    ticket ticket;
    bool held; /* By the seed, until the host waits and nothing else can go on. */
    bool started, ended;
    struct entry *next;
} entry;

pthread_mutex_t streams_lock = PTHREAD_MUTEX_INITIALIZER;

static struct {
    stream *first;
    ticket issued;
    int threads;
    /* Since the GPU last moved or got work. */
    int vain_queries;
    int64_t stuck_since_ns;
    uint64_t seen_moves;
} streams;

work work_copy(arena *a, work w) {
    const emu_kernel *kernel = w.launch.kernel;
    if (kernel) {
        void **params = ARENA_NEW(a, void *, kernel->param_count);
        for (int i = 0; i < kernel->param_count; i++) {
            char *room = arena_alloc(a, kernel->param_bytes[i] + PARAM_ALIGNMENT, 1);
            params[i] = memcpy(room + -(uintptr_t)room % PARAM_ALIGNMENT, w.launch.params[i],
                               kernel->param_bytes[i]);
        }
        w.launch.params = params;
    } else if (w.stages && w.bytes) {
        w.from = arena_copy(a, w.from, w.bytes);
    }
    return w;
}

/* ---- The queues */

static bool only_one_stream(void) {
    return !gpu.shared && (!streams.first || !streams.first->next);
}

stream *stream_open(int device) {
    stream **end = &streams.first;
    while (*end) {
        end = &(*end)->next;
    }
    *end = xcalloc(1, sizeof **end);
    (*end)->device = device;
    return *end;
}

static void free_closed(void) {
    for (stream **at = &streams.first; *at;) {
        stream *s = *at;
        if (s->closed && !s->first) {
            *at = s->next;
            free(s);
        } else {
            at = &s->next;
        }
    }
}

void stream_close(stream *s) {
    s->closed = true;
    free_closed();
}

void stream_push(stream *s, work w) {
    entry *e = xcalloc(1, sizeof *e);
    e->ticket = ++streams.issued;
    e->held = gpu.seed && !only_one_stream() && !s->first && random_bits(~gpu.seed, e->ticket) % 2;
    w.stages &= s->first || e->held; /* Otherwise it is read before the call returns. */
    e->work = work_copy(&e->arena, w);
    if (w.event) {
        w.event->record = e->ticket;
    }
    *(s->first ? &s->last->next : &s->first) = e;
    s->last = e;
    gpu.moves++;
}

static void pop(stream *s) {
    entry *e = s->first;
    s->first = e->next;
    arena_free(&e->arena);
    free(e);
}

ticket stream_last(const stream *s) {
    return s->first ? s->last->ticket : 0;
}

bool streams_done(ticket t) {
    for (const stream *s = streams.first; s; s = s->next) {
        for (const entry *e = s->first; e && e->ticket <= t; e = e->next) {
            if (e->ticket == t) {
                return false;
            }
        }
    }
    return true;
}

void streams_forget(const event *gone) {
    for (const stream *s = streams.first; s; s = s->next) {
        for (entry *e = s->first; e; e = e->next) {
            e->work.event = e->work.event == gone ? NULL : e->work.event;
        }
    }
}

void streams_note_thread(void) {
    static _Thread_local bool noted;
    streams.threads += !noted;
    noted = true;
}

/* ---- Running */

/* Returns whether the work is over. */
static bool perform(entry *e) {
    const work *w = &e->work;
    if (e->held || !streams_done(w->awaited)) {
        return false;
    }
    if (w->launch.kernel) {
        e->started = e->started || scheduler_start(&w->launch, &e->ended);
        return e->ended;
    }
    if (w->event && w->event->record == e->ticket) {
        w->event->at_ns = gpu.now_ns;
    } else if (w->call) {
        w->call(w->from);
    } else if (w->from) {
        memmove(w->to, w->from, w->bytes);
    } else if (w->bytes) {
        memset(w->to, w->fill, w->bytes);
    }
    return true;
}

/* Takes each stream as far as it goes in no time. A failure drops all work. */
static void dispatch(void) {
    for (bool again = true; again;) {
        again = false;
        for (stream *s = streams.first; s; s = s->next) {
            while (s->first && (gpu.failure[0] || perform(s->first))) {
                pop(s);
                again = true;
            }
        }
    }
    free_closed();
}

static int state(void) {
    return gpu.failure[0] ? CUDA_LAUNCH_FAILED : CUDA_OK;
}

int streams_advance(void) {
    do {
        dispatch();
    } while (scheduler_run(only_one_stream(), QUEUEING_ROUNDS));
    return state();
}

/* Lets go the newest work that is held, which is the order least like the host's. */
static bool release_one(void) {
    entry *newest = NULL;
    for (const stream *s = streams.first; s; s = s->next) {
        if (s->first && s->first->held && (!newest || s->first->ticket > newest->ticket)) {
            newest = s->first;
        }
    }
    if (newest) {
        newest->held = false;
    }
    return newest != NULL;
}

/* Runs at the normal pace. Returns false if `t` is not done and the GPU is stuck. */
static bool reach(ticket t) {
    while (!streams_done(t)) {
        dispatch();
        if (!streams_done(t) && !scheduler_run(false, INT64_MAX) && !release_one()) {
            return false;
        }
    }
    return true;
}

/* For a GPU that is stuck. */
static bool another_thread_may_help(void) {
    if (streams.seen_moves != gpu.moves) {
        streams.seen_moves = gpu.moves;
        streams.stuck_since_ns = clock_ns();
        streams.vain_queries = 0;
    }
    int grace_ms = gpu.shared ? PROCESS_GRACE_MS : streams.threads > 1 ? GRACE_MS : 0;
    return clock_ns() - streams.stuck_since_ns < grace_ms * 1000000LL;
}

int streams_wait(ticket t) {
    while (!reach(t)) {
        if (!another_thread_may_help()) {
            scheduler_run(true, INT64_MAX);
        }
        while (!streams_done(t) && streams.seen_moves == gpu.moves && !gpu.failure[0] &&
               another_thread_may_help()) {
            pthread_mutex_unlock(&streams_lock);
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
            pthread_mutex_lock(&streams_lock);
        }
    }
    return streams_advance();
}

int streams_query(ticket t) {
    if (!reach(t) && (another_thread_may_help() || streams.vain_queries++ < VAIN_QUERIES)) {
        return CUDA_NOT_READY;
    }
    return streams_wait(t);
}

int streams_drain(int device) {
    ticket newest = streams.issued;
    for (const stream *s = streams.first; s;) {
        if (s->first && s->first->ticket <= newest &&
            (device == ALL_DEVICES || device == s->device)) {
            streams_wait(s->first->ticket);
            s = streams.first; /* The list may have changed. */
        } else {
            s = s->next;
        }
    }
    return state();
}
