#include "tile/text/fields.h"

#include <stddef.h>

#include "base/util.h"

const char *const tile_heading_names[HEADINGS] = {"machine", "resources", "schedule"};
const char *const axis_kind_names[AXIS_KINDS] = {"whole", "loop", "grid"};

static const char *type_word(int type) {
    return type < DTYPE_COUNT ? dtype_table[type].name : NULL;
}

static const char *reducer_word(int op) {
    return op < OP_COUNT ? op_table[op].name : NULL;
}

static const char *transport_word(int transport) {
    static const char *const words[] = {[BY_TMA] = "tma",
                                        [BY_COPY] = "cp_async",
                                        [BY_THREADS] = "threads",
                                        [BY_QBLOCKS] = "qblocks"};
    return transport < COUNT_OF(words) ? words[transport] : NULL;
}

#define IN(heading, type, member) \
    1u << HEADING_##heading, FIELD_##type, .offset = offsetof(tile_program, member)

const tile_field heading_fields[] = {
    {"arch", IN(MACHINE, COUNT, machine.arch), .required = true},
    {"workers", IN(MACHINE, COUNT, machine.workers), .required = true},
    {"shared_bytes", IN(MACHINE, COUNT, machine.shared_bytes)},
    {"fixed_threads", IN(MACHINE, COUNT, machine.fixed_threads)},
    {"one_order", IN(MACHINE, FLAG, machine.one_order)},
    {"wide", IN(MACHINE, FLAG, machine.wide)},
    {"prefills", IN(MACHINE, FLAG, machine.prefills)},
    {"dealt", IN(MACHINE, FLAG, machine.dealt)},
    {"tma", IN(MACHINE, FLAG, machine.tma)},
    {"dynamic_rows", IN(MACHINE, FLAG, machine.dynamic_rows)},
    {"draw", IN(MACHINE, COUNT, machine.draw)},
    {"cached", IN(MACHINE, FLAG, machine.cached)},

    {"threads", IN(RESOURCES, COUNT, schedule.threads), .required = true},
    {"loaders", IN(RESOURCES, COUNT, loaders)},
    {"registers", IN(RESOURCES, COUNT, registers)},
    {"shared_bytes", IN(RESOURCES, COUNT, shared_bytes)},
    {"ring_bytes", IN(RESOURCES, COUNT, ring_bytes)},
    {"scratch_bytes", IN(RESOURCES, COUNT, scratch_bytes)},
    {"estimate_ns", IN(RESOURCES, TIME, estimate_ns)},

    {"rows", IN(SCHEDULE, INDEX, schedule.rows)},
    {"atom_warps", IN(SCHEDULE, COUNT, schedule.atom_warps)},
    {"overlaps", IN(SCHEDULE, FLAG, schedule.overlaps)},
    {"swept", IN(SCHEDULE, INDEX, schedule.swept)},
    {"group", IN(SCHEDULE, COUNT, schedule.group)},
    {"uneven", IN(SCHEDULE, FLAG, schedule.uneven)},
    {"backwards", IN(SCHEDULE, FLAG, schedule.backwards)},
    {0},
};

#define K(kind) (1u << TILE_##kind)
#define OF(kinds, type, member) (kinds), FIELD_##type, .offset = offsetof(tile_op, member)
#define OPERANDS (K(CONVERT) | K(DECODE) | K(SHARE))
#define RINGS (K(STREAM) | K(SHARE))
#define ACCESSES (K(LOAD) | K(STORE))

