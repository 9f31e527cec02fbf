#include "base/peers.h"

#include <string.h>
#include <unistd.h>

#include "base/util.h"

enum { HOST_NAME_BYTES = 256 };

fata_status peers_open(peers *out, fata_error *err) {
    char own[HOST_NAME_BYTES] = {0};
    char hosts[FATA_MAX_RANKS][HOST_NAME_BYTES];
    *out = (peers){0};
    TRY(mpi_join(&out->rank, &out->count, &out->channel, err));
    gethostname(own, sizeof own - 1);
    TRY(peers_gather(out, own, sizeof own, hosts, err));
    for (int rank = 0; rank < out->count; rank++) {
        out->neighbours |= (unsigned)(strcmp(hosts[rank], own) == 0) << rank;
    }
    return FATA_OK;
}

fata_status peers_gather(const peers *p, const void *own, int64_t bytes, void *all,
                         fata_error *err) {
    peer_message messages[2 * FATA_MAX_RANKS];
    int count = 0;
    memcpy((char *)all + p->rank * bytes, own, (size_t)bytes);
    for (int peer = 0; peer < p->count; peer++) {
        if (peer != p->rank) {
            messages[count++] =
                (peer_message){(char *)all + peer * bytes, bytes, peer, .sends = false};
            messages[count++] = (peer_message){(void *)own, bytes, peer, .sends = true};
        }
    }
    return count ? mpi_exchange(p->channel, messages, count, false, err) : FATA_OK;
}

static fata_status spread(const peers *p, int root, void *data, int64_t bytes, bool untimed,
                          fata_error *err) {
    peer_message messages[FATA_MAX_RANKS];
    int count = 0;
    for (int peer = 0; peer < p->count; peer++) {
        if (peer != p->rank && (peer == root || p->rank == root)) {
            messages[count++] = (peer_message){data, bytes, peer, .sends = p->rank == root};
        }
    }
    return count ? mpi_exchange(p->channel, messages, count, untimed, err) : FATA_OK;
}

fata_status peers_broadcast(const peers *p, int root, void *data, int64_t bytes, fata_error *err) {
    return spread(p, root, data, bytes, false, err);
}

fata_status peers_listen(const peers *p, void *data, int64_t bytes, fata_error *err) {
    return spread(p, 0, data, bytes, p->rank > 0, err);
}

fata_status peers_least(const peers *p, int64_t *value, fata_error *err) {
    int64_t all[FATA_MAX_RANKS];
    TRY(peers_gather(p, value, sizeof *value, all, err));
    for (int rank = 0; rank < p->count; rank++) {
        *value = MIN(*value, all[rank]);
    }
    return FATA_OK;
}

fata_status peers_all(const peers *p, bool *flag, fata_error *err) {
    int64_t least = *flag;
    TRY(peers_least(p, &least, err));
    *flag = least != 0;
    return FATA_OK;
}

fata_status peers_agree(const peers *p, uint64_t digest, const char *subject, fata_error *err) {
    uint64_t all[FATA_MAX_RANKS];
    TRY(peers_gather(p, &digest, sizeof digest, all, err));
    for (int rank = 1; rank < p->count; rank++) {
        if (all[rank] != all[0]) {
            return peers_settle(
                p, FAIL(err, FATA_INVALID, "ranks 0 and %d differ in %s", rank, subject));
        }
    }
    return FATA_OK;
}

fata_status peers_settle(const peers *p, fata_status status) {
    if (p->count && status != FATA_OK) {
        mpi_abandon();
    }
    return status;
}
