/* The tile level: how one block graph runs on one block of threads.
 *
 * Each index is walked a tile at a time, and has one layout: which thread and which register hold
 * each point of the tile. A value is a tile over the indices that are free in it, so broadcasting
 * costs nothing. The operators move tiles and reduce them. Arithmetic stays in the block graph: an
 * operator names a node, and evaluates it for each element from the tiles that it `uses`. */
#ifndef FATA_TILE_TILE_H
#define FATA_TILE_TILE_H

#include "ir/block.h"
#include "tile/atoms.h"

enum { IN_REGISTERS = -1, MAX_DIGITS = 8 };
/* A tile in shared memory is panels of 128-byte rows, whose 16-byte pieces are swizzled. */
enum { PANEL_BYTES = 128, SWIZZLE_ROWS = 8, MOST_BOX_ROWS = 256 };
/* A wide step's first ring has weights and caches, which can be fetched early, and its second has
 * edges. Its rows in use are a multiple of WIDE_ROW_STEP. */
enum { WIDE_THREADS = 256, WIDE_RINGS = 2, WIDE_ROW_STEP = 16, WIDE_SCRATCH_BYTES = 1024 };
/* Of a tensor map; and of all a kernel's maps and addresses. */
enum { TILE_MAP_BYTES = 128, TILE_ARGUMENT_BYTES = 3968 };

/* What the tile level knows of a device. */
typedef struct {
    int workers; /* SMs. */
    int arch;
    int shared_bytes; /* That one block may take. */
    /* Unless 0, the block is a worker of a megakernel. It has this many threads and no loaders, and
     * runs all tiles of its task in turn. */
    int fixed_threads;
    /* The order of a sum may depend only on its own extent, so that all buckets give the same bits.
     */
    bool one_order;
    /* The kernel is part of a wide step. It has WIDE_THREADS consumers, or warps that take its
     * tiles in turn, and its streams pass through the step's two rings. */
    bool wide;
    bool prefills; /* A wide step whose products may use atoms in any order. */
    bool dealt;    /* Its first index counts the entries of a table; see dealing.h. */
    bool tma;
    /* A launch says how many values of the first index are in use. */
    bool dynamic_rows;
    int draw; /* For tests. Unless 0, it seeds random choices in the place of the cost model's. */
    /* A block is one thread of a CPU, and its tiles lie in the caches. It has no rings, and no
     * registers to count. A stream is an atom's right operand, packed by that thread. */
    bool cached;
    bool rounds; /* A CPU multiplies the formats of files by operands of 8 bits. */
} tile_machine;

/* One digit of a place in a tile. It counts registers, or is read from the thread's number. */
typedef struct {
    int count;
    int shift; /* The digit is thread >> shift, modulo `count`; or IN_REGISTERS. */
} tile_digit;

typedef enum {
    AXIS_WHOLE, /* One tile covers the block's share. */
    AXIS_LOOP,  /* Loops walk it. */
    AXIS_GRID,  /* Its tiles are independent, and dealt to the blocks. */
} axis_kind;

/* A layout. Digits go from the least significant, so [2 registers, 4 lanes, 8 registers] gives
 * each of four lanes two neighbours in every eight. With no digit, a tile is one point. */
typedef struct {
    axis_kind kind;
    int digit_count;
    tile_digit digits[MAX_DIGITS];
    int used; /* Unless 0, a tile has only so many points, so that the tiles fill the SMs evenly. */
    /* Unless 0, a tile is 8 strips of this length, and its places take one point of each in turn.
     */
    int strip;
} tile_axis;

/* All the choices for a block graph. Its operators follow from them. */
typedef struct {
    int threads; /* Consumers. Loaders come on top. */
    tile_axis axes[MAX_INDICES];
    int rows;       /* The index along the rows of every atom; or NO_INDEX, and there is none. */
    int atom_warps; /* The most warps that issue an atom together. */
    bool overlaps;  /* A step's last products run during the next step's arithmetic. */
    /* The order of the grid. `group` tiles of the other indices walk `swept` side by side, so that
     * what they share is still in L2. Without it, the last index changes fastest. */
    int swept, group;
    bool uneven;    /* Its tiles differ in length, and the longest come first... */
    bool backwards; /* ...which are the last. */
} tile_schedule;

