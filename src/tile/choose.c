#include "tile/choose.h"

#include <assert.h>
#include <math.h>

#include "base/random.h"
#include "tile/lower.h"
#include "tile/normalize.h"

static uint64_t mix(uint64_t hash, int64_t value) {
    return random_bits(hash, (unsigned long long)value);
}

static uint64_t hash_schedule(const tile_source *source, const tile_schedule *s) {
    uint64_t hash = mix(mix(mix(0, s->threads), s->rows), s->atom_warps * 2 + s->overlaps);
    for (int i = 0; i < source->block->index_count; i++) {
        const tile_axis *axis = &s->axes[i];
        hash = mix(mix(hash, source->block->extents[i]), axis->kind);
        for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
            hash = mix(mix(hash, d->count), d->shift);
        }
    }
    return hash;
}

/* The least lot wins. A family is drawn first, so that one with few members gets its turn. */
static uint64_t draw_lot(int draw, const block_graph *b, const tile_schedule *s, uint64_t hash) {
    uint64_t own = mix(mix((uint64_t)draw, b->params.count), b->stores.at[0].value);
    uint64_t family = mix(mix(own, s->rows), s->atom_warps * 2 + s->overlaps);
    return family << 32 | mix(hash, (int64_t)own) >> 32;
}

void chooser_offer(chooser *c, const tile_source *source, const tile_schedule *schedule) {
    uint64_t hash = hash_schedule(source, schedule);
    for (int i = 0; i < c->seen.count; i++) {
        if (c->seen.at[i] == hash) {
            return;
        }
    }
    LIST_PUSH(c->arena, c->seen, hash);
    arena scratch = {0};
    const tile_program *p = tile_lower(source, c->machine, schedule, &scratch);
    double ns = p ? tile_estimate_ns(p) : INFINITY;
    /* More scratch would cost all of a wide step's kernels a slot. */
    ns *= p && c->machine->wide && p->scratch_bytes > WIDE_SCRATCH_BYTES ? 2 : 1;
    int draw = c->machine->draw;
    uint64_t lot = draw ? draw_lot(draw, source->block, schedule, hash) : 0;
    if (p && (!c->source.block || (draw ? lot < c->lot : ns < c->ns))) {
        c->source = *source;
        c->schedule = *schedule;
        /* Noise in the estimate makes the fuser's choices random too. */
        c->ns = ldexp(ns, (int)(lot % 8));
        c->lot = lot;
        c->spills = p->registers > tile_register_budget(p);
    }
    arena_free(&scratch);
}

const tile_program *tile_compile(const block_graph *b, const tile_machine *machine, arena *a) {
    chooser c = {machine, .arena = a};
    const block_graph *normal = tile_normalize(b, machine, a);
    if (machine->wide) {
        offer_wide_schedules(&c, normal);
    }
    if (!c.source.block) {
        offer_vector_schedules(&c, normal);
    }
    if (!machine->fixed_threads && !machine->wide) {
        offer_atom_schedules(&c, normal);
    }
    assert(c.source.block);
    tile_program *p = tile_lower(&c.source, machine, &c.schedule, a);
    p->estimate_ns = c.ns;
    return p;
}
