#include "backend/cuda/runtime/libraries/nccl.h"

#include <pthread.h>

#include "backend/cuda/runtime/libraries/loader.h"
#include "base/util.h"

enum { NCCL_MAJOR = 2, NCCL_BYTE = 1 };

typedef struct {
    char bytes[128];
} nccl_id;

// clang-format off
#define NCCL_CALLS(X)                                                              \
    X(int, id_new, "ncclGetUniqueId", nccl_id *)                                   \
    X(int, open, "ncclCommInitRank", void **, int, nccl_id, int)                   \
    X(int, abort, "ncclCommAbort", void *)                                         \
    X(int, group_begin, "ncclGroupStart", void)                                    \
    X(int, group_end, "ncclGroupEnd", void)                                        \
    X(int, send, "ncclSend", const void *, size_t, int, int, void *, void *)       \
    X(int, receive, "ncclRecv", void *, size_t, int, int, void *, void *)          \
    X(const char *, error_text, "ncclGetErrorString", int)
// clang-format on

#define NCCL_FIELD(result, field, symbol, ...) result (*(field))(__VA_ARGS__);
typedef struct {
    NCCL_CALLS(NCCL_FIELD)
} nccl_table;

static nccl_table nccl;
static const char *path;

static void load_once(void) {
#define NCCL_SYMBOL(result, field, symbol, ...) {symbol, offsetof(nccl_table, field)},
    static const library_symbol symbols[] = {NCCL_CALLS(NCCL_SYMBOL)};
    void *library = library_open_version("nccl", NCCL_MAJOR);
    if (library && !library_bind(library, symbols, COUNT_OF(symbols), &nccl)) {
        path = library_path(library);
    }
}

const char *nccl_find(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return path;
}

static fata_status check(int result, const char *doing, fata_error *err) {
    return result ? FAIL(err, FATA_DEVICE, "NCCL cannot %s: %s", doing, nccl.error_text(result))
                  : FATA_OK;
}

fata_status nccl_open(const peers *processes, void **communicator, fata_error *err) {
    struct {
        nccl_id id;
        int result;
    } made = {0};
    made.result = processes->rank == 0 ? nccl.id_new(&made.id) : 0;
    TRY(peers_broadcast(processes, 0, &made, sizeof made, err));
    TRY(check(made.result, "start", err));
    return check(nccl.open(communicator, MAX(processes->count, 1), made.id, processes->rank),
                 "join the ranks", err);
}

void nccl_close(void *communicator) {
    if (communicator) {
        nccl.abort(communicator);
    }
}

fata_status nccl_queue(void *communicator, const peer_message *messages, int count, void *stream,
                       fata_error *err) {
    static const char doing[] = "send to a rank";
    TRY(check(nccl.group_begin(), doing, err));
    int result = 0;
    for (const peer_message *m = messages; m < messages + count && !result; m++) {
        size_t bytes = (size_t)m->count;
        result = m->sends ? nccl.send(m->bytes, bytes, NCCL_BYTE, m->peer, communicator, stream)
                          : nccl.receive(m->bytes, bytes, NCCL_BYTE, m->peer, communicator, stream);
    }
    int ended = nccl.group_end();
    return check(result ? result : ended, doing, err);
}