HANDLE(tile_id);
typedef LIST(tile_id) tile_list;

typedef enum {
    TILE_LOOP, /* Runs the operators up to its TILE_END for each tile of `index`. */
    TILE_END,
    TILE_STREAM,  /* `node` in shared memory, where the loaders have put it. */
    TILE_LOAD,    /* The load `node` in registers. */
    TILE_MAP,     /* `node` in registers. Points outside the range of `index` get `fill`. */
    TILE_CONVERT, /* Rounds `from` to `type`, as the left operand of an atom. */
    TILE_DECODE,  /* The same from a stream of quantisation blocks. */
    /* As TILE_CONVERT, but into shared memory, where warps that divided its terms each find all. */
    TILE_SHARE,
    TILE_CARRY,  /* Accumulators of `reducer`. Those of OP_LOGSUMEXP are a top and a total. */
    TILE_REDUCE, /* Adds the terms `node` along `index` to `into`, times the weights `from`. */
    TILE_MMA,    /* Issues `into` += `from` x `with`, summed along `index`. */
    TILE_AWAIT,  /* Waits for all but the latest `pending` TILE_MMA. */
    /* One step of an online softmax. It raises the top of `into`, among the threads `among`. Then
     * it turns the scores `from`, times `factor`, into weights, and adds them to the total. Its own
     * value is what earlier weights must be multiplied by. */
    TILE_WEIGH,
    TILE_SCALE, /* Multiplies `into` by `from`. */
    /* Clears what is not finite in the stream `from`, since a weight of 0 would not cancel it.
     * Those rows of `into` that see such a position become NaN. */
    TILE_SCRUB,
    TILE_FOLD,   /* Adds the sums `from` to `into`. */
    TILE_JOIN,   /* Reduces `into` over the threads `among`. */
    TILE_RESULT, /* The reducer `node`, from the accumulators `from` and the softmax `with`. */
    TILE_STORE,  /* Does the block graph's store number `store`. */
    TILE_KINDS
} tile_kind;

typedef enum {
    BY_TMA,
    BY_COPY,    /* cp.async, for rows that are whole vectors at any address. */
    BY_THREADS, /* The loaders compute each element. */
    BY_QBLOCKS, /* A matrix in a weight format is copied as it lies, for a TILE_DECODE. */
} tile_transport;

/* A ring of tiles in shared memory. */
typedef struct {
    tile_transport transport;
    int outer, inner; /* The index of the rows, and the one along them. */
    int rows, panels;
    int box_rows; /* That one TMA copy takes, or 0 without TMA. */
    int shared;   /* In a wide step: which of its rings has the slots. */
    bool paged;   /* Only a box's rows lie evenly apart. */
    /* TMA is slow to fill with zeros. Unless 0, the last tile has so many rows or columns, and TMA
     * leaves the rest of its slot alone. */
    int last_rows, last_columns;
    int slots, slot_bytes, offset_bytes;
    int first_loader, loaders; /* The threads that fill it. */
} tile_ring;

/* A loop runs from the least `start` of the tile's points to their largest `limit`. */
typedef struct {
    expr_id start, limit; /* Each may be 0. */
    /* The reducers' own limit. It is part of `limit`, and alone makes points fall out of range. */
    expr_id cutoff;
    /* Comparisons that hold between the largest start and the least limit. */
    LIST(expr_id) masks;
} tile_bounds;

