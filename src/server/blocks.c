#include "server/blocks.h"

#include "app/memory.h"

typedef struct {
    block_list *list;
    response *resp;
    const block_writer *writer;
    FILE *out;
} taker;

static void end_block(const taker *t, bool is_cut) {
    block *b = t->list->last;
    if (b && !b->has_ended) {
        b->has_ended = true;
        b->is_cut = is_cut;
        if (t->writer) {
            t->writer->end(t->out, t->resp, b);
        }
    }
}

static void start_block(const taker *t, const reply_event *e) {
    end_block(t, false);
    block_list *list = t->list;
    block *b = NEW(block, 1);
    *b = (block){.kind = e->kind, .index = list->last ? list->last->index + 1 : 0};
    if (e->kind == FATA_EVENT_CALL) {
        b->name = must(strdup(e->text.at));
        memcpy(b->id, e->id, ID_BYTES);
    }
    *(list->last ? &list->last->next : &list->first) = b;
    list->last = b;
    if (t->writer) {
        t->writer->start(t->out, t->resp, b);
    }
}

static void take_event(const taker *t, const reply_event *e) {
    block *last = t->list->last;
    if (e->kind == FATA_EVENT_CALL_END || e->kind == FATA_EVENT_CALL_BROKEN) {
        end_block(t, e->kind == FATA_EVENT_CALL_BROKEN);
    } else if (e->kind == FATA_EVENT_CALL) {
        start_block(t, e);
    } else {
        if (!last || (e->kind != last->kind && e->kind != FATA_EVENT_ARGUMENTS)) {
            start_block(t, e);
        }
        buffer_add(&t->list->last->text, e->text);
        if (t->writer) {
            t->writer->delta(t->out, t->resp, t->list->last, e->text);
        }
    }
}

void blocks_take(block_list *list, response *resp, const block_writer *writer, FILE *out) {
    taker t = {list, resp, writer, out};
    const choice *c = &resp->choices[0];
    for (int i = 0; i < c->parser.events.count; i++) {
        take_event(&t, &c->parser.events.at[i]);
    }
    /* Clients take the first block without looking whether there is one. */
    if (c->has_ended && !list->first) {
        start_block(&t, &(reply_event){.kind = FATA_EVENT_CONTENT});
    }
    if (c->has_ended) {
        end_block(&t, c->hit_token_limit);
    }
}

void blocks_free(block_list *list) {
    for (block *b = list->first, *next; b; b = next) {
        next = b->next;
        buffer_close(&b->text);
        free(b->name);
        free(b);
    }
}
