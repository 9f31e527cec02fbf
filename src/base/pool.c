#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/host.h"
#include "base/util.h"

enum {
    DEVICE_TURNS_BEFORE_YIELD = 2000,
    /* A wait for a thread yields sooner, since that thread may need this very core. A yield is
     * cheap when nothing else can run. */
    TURNS_BEFORE_YIELD = 250,
    /* Workers spin this long because jobs arrive microseconds apart during decoding. */
    TURNS_BEFORE_SLEEP = TURNS_BEFORE_YIELD + 2000,
    NAP_NS = 50000,
};

typedef struct thread_group thread_group;

typedef struct {
    thread_group *group;
    int worker;
    pthread_t thread;
} pool_thread;

/* A group of threads runs one job at a time. A shared pool has several, for concurrent callers. */
struct thread_group {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    atomic_uint jobs_posted;
    atomic_int running;
    void (*job)(void *user, int worker); /* NULL tells the threads to end. */
    void *user;
    pool_thread *threads;
    int thread_count;
    bool is_taken; /* This and `next` are under the registry's lock. */
    thread_group *next;
};

struct pool {
    int workers, most_groups;
    bool is_shared;
    /* The rest is under the registry's lock. Tickets keep one caller from starving the others. */
    int users;
    thread_group *groups;
    unsigned tickets, served;
    pthread_cond_t changed;
    pool *next;
};

static struct {
    pthread_mutex_t lock;
    pool *pools;
} registry = {.lock = PTHREAD_MUTEX_INITIALIZER};

int pool_core_count(void) {
    int cores = host_cores();
    int quota = host_cpu_quota();
    return MIN(cores, quota);
}

