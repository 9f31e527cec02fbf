/* What the files of CUDA's driver interface share. The functions need streams_lock held. */
#ifndef FATA_EMULATOR_DRIVER_H
#define FATA_EMULATOR_DRIVER_H

#include "streams.h"

enum { DEFAULT_SHARED_BYTES = 48 * 1024 };

int current_device(void);
int context_state(void);
/* Adds to the stream's capture, if it has one. `s` may name a default stream. */
int queue(stream *s, work w);

static inline int unlock(int result) {
    pthread_mutex_unlock(&streams_lock);
    return result;
}

/* The result of `call`, which is made under the lock and only in a working context. */
#define IN_CONTEXT(call) \
    (pthread_mutex_lock(&streams_lock), unlock(context_state() ? context_state() : (call)))

#endif
