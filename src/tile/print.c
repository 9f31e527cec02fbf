/* A tile program as text. Its nodes are those of its block graph. */
#include <inttypes.h>

#include "tile/tile.h"

const char *const tile_kind_names[TILE_KINDS] = {
    "loop", "end",   "stream", "load",  "map",   "convert", "carry",  "reduce",
    "mma",  "await", "weigh",  "scale", "scrub", "join",    "result", "store"};

static void print_axis(const tile_program *p, int index, strbuf *out) {
    static const char *const kinds[] = {"whole", "loop", "grid"};
    const tile_axis *axis = &p->schedule.axes[index];
    strbuf_printf(out, "  axis i%d < %" PRId64 " %s tile=%d", index, p->block->extents[index],
                  kinds[axis->kind], axis_size(axis));
    for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
        strbuf_printf(out, d->shift == IN_REGISTERS ? " r%d" : " t%d@%d", d->count, d->shift);
    }
    strbuf_puts(out, "\n");
}

static void print_op(const tile_program *p, tile_id id, int depth, strbuf *out) {
    const tile_op *op = tile_at(p, id);
    strbuf_printf(out, "%*st%d = %s", 2 * depth, "", id, tile_kind_names[op->kind]);
    FOR_EACH_INDEX(index, op->kind == TILE_LOOP ? index_bit(op->index) : op->indices) {
        strbuf_printf(out, " i%d", index);
    }
    if (op->kind == TILE_STREAM) {
        strbuf_printf(out, " by=%d slots=%d", op->ring.transport, op->ring.slots);
    }
    strbuf_printf(out, " v%d width=%d%s%s %s\n", op->node, op->width, op->lags ? " lags" : "",
                  op->bounds.limit || op->bounds.start ? " bounded" : "", op->atom ? op->atom->name : "");
}

void tile_print(const tile_program *p, strbuf *out) {
    strbuf_printf(out, "  threads=%d loaders=%d registers=%d shared_bytes=%d estimate_ns=%.0f\n",
                  p->schedule.threads, p->loaders, p->registers, p->shared_bytes, p->estimate_ns);
    for (int index = 0; index < p->block->index_count; index++) {
        if (p->schedule.axes[index].digit_count || p->schedule.axes[index].kind) {
            print_axis(p, index, out);
        }
    }
    int depth = 1;
    for (tile_id id = 1; id < p->ops.count; id++) {
        depth -= tile_at(p, id)->kind == TILE_END;
        print_op(p, id, depth, out);
        depth += tile_at(p, id)->kind == TILE_LOOP;
    }
}
