#include "base/mpi.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/pool.h"
#include "base/shared_library.h"
#include "base/util.h"

enum {
    HEARTBEAT_MS = 100,
    SILENCE_S = 10,
    /* This is long because another rank may be loading weights or compiling. */
    TIMEOUT_S = 600,
    /* An untimed wait polls less often once it has lasted this long. */
    IDLE_NS = 100000000,
    IDLE_NAP_NS = 500000,
    HEARTBEAT_CHANNEL = 0,
    THREAD_MULTIPLE = 3,
};

/* Open MPI's handles are the addresses of its objects. */
// clang-format off
#define MPI_CALLS(X)                                                                   \
    X(started, "MPI_Initialized", int *)                                               \
    X(start, "MPI_Init_thread", int *, char ***, int, int *)                           \
    X(thread_level, "MPI_Query_thread", int *)                                         \
    X(finish, "MPI_Finalize", void)                                                    \
    X(rank, "MPI_Comm_rank", void *, int *)                                            \
    X(size, "MPI_Comm_size", void *, int *)                                            \
    X(duplicate, "MPI_Comm_idup", void *, void **, void **)                            \
    X(set_handler, "MPI_Comm_set_errhandler", void *, void *)                          \
    X(key_new, "MPI_Comm_create_keyval", void *, int (*)(void *, int, void *, void *), \
      int *, void *)                                                                   \
    X(key_set, "MPI_Comm_set_attr", void *, int, void *)                               \
    X(send, "MPI_Isend", const void *, int, void *, int, int, void *, void **)         \
    X(receive, "MPI_Irecv", void *, int, void *, int, int, void *, void **)            \
    X(test, "MPI_Test", void **, int *, void *)                                        \
    X(cancel, "MPI_Cancel", void **)
#define MPI_OBJECTS(X)                                                                 \
    X(world, "ompi_mpi_comm_world", 0)                                                 \
    X(self, "ompi_mpi_comm_self", 0)                                                   \
    X(byte, "ompi_mpi_byte", 0)                                                        \
    X(errors_return, "ompi_mpi_errors_return", 0)                                      \
    X(no_copy, "OMPI_C_MPI_COMM_NULL_COPY_FN", 0)
// clang-format on

#define CALL_FIELD(field, symbol, ...) int (*(field))(__VA_ARGS__);
#define OBJECT_FIELD(field, ...) void *field;
typedef struct {
    MPI_CALLS(CALL_FIELD)
    MPI_OBJECTS(OBJECT_FIELD)
} mpi_table;

static mpi_table mpi;

/* A process has only one MPI job. All fields but the atomics are written once, at the start. */
static struct {
    fata_status status;
    fata_error problem;
    void *communicator; /* A duplicate, so that Fata's messages never match the caller's. */
    int rank, count;
    pid_t process;
    pthread_t heartbeat_thread;
    atomic_bool beats, abandoned;
    atomic_int channels;
    /* Silence is counted in this rank's own heartbeats and not by the clock, so that suspending the
     * whole job does not look like a lost rank. */
    atomic_int missed[FATA_MAX_RANKS];
    atomic_bool has_left[FATA_MAX_RANKS];
} job;

static bool is_complete(void **request) {
    int over = !*request;
    if (!over && mpi.test(request, &over, NULL) == 0 && over) {
        *request = NULL;
    }
    return over;
}

/* A heartbeat is one byte, which says whether it is the rank's last. */
static void send_heartbeat(int peer, bool is_last, void **request) {
    static const char bytes[] = {0, 1};
    mpi.send(&bytes[is_last], 1, mpi.byte, peer, HEARTBEAT_CHANNEL, job.communicator, request);
}

