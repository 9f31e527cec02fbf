/* Stands in for the part of NCCL that Fata uses, over a channel of MPI's. */
#include <stdlib.h>
#include <string.h>

#include "base/mpi.h"

#define API __attribute__((visibility("default")))

enum { MOST_MESSAGES = 64, UINT8 = 1, INVALID_USAGE = 5 };

typedef struct {
    char text[128];
} unique_id;

typedef struct {
    peer_message messages[MOST_MESSAGES];
    int count;
    void *stream;
} group;

static const unique_id ID = {"emulated"};
static int channel;
static group open_group;

int emu_queue_call(void *stream, void (*call)(const void *), const void *argument, size_t bytes);

API int ncclGetUniqueId(unique_id *out) {
    *out = ID;
    return 0;
}

API int ncclCommInitRank(void **out, int count, unique_id id, int rank) {
    int own_rank, own_count;
    *out = &channel;
    bool right = mpi_join(&own_rank, &own_count, &channel, NULL) == FATA_OK && own_rank == rank &&
                 own_count == count && memcmp(&id, &ID, sizeof id) == 0;
    const char *failing = getenv("FATA_EMULATOR_NCCL_FAILS");
    right &= !(failing && *failing && strtol(failing, NULL, 10) == rank);
    return right ? 0 : INVALID_USAGE;
}

API int ncclCommAbort(void *communicator) {
    return communicator == &channel ? 0 : INVALID_USAGE;
}

API const char *ncclGetErrorString(int result) {
    return result ? "invalid usage" : "no error";
}

API int ncclGroupStart(void) {
    open_group.count = 0;
    return 0;
}

static int add(peer_message m, int type, const void *communicator, void *stream) {
    if (type != UINT8 || communicator != &channel || open_group.count == MOST_MESSAGES) {
        return INVALID_USAGE;
    }
    open_group.messages[open_group.count++] = m;
    open_group.stream = stream;
    return 0;
}

API int ncclSend(void *from, size_t count, int type, int peer, void *communicator, void *stream) {
    return add((peer_message){from, (int64_t)count, peer, .sends = true}, type, communicator,
               stream);
}

API int ncclRecv(void *to, size_t count, int type, int peer, void *communicator, void *stream) {
    return add((peer_message){to, (int64_t)count, peer, .sends = false}, type, communicator,
               stream);
}

static void exchange(const void *queued) {
    group g = *(const group *)queued;
    mpi_exchange(channel, g.messages, g.count, false, NULL);
}

API int ncclGroupEnd(void) {
    return emu_queue_call(open_group.stream, exchange, &open_group, sizeof open_group);
}
