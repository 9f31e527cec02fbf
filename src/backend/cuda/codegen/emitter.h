/* Turns the nodes of a block graph into CUDA statements, one named value a node.
 *
 * Code is emitted for a team of lanes that agree on the bound indices. Lane loops deal further
 * indices to the lanes. A reducer outside any lane loop is folded by the whole team; inside one, by
 * each lane alone. Whatever a loop leaves alone is emitted before it. */
#ifndef FATA_CUDA_CODEGEN_EMITTER_H
#define FATA_CUDA_CODEGEN_EMITTER_H

#include "ir/block.h"

/* A loop of each lane over `u` below `count` and `c` below `width`. */
typedef struct {
    index_set binds;
    int count;
    int width;
    int along;  /* If `width` is over 1: the index that rises with c, from a multiple of it. */
    int period; /* Unless 0, `along` repeats after this many values of u. */
    /* Statements that define `live` and the indices, in range even where `live` is false. */
    const char *define;
} lane_loop;

/* A load that is issued ahead of its use, for all turns of a loop at once. */
typedef struct {
    expr_id load;
    const lane_loop *loop; /* NULL if the team shares it. */
    int name, count, width;
    index_set terms; /* The index of the short reducer that it is in, for all of whose terms. */
} fetch;

typedef struct scope scope;

typedef struct {
    arena arena;
    strbuf *out;
    int depth;
    const block_graph *block;
    scope *scope;
    bool called;        /* As in launch_shape. */
    bool routed;        /* The loader of this block graph reads edges. */
    const int *held;    /* With clusters: the kernel's tensors. Else NULL. */
    int team;           /* Lanes: a power of two up to 32, or all consumers. */
    bool folds_offsets; /* Sums are signed, so that their constants can join an instruction. */
    bool quick;         /* Beside a 16-bit product, exponentials and quotients are approximate. */
    const char **given; /* By node: text that a primitive supplies for it. */
    int names;
} emitter;

typedef struct {
    LIST(fetch) all;
    int registers;
} fetch_set;

#define TEXT(e, ...) arena_printf(&(e)->arena, __VA_ARGS__)

/* Each line of the text is indented. */
PRINTF_LIKE(2) void emit(emitter *e, const char *format, ...);
/* Emits the text and a brace, and binds `binds` until the matching emit_close. */
PRINTF_LIKE(3) void emit_open(emitter *e, index_set binds, const char *format, ...);
void emit_close(emitter *e);
/* Declares that statements just emitted have defined these indices. */
void emit_bound(emitter *e, index_set indices);

/* What follows is code of this block graph. */
void emit_begin(emitter *e, const block_graph *b);
/* Defines the share that `block` has of each cut index: i3 lies from begin3 to end3, or is dealt in
 * turn by part3. */
void emit_grid(emitter *e);
/* Both, at the start of a worker's function. */
void emit_function(emitter *e, const block_graph *b, const char *signature, bool loads);
/* Makes a loader wait for the step, if the address of one of these loads needs memory. */
void emit_gate(emitter *e, const expr_id *loads, int count);

/* Statements that define indices from their flat place, which is below block_share_points.
 * A block with a shorter share repeats its last value. */
const char *define_indices(emitter *e, index_set indices, const char *flat);

/* The inverse, for indices that are whole or cut into points. Those not `used` count as 0. */
const char *flat_place(emitter *e, index_set indices, index_set used);

/* A lane loop that deals an index to the team's lanes as `term`: four neighbours at a time in a
 * step, and in a call where that saves loads. */
lane_loop team_loop(emitter *e, int index);

/* Adds what the node loads, within `loop` unless that is NULL, to a set. */
void fetch_add(emitter *e, fetch_set *set, expr_id id, const lane_loop *loop);
/* Issues the set's loads. fetch_settle then polls until the edges among them have been written. */
void fetch_issue(emitter *e, const fetch_set *set);
void fetch_settle(emitter *e, const fetch_set *set);
/* Both at once, in less code. */
void fetch_now(emitter *e, const fetch_set *set);

/* Emits what the node needs that does not depend on these indices. */
void emit_hoisted(emitter *e, expr_id id, index_set indices);
void emit_loop(emitter *e, const lane_loop *loop);
/* Emits whatever is still missing for the node, and returns a name or a literal. */
const char *emit_value(emitter *e, expr_id id);
const char *real_literal(emitter *e, float value);
const char *value_type(const expr *x);
/* The device's decoder of a format that is not plain. */
const char *unpacker_type(emitter *e, weight_format format);
/* The template arguments with which a matrix in a weight format is read. */
const char *coded_arguments(emitter *e, const tensor_layout *layout);
/* The device's type for the elements of a parameter. */
const char *element_type(const emitter *e, int param);
/* `condition` may be NULL. */
void emit_store(emitter *e, const store *s, const char *condition);

#endif