static void *run_heartbeat(void *unused) {
    static char heard[FATA_MAX_RANKS]; /* MPI may write it after this thread has ended. */
    void *sent[FATA_MAX_RANKS] = {0};
    void *awaited[FATA_MAX_RANKS] = {0};
    while (job.beats && !job.abandoned) {
        for (int peer = 0; peer < job.count; peer++) {
            if (!job.has_left[peer] && is_complete(&sent[peer])) {
                send_heartbeat(peer, false, &sent[peer]);
            }
            job.missed[peer]++;
            for (int result = 0; !result && is_complete(&awaited[peer]);) {
                job.missed[peer] = 0;
                job.has_left[peer] = heard[peer];
                result = mpi.receive(&heard[peer], 1, mpi.byte, peer, HEARTBEAT_CHANNEL,
                                     job.communicator, &awaited[peer]);
            }
        }
        nanosleep(&(struct timespec){.tv_nsec = HEARTBEAT_MS * 1000000L}, NULL);
    }
    for (int peer = 0; peer < job.count && !job.abandoned; peer++) {
        if (awaited[peer]) {
            mpi.cancel(&awaited[peer]);
        }
        send_heartbeat(peer, true, &sent[peer]);
    }
    return unused;
}

static bool is_silent(int peer) {
    return job.missed[peer] > SILENCE_S * 1000 / HEARTBEAT_MS;
}

/* The delete callback of an attribute of MPI_COMM_SELF. MPI_Finalize runs it first, whether Fata or
 * the application finalizes. */
static int stop_heartbeat(void *communicator, int key, void *value, void *user) {
    (void)communicator, (void)key, (void)value, (void)user;
    if (atomic_exchange(&job.beats, false)) {
        pthread_join(job.heartbeat_thread, NULL);
    }
    job.abandoned = true;
    return 0;
}

static fata_status start_heartbeat(fata_error *err) {
    int key;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    job.beats = true;
    bool started = pthread_create(&job.heartbeat_thread, NULL, run_heartbeat, NULL) == 0;
    job.beats = started;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!started) {
        return FAIL(err, FATA_NO_MEMORY, "cannot start a thread for MPI");
    }
    mpi.key_new(mpi.no_copy, stop_heartbeat, &key, NULL);
    mpi.key_set(mpi.self, key, NULL);
    return FATA_OK;
}

/* MPI_Finalize waits for all ranks, so it is skipped if one is lost. mpirun then ends the rest. */
static void finish(void) {
    bool all_will = job.process == getpid() && !job.abandoned;
    for (int peer = 0; peer < job.count; peer++) {
        all_will &= job.has_left[peer] || !is_silent(peer);
    }
    if (all_will) {
        mpi.finish();
    }
}

static fata_status load(fata_error *err) {
#define MPI_SYMBOL(field, symbol, ...) {symbol, offsetof(mpi_table, field)},
    static const library_symbol symbols[] = {MPI_CALLS(MPI_SYMBOL) MPI_OBJECTS(MPI_SYMBOL)};
    if (!getenv("OMPI_COMM_WORLD_SIZE")) {
        return FAIL(err, FATA_INVALID,
                    "each rank is to be a process, but Open MPI's mpirun did not start this one");
    }
    /* Open MPI's plug-ins need its symbols to be global. */
    void *library = dlopen("libmpi.so.40", RTLD_LAZY | RTLD_GLOBAL);
    if (!library || library_bind(library, symbols, COUNT_OF(symbols), &mpi)) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "cannot load Open MPI 3 or newer (%s); put its folder in LD_LIBRARY_PATH",
                    dlerror());
    }
    return FATA_OK;
}

static fata_status start(fata_error *err) {
    int started = 0;
    int level = 0;
    TRY(load(err));
    mpi.started(&started);
    if (!started && mpi.start(NULL, NULL, THREAD_MULTIPLE, &level) == 0) {
        job.process = getpid();
        atexit(finish);
    }
    if (mpi.thread_level(&level) != 0 || level < THREAD_MULTIPLE) {
        return FAIL(err, FATA_UNSUPPORTED, "MPI was started without MPI_THREAD_MULTIPLE");
    }
    int count = 0;
    mpi.rank(mpi.world, &job.rank);
    mpi.size(mpi.world, &count);
    if (count > FATA_MAX_RANKS) {
        return FAIL(err, FATA_UNSUPPORTED, "mpirun started %d ranks, expected at most %d", count,
                    FATA_MAX_RANKS);
    }
    job.count = count;
    void *request;
    mpi.duplicate(mpi.world, &job.communicator, &request);
    for (int64_t begin_ns = clock_ns(), turns = 0; !is_complete(&request); pool_pause(&turns)) {
        TRY(mpi_check(begin_ns, err));
    }
    mpi.set_handler(job.communicator, mpi.errors_return);
    return start_heartbeat(err);
}

