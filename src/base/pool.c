#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/util.h"

enum {
    DEVICE_TURNS_BEFORE_YIELD = 2000,
    /* The awaited thread may need this very core, and with none to run a yield is soon back. */
    TURNS_BEFORE_YIELD = 250,
    /* Jobs follow each other within microseconds while text is generated. */
    TURNS_BEFORE_SLEEP = TURNS_BEFORE_YIELD + 2000,
    NAP_NS = 50000,
};

typedef struct {
    pool *pool;
    int worker;
    pthread_t thread;
} member;

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    atomic_uint jobs_posted;
    atomic_int running;
    void (*job)(void *user, int worker); /* NULL tells the threads to end. */
    void *user;
    member *members;
    int member_count;
};

static int allowed_processors(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

bool pool_has_every_core(void) {
    return allowed_processors() >= sysconf(_SC_NPROCESSORS_ONLN);
}

int pool_core_count(void) {
    int count = allowed_processors();
    FILE *smt = fopen("/sys/devices/system/cpu/smt/active", "re");
    if (smt) {
        count = fgetc(smt) == '1' ? count / 2 : count;
        fclose(smt);
    }
    return MAX(count, 1);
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

/* A yield keeps this core busy, so the system does not move a thread that has lost its own here. */
void pool_pause(int64_t *turns) {
    if (++*turns <= TURNS_BEFORE_SLEEP) {
        spin(*turns > TURNS_BEFORE_YIELD);
    } else {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

static void *serve(void *argument) {
    const member *self = argument;
    pool *p = self->pool;
    for (unsigned seen = 0;; seen++) {
        for (int64_t turns = 0; p->jobs_posted == seen && turns < TURNS_BEFORE_SLEEP;) {
            pool_pause(&turns);
        }
        pthread_mutex_lock(&p->lock);
        while (p->jobs_posted == seen) {
            pthread_cond_wait(&p->posted, &p->lock);
        }
        pthread_mutex_unlock(&p->lock);
        if (!p->job) {
            return NULL;
        }
        p->job(p->user, self->worker);
        p->running--;
    }
}

static void post(pool *p, void (*job)(void *user, int worker), void *user) {
    pthread_mutex_lock(&p->lock);
    p->job = job;
    p->user = user;
    p->running = p->member_count;
    p->jobs_posted++;
    pthread_cond_broadcast(&p->posted);
    pthread_mutex_unlock(&p->lock);
}

fata_status pool_new(int workers, pool **out, fata_error *err) {
    pool *p = xcalloc(1, sizeof *p);
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->posted, NULL);
    p->members = xcalloc((size_t)workers, sizeof *p->members);
    for (; p->member_count < workers - 1; p->member_count++) {
        member *m = &p->members[p->member_count];
        *m = (member){.pool = p, .worker = p->member_count + 1};
        int cause = pthread_create(&m->thread, NULL, serve, m);
        if (cause) {
            pool_free(p);
            return FAIL(err, FATA_NO_MEMORY, "cannot start %d threads: %s", workers,
                        strerror(cause));
        }
    }
    *out = p;
    return FATA_OK;
}

void pool_free(pool *p) {
    if (!p) {
        return;
    }
    post(p, NULL, NULL);
    for (int i = 0; i < p->member_count; i++) {
        pthread_join(p->members[i].thread, NULL);
    }
    pthread_cond_destroy(&p->posted);
    pthread_mutex_destroy(&p->lock);
    free(p->members);
    free(p);
}

void pool_run(pool *p, void (*job)(void *user, int worker), void *user) {
    post(p, job, user);
    job(user, 0);
    for (int64_t turns = 0; p->running > 0;) {
        pool_pause(&turns);
    }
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