const tile_field op_fields[] = {
    {"number", OF(K(STORE), COUNT, store), .required = true},
    {"of", OF(K(STREAM) | ACCESSES | K(MAP) | K(REDUCE) | K(RESULT), NODE, node), .required = true},
    {"of", OF(OPERANDS, NODE, node)},
    {"value", OF(K(REDUCE), NODE, value)},
    {"shift", OF(K(RESULT), NODE, value)},
    {"reducer", OF(K(CARRY), CHOICE, reducer), .required = true, .word = reducer_word},
    {"into", OF(K(REDUCE) | K(MMA) | K(JOIN) | K(SCALE) | K(FOLD), TILE, into), .required = true},
    {"softmax", OF(K(WEIGH) | K(SCRUB), TILE, into), .required = true},
    {"from", OF(OPERANDS | K(SCRUB) | K(RESULT) | K(FOLD), TILE, from)},
    {"weights", OF(K(REDUCE), TILE, from)},
    {"scores", OF(K(WEIGH), TILE, from)},
    {"by", OF(K(SCALE), TILE, from)},
    {"a", OF(K(MMA), TILE, from)},
    {"b", OF(K(MMA), TILE, with)},
    {"softmax", OF(K(RESULT), TILE, with)},
    {"type", OF(K(STREAM) | ACCESSES | OPERANDS, CHOICE, type), .required = true,
     .word = type_word},
    {"over", OF(K(LOOP), INDEX, index), .required = true},
    {"along", OF(ACCESSES | K(MAP), INDEX, index), .twin = offsetof(tile_op, inner)},
    {"along", OF(K(REDUCE) | K(MMA) | K(WEIGH) | K(SCRUB), INDEX, index), .required = true},
    {"inner", OF(K(CONVERT) | K(DECODE) | K(CARRY) | K(WEIGH) | K(RESULT), INDEX, inner)},
    {"width", OF(ACCESSES, COUNT, width), .usual = 1},
    {"exchanges", OF(ACCESSES, FLAG, exchanges)},
    {"atom", OF(K(MMA), ATOM, atom), .required = true},
    {"fill", OF(K(MAP), REAL, fill)},
    {"factor", OF(K(WEIGH) | K(RESULT), REAL, factor), .usual = 1},
    {"among", OF(K(WEIGH) | K(SCRUB) | K(JOIN), THREADS, among)},
    {"wide", OF(K(CARRY), FLAG, wide)},
    {"in_turn", OF(K(REDUCE), FLAG, in_turn)},
    {"chain", OF(K(MMA), COUNT, chain)},
    {"fresh", OF(K(CARRY) | K(MMA), FLAG, fresh)},

    {"by", OF(RINGS, CHOICE, ring.transport), .required = true, .word = transport_word},
    {"outer", OF(RINGS, INDEX, ring.outer), .required = true},
    {"inner", OF(RINGS, INDEX, ring.inner), .required = true},
    {"rows", OF(RINGS, COUNT, ring.rows)},
    {"panels", OF(RINGS, COUNT, ring.panels)},
    {"box_rows", OF(K(STREAM), COUNT, ring.box_rows)},
    {"ring", OF(K(STREAM), COUNT, ring.shared)},
    {"paged", OF(K(STREAM), FLAG, ring.paged)},
    {"last_rows", OF(K(STREAM), COUNT, ring.last_rows)},
    {"last_columns", OF(K(STREAM), COUNT, ring.last_columns)},
    {"first_loader", OF(K(STREAM), COUNT, ring.first_loader)},
    {"loaders", OF(K(STREAM), COUNT, ring.loaders)},
    {"slot_bytes", OF(RINGS, COUNT, ring.slot_bytes)},
    {"slots", OF(RINGS, COUNT, ring.slots)},
    {"offset_bytes", OF(RINGS, COUNT, ring.offset_bytes)},

    {"segments", OF(K(LOOP), COUNT, segments)},
    {"stride", OF(K(LOOP), COUNT, stride)},
    {"start", OF(K(LOOP), NODE, bounds.start)},
    {"limit", OF(K(LOOP), NODE, bounds.limit)},
    {"cutoff", OF(K(LOOP), NODE, bounds.cutoff)},
    {"masks", OF(K(LOOP), NODES, bounds.masks)},

    {"for", OF(K(AWAIT), TILES, uses)},
    {"pending", OF(K(AWAIT), COUNT, pending)},
    {"uses", OF(ACCESSES | K(MAP) | K(REDUCE) | K(SCRUB), TILES, uses)},
    {"frees", OF(K(AWAIT) | K(END) | K(DECODE) | K(MMA), TILES, frees)},
    {"deferred", OF(K(AWAIT), FLAG, deferred)},
    {"lags", OF(~(K(LOOP) | K(END)), FLAG, lags)},
    {0},
};