typedef struct {
    tile_kind kind;
    expr_id node;
    expr_id value;     /* Of an argmax's TILE_REDUCE. */
    index_set indices; /* Of its own tile, or of the elements that it visits. */
    /* Loads and stores: the index of their vectors. Otherwise as the kinds say. */
    int index;
    int inner; /* The index whose registers are neighbours; the others follow by their numbers. */
    int width; /* The elements of a vector. */
    /* A vector lies across the lanes of a quad, which exchange their parts. */
    bool exchanges;
    dtype type;
    op_kind reducer;
    bool wide;  /* Sums of so many steps are kept in f64. */
    bool fresh; /* A TILE_MMA that overwrites `into`, or the TILE_CARRY of one. */
    /* It works on the step before. So a loop's first step skips it, and it runs once more after
     * the last. */
    bool lags;
    bool deferred;  /* A loop's last TILE_AWAIT, before which the next step decodes an operand. */
    unsigned among; /* Bits of the thread's number. */
    bool in_turn;   /* A TILE_REDUCE that adds each term straight to its carry. */
    int pending, store;
    /* Unless 0, a TILE_MMA adds so many terms from zero, waits for them, and adds them to `into`
     * times their scale. */
    int chain;
    /* Unless 0, a loop runs only once for each of so many segments, and the loop inside it, which
     * has that `stride`, takes the segment's tiles. */
    int segments, stride;
    double fill, factor;
    tile_id into, from, with;
    tile_list uses;  /* The tiles that hold nodes under `node`, or that a TILE_AWAIT completes. */
    tile_list frees; /* Streams whose slots go back to the loaders after it. */
    const tile_atom *atom;
    tile_ring ring;
    tile_bounds bounds;
} tile_op;

typedef struct {
    /* As tile_normalize gave it. Its parameters are those of the kernel. */
    const block_graph *block;
    tile_machine machine;
    tile_schedule schedule;
    LIST(tile_op) ops; /* ops.at[0] is unused. */
    int loaders;       /* Threads. */
    /* Shared memory: the rings, then scratch for joins, then the rings' barriers. */
    int ring_bytes, scratch_bytes, shared_bytes;
    int registers; /* Of a consumer, roughly. */
    double estimate_ns;
} tile_program;

/* choose.c: lowers the block graph under several schedules, and keeps the one that the cost model
 * prefers. There always is one. The program lives in `a`. */
const tile_program *tile_compile(const block_graph *b, const tile_machine *machine, arena *a);

static inline const tile_op *tile_at(const tile_program *p, tile_id id) {
    return &p->ops.at[id];
}

static inline bool tile_is_shared(const tile_op *op) {
    return op->kind == TILE_STREAM || op->kind == TILE_SHARE;
}

/* Whether it is a product that goes on until a TILE_AWAIT. */
static inline bool tile_runs_on(const tile_op *op) {
    return op->kind == TILE_MMA && op->atom->asynchronous && !op->chain;
}

/* layout.c */
/* The index whose extent a launch gives, or none. */
index_set tile_dynamic_indices(const tile_machine *machine);
bool tile_is_dynamic(const tile_machine *machine, int index);
/* Adds a more significant digit, unless its count is 1. */
void axis_push(tile_axis *axis, int count, int shift);
int axis_size(const tile_axis *axis);
/* The points from one tile to the next. */
int axis_step(const tile_axis *axis);
int axis_registers(const tile_axis *axis);
/* The neighbours that one thread holds. */
int axis_run(const tile_axis *axis);
/* The bits of the thread's number that its digits read. */
unsigned axis_threads(const tile_axis *axis);
/* Those three for a tile over several indices. */
int64_t tile_points(const tile_schedule *s, index_set indices);
int64_t tile_registers(const tile_schedule *s, index_set indices);
unsigned tile_threads(const tile_schedule *s, index_set indices);
index_set tile_axes_of_kind(const block_graph *b, const tile_schedule *s, axis_kind kind);
/* The most tiles that a block's share of these indices has. */
int64_t tile_steps(const tile_program *p, index_set indices);
/* Whether a tile can reach past the block's share of the index. */
bool tile_is_ragged(const tile_program *p, int index);
/* The tiles of one block of the µGraph, for `rows` rows if the machine's are dynamic. */
int64_t tile_count(const tile_program *p, int rows);
/* Whether a vector along the index could reach past the rows in use. */
bool tile_splits_vectors(const tile_machine *machine, int index);
/* The TILE_END of a TILE_LOOP. */
tile_id tile_loop_end(const tile_program *p, tile_id loop);
/* Whether a 16-bit product sets its precision, so that its arithmetic may be approximate. */
bool tile_is_quick(const tile_program *p);
/* The rows of a slot that are filled. */
int ring_filled_rows(const tile_program *p, const tile_ring *ring);
/* The tensor maps of a ring: one for each shape of box. */
int ring_maps(const tile_op *stream);

#endif
