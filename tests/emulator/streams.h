/* The queues of work, and when the GPU runs. It runs only inside these calls, all of which need
 * streams_lock held. Those that wait may let go of it meanwhile. */
#ifndef FATA_EMULATOR_STREAMS_H
#define FATA_EMULATOR_STREAMS_H

#include <pthread.h>

#include "base/arena.h"
#include "gpu.h"

/* Names a piece of work that was queued. 0 names none, and counts as done. */
typedef uint64_t ticket;

typedef struct {
    int device;
    ticket record; /* The last one queued. */
    uint64_t at_ns;
} event;

/* One of a launch, a copy, a fill, a library's call, an event's record and a wait. */
typedef struct {
    launch launch;
    void *to;
    const void *from;
    size_t bytes;
    bool stages; /* `from` is read when the work is queued. */
    unsigned char fill;
    void (*call)(const void *from);
    event *event;
    ticket awaited;
} work;

typedef struct stream {
    int device;
    struct graph *capture;
    struct entry *first, *last;
    bool closed;
    struct stream *next;
} stream;

extern pthread_mutex_t streams_lock;

/* `w`, with its own copy of a launch's parameters and of staged bytes. */
work work_copy(arena *a, work w);

stream *stream_open(int device);
/* Its work still runs. */
void stream_close(stream *s);
void stream_push(stream *s, work w);
ticket stream_last(const stream *s);

/* These return a CUDA result. The first runs what can run without the host's help. */
int streams_advance(void);
int streams_query(ticket t);
int streams_wait(ticket t);
int streams_drain(int device); /* Or ALL_DEVICES. */

bool streams_done(ticket t);
void streams_forget(const event *e);
/* Says that the calling thread may queue work. */
void streams_note_thread(void);

#endif