static void start_once(void) {
    job.status = start(&job.problem);
}

static fata_status check_usable(fata_error *err) {
    return job.abandoned
               ? FAIL(err, FATA_DEVICE, "the ranks have parted after a failure; start them again")
               : FATA_OK;
}

fata_status mpi_join(int *rank, int *count, int *channel, fata_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    if (job.status != FATA_OK) {
        return FAIL(err, job.status, "%s", job.problem.message);
    }
    *rank = job.rank;
    *count = job.count;
    *channel = ++job.channels;
    return check_usable(err);
}

void mpi_abandon(void) {
    job.abandoned = true;
}

fata_status mpi_check(int64_t waiting_since_ns, fata_error *err) {
    for (int peer = 0; peer < job.count; peer++) {
        if (is_silent(peer)) {
            mpi_abandon();
            return FAIL(err, FATA_DEVICE, "rank %d has %s: it was silent for %d s", peer,
                        job.has_left[peer] ? "exited" : "failed or stalled", SILENCE_S);
        }
    }
    if (clock_ns() - waiting_since_ns > TIMEOUT_S * 1000000000LL) {
        mpi_abandon();
        return FAIL(err, FATA_DEVICE, "rank %d has waited %d s for the others", job.rank,
                    TIMEOUT_S);
    }
    return check_usable(err);
}

static fata_status check_result(int result, const peer_message *m, fata_error *err) {
    if (result != 0) {
        mpi_abandon();
        return FAIL(err, FATA_DEVICE, "cannot reach rank %d (MPI error %d)", m->peer, result);
    }
    return FATA_OK;
}

static fata_status await(peer_message *m, bool untimed, fata_error *err) {
    int64_t begin_ns = clock_ns();
    for (int64_t turns = 0;; pool_pause(&turns)) {
        int over = 0;
        TRY(check_result(mpi.test(&m->request, &over, NULL), m, err));
        if (over) {
            return FATA_OK;
        }
        TRY(mpi_check(untimed ? clock_ns() : begin_ns, err));
        if (untimed && clock_ns() - begin_ns > IDLE_NS) {
            nanosleep(&(struct timespec){.tv_nsec = IDLE_NAP_NS}, NULL);
        }
    }
}

fata_status mpi_exchange(int channel, peer_message *messages, int count, bool untimed,
                         fata_error *err) {
    TRY(check_usable(err));
    for (peer_message *m = messages; m < messages + count; m++) {
        int result = m->sends ? mpi.send(m->bytes, (int)m->count, mpi.byte, m->peer, channel,
                                         job.communicator, &m->request)
                              : mpi.receive(m->bytes, (int)m->count, mpi.byte, m->peer, channel,
                                            job.communicator, &m->request);
        TRY(check_result(result, m, err));
    }
    for (peer_message *m = messages; m < messages + count; m++) {
        TRY(await(m, untimed, err));
    }
    return FATA_OK;
}

fata_status mpi_run_watched(void *(*work)(void *user), void *user, fata_error *err) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, user) != 0) {
        return FAIL(err, FATA_NO_MEMORY, "cannot start a thread");
    }
    for (int64_t begin_ns = clock_ns(), turns = 0; pthread_tryjoin_np(thread, NULL) != 0;
         pool_pause(&turns)) {
        fata_status status = mpi_check(begin_ns, err);
        if (status != FATA_OK) {
            pthread_detach(thread);
            return status;
        }
    }
    return FATA_OK;
}
