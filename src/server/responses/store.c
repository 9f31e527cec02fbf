#include "server/responses/store.h"

#include <pthread.h>
#include <sys/queue.h>

#include "app/memory.h"

typedef struct entry {
    TAILQ_ENTRY(entry) link;
    strview id, client, parts[STORED_PARTS]; /* These point into `bytes`. */
    size_t length;
    char bytes[];
} entry;

struct response_store {
    pthread_mutex_t lock;
    TAILQ_HEAD(entry_list, entry) entries; /* The most recently used comes first. */
    size_t count, bytes;
};

response_store *store_new(void) {
    response_store *store = NEW(response_store, 1);
    pthread_mutex_init(&store->lock, NULL);
    TAILQ_INIT(&store->entries);
    return store;
}

static void drop(response_store *store, entry *e) {
    TAILQ_REMOVE(&store->entries, e, link);
    store->count--;
    store->bytes -= e->length;
    free(e);
}

void store_free(response_store *store) {
    for (entry *e = TAILQ_FIRST(&store->entries), *next; e; e = next) {
        next = TAILQ_NEXT(e, link);
        free(e);
    }
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static strview copy_into(entry *e, strview text) {
    strview copy = {memcpy(e->bytes + e->length, text.at, text.length), text.length};
    e->length += text.length;
    return copy;
}

void store_add(response_store *store, strview client, const char *id,
               const strview parts[STORED_PARTS]) {
    size_t length = strlen(id) + client.length;
    for (int i = 0; i < STORED_PARTS; i++) {
        length += parts[i].length;
    }
    entry *e = must(calloc(1, sizeof *e + length));
    e->id = copy_into(e, strview_of(id));
    e->client = copy_into(e, client);
    for (int i = 0; i < STORED_PARTS; i++) {
        e->parts[i] = copy_into(e, parts[i]);
    }
    pthread_mutex_lock(&store->lock);
    TAILQ_INSERT_HEAD(&store->entries, e, link);
    store->count++;
    store->bytes += length;
    for (entry *oldest = TAILQ_LAST(&store->entries, entry_list), *newer;
         store->count > STORE_MAX_RESPONSES || store->bytes > (size_t)STORE_MAX_MB << 20;
         oldest = newer) {
        newer = TAILQ_PREV(oldest, entry_list, link);
        drop(store, oldest);
    }
    pthread_mutex_unlock(&store->lock);
}

static entry *find(response_store *store, strview client, const char *id) {
    strview wanted = strview_of(id);
    entry *e = TAILQ_FIRST(&store->entries);
    while (e && !(strview_equals(e->id, wanted) && strview_equals(e->client, client))) {
        e = TAILQ_NEXT(e, link);
    }
    return e;
}

bool store_find(response_store *store, strview client, const char *id, stored_part part,
                buffer *out) {
    pthread_mutex_lock(&store->lock);
    entry *e = find(store, client, id);
    if (e) {
        buffer_add(out, e->parts[part]);
        TAILQ_REMOVE(&store->entries, e, link);
        TAILQ_INSERT_HEAD(&store->entries, e, link);
    }
    pthread_mutex_unlock(&store->lock);
    return e != NULL;
}

void store_delete(response_store *store, strview client, const char *id) {
    pthread_mutex_lock(&store->lock);
    entry *e = find(store, client, id);
    if (e) {
        drop(store, e);
    }
    pthread_mutex_unlock(&store->lock);
}