static void spin(bool yields) {
    if (yields) {
        sched_yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

void pool_spin(int64_t *turns) {
    spin(++*turns > DEVICE_TURNS_BEFORE_YIELD);
}

/* A long wait sleeps. A thread that only yields keeps its core busy, so the scheduler would not
 * move a preempted worker onto it. */
void pool_pause(int64_t *turns) {
    if (++*turns <= TURNS_BEFORE_SLEEP) {
        spin(*turns > TURNS_BEFORE_YIELD);
    } else {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

static void *serve(void *argument) {
    const pool_thread *self = argument;
    thread_group *t = self->group;
    for (unsigned seen = 0;; seen++) {
        for (int64_t turns = 0; t->jobs_posted == seen && turns < TURNS_BEFORE_SLEEP;) {
            pool_pause(&turns);
        }
        pthread_mutex_lock(&t->lock);
        while (t->jobs_posted == seen) {
            pthread_cond_wait(&t->posted, &t->lock);
        }
        pthread_mutex_unlock(&t->lock);
        if (!t->job) {
            return NULL;
        }
        t->job(t->user, self->worker);
        t->running--;
    }
}

static void post(thread_group *t, void (*job)(void *user, int worker), void *user) {
    pthread_mutex_lock(&t->lock);
    t->job = job;
    t->user = user;
    t->running = t->thread_count;
    t->jobs_posted++;
    pthread_cond_broadcast(&t->posted);
    pthread_mutex_unlock(&t->lock);
}

static void stop_group(thread_group *t) {
    post(t, NULL, NULL);
    for (int i = 0; i < t->thread_count; i++) {
        pthread_join(t->threads[i].thread, NULL);
    }
    pthread_cond_destroy(&t->posted);
    pthread_mutex_destroy(&t->lock);
}

static void free_groups(thread_group *t, bool has_threads) {
    while (t) {
        thread_group *next = t->next;
        if (has_threads) {
            stop_group(t);
        }
        free(t->threads);
        free(t);
        t = next;
    }
}

static fata_status add_group(pool *p, fata_error *err) {
    thread_group *t = xcalloc(1, sizeof *t);
    pthread_mutex_init(&t->lock, NULL);
    pthread_cond_init(&t->posted, NULL);
    t->threads = xcalloc((size_t)p->workers, sizeof *t->threads);
    for (; t->thread_count < p->workers - 1; t->thread_count++) {
        pool_thread *m = &t->threads[t->thread_count];
        *m = (pool_thread){.group = t, .worker = t->thread_count + 1};
        int cause = pthread_create(&m->thread, NULL, serve, m);
        if (cause) {
            free_groups(t, true);
            return FAIL(err, FATA_NO_MEMORY, "cannot start %d threads: %s", p->workers,
                        strerror(cause));
        }
    }
    t->next = p->groups;
    p->groups = t;
    return FATA_OK;
}

static void lock_registry(void) {
    pthread_mutex_lock(&registry.lock);
}

static void unlock_registry(void) {
    pthread_mutex_unlock(&registry.lock);
}

/* The child of a fork has only the thread that forked. A pool's first job there starts new ones. */
static void forget_threads(void) {
    for (pool *p = registry.pools; p; p = p->next) {
        free_groups(p->groups, false);
        p->groups = NULL;
        p->served = p->tickets;
        pthread_cond_init(&p->changed, NULL);
    }
    unlock_registry();
}

static void watch_forks(void) {
    pthread_atfork(lock_registry, unlock_registry, forget_threads);
}

static fata_status open_pool(int workers, bool is_shared, pool **out, fata_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    int most_groups = is_shared ? pool_core_count() / workers : 1;
    lock_registry();
    pool *p = is_shared ? registry.pools : NULL;
    while (p && !(p->is_shared && p->workers == workers)) {
        p = p->next;
    }
    if (!p) {
        p = xcalloc(1, sizeof *p);
        *p = (pool){workers, most_groups, is_shared, .next = registry.pools};
        pthread_cond_init(&p->changed, NULL);
        registry.pools = p;
    }
    p->users++;
    fata_status status = p->groups ? FATA_OK : add_group(p, err);
    unlock_registry();
    if (status != FATA_OK) {
        pool_free(p);
        return status;
    }
    *out = p;
    return FATA_OK;
}

fata_status pool_new(int workers, pool **out, fata_error *err) {
    return open_pool(workers, false, out, err);
}

fata_status pool_share(int workers, pool **out, fata_error *err) {
    return open_pool(workers, true, out, err);
}

void pool_free(pool *p) {
    lock_registry();
    bool is_last = p && --p->users == 0;
    for (pool **link = &registry.pools; is_last && *link; link = &(*link)->next) {
        if (*link == p) {
            *link = p->next;
            break;
        }
    }
    unlock_registry();
    if (is_last) {
        free_groups(p->groups, true);
        pthread_cond_destroy(&p->changed);
        free(p);
    }
}

/* Finds or starts an idle group. Returns NULL if the caller must wait for one. */
static thread_group *idle_group(pool *p) {
    int count = 0;
    for (thread_group *t = p->groups; t; t = t->next, count++) {
        if (!t->is_taken) {
            return t;
        }
    }
    if (count < MAX(p->most_groups, 1) && add_group(p, NULL) == FATA_OK) {
        return p->groups;
    }
    if (!count) {
        /* The child of a fork could not start any thread. That is treated like running out of
         * memory for bookkeeping. */
        abort();
    }
    return NULL;
}

static thread_group *take_group(pool *p) {
    lock_registry();
    unsigned ticket = p->tickets++;
    thread_group *t;
    while (ticket != p->served || !(t = idle_group(p))) {
        pthread_cond_wait(&p->changed, &registry.lock);
    }
    t->is_taken = true;
    p->served++;
    pthread_cond_broadcast(&p->changed);
    unlock_registry();
    return t;
}

void pool_run(pool *p, void (*job)(void *user, int worker), void *user) {
    if (p->workers == 1) {
        job(user, 0);
        return;
    }
    thread_group *t = take_group(p);
    post(t, job, user);
    job(user, 0);
    for (int64_t turns = 0; t->running > 0;) {
        pool_pause(&turns);
    }
    lock_registry();
    t->is_taken = false;
    pthread_cond_broadcast(&p->changed);
    unlock_registry();
}

typedef struct {
    atomic_int next;
    int count;
    void (*job)(void *user, int item);
    void *user;
} item_queue;

static void take_items(void *user, int worker) {
    item_queue *queue = user;
    (void)worker;
    for (int item = queue->next++; item < queue->count; item = queue->next++) {
        queue->job(queue->user, item);
    }
}

void pool_each(pool *p, int count, void (*job)(void *user, int item), void *user) {
    pool_run(p, take_items, &(item_queue){0, count, job, user});
}
