/* A model as data: modules, which are graphs with a symbolic number of rows; where their weights
 * come from; their state; and the phases that run them. It holds no weight of a checkpoint, and
 * nothing of weight formats, adapters, pages or ranks, which are passes over it (see model/).
 * docs/manifest.md describes its text. */
#ifndef FATA_IR_MANIFEST_H
#define FATA_IR_MANIFEST_H

#include "ir/graph.h"
#include "ir/symbols.h"

#define STEP_LOGITS "logits" /* The output of a module that decodes: [rows, vocabulary]. */

enum { NO_TOKEN = -1, MAX_POSITIONS = 1 << 24, MAX_STACKED = 1 << 12 };

/* What a weight is for, which decides what the passes may do to it. */
typedef enum {
    WEIGHT_PLAIN,
    WEIGHT_TABLE,     /* Its values are in the manifest. */
    WEIGHT_GAIN,      /* A plain weight whose random values lie around 1. */
    WEIGHT_EMBEDDING, /* [vocabulary, hidden], which ranks may divide. */
    WEIGHT_ROUTER,    /* A matrix [outputs, inputs] that keeps the checkpoint's format. */
    /* A matrix [outputs, inputs] or a stack of them, which may take any weight format. */
    WEIGHT_LINEAR,
    WEIGHT_HEAD, /* The same, but it is quantised only if the checkpoint has it so. */
    WEIGHT_KIND_COUNT
} weight_kind;

/* How a stack [count, outputs, inputs] is taken from a tensor that holds more, or lies otherwise.
 */
typedef enum {
    EXCERPT_NONE,
    /* Of a matrix [count x step, inputs]: matrix i is the rows from i x step + first on. */
    EXCERPT_BANDS,
    /* Of a stack [count, inputs, outputs x step]: output j is the column j x step + first. */
    EXCERPT_COLUMNS,
    EXCERPT_KIND_COUNT
} excerpt_kind;

typedef struct {
    excerpt_kind kind;
    const char *tensor;
    int64_t first, step;
} weight_excerpt;

/* A weight is the checkpoint's tensor with its node's name, unless its binding says otherwise. It
 * takes that tensor's type; the node's type is that of random weights. */
typedef struct {
    node_id node;
    weight_kind kind;
    bool transposed; /* A linear matrix that lies as [inputs, outputs]. */
    /* If set, matrix i of a stack is the tensor whose name is i between these two. */
    const char *before_index, *after_index;
    weight_excerpt excerpt;
    bool replicated;     /* Every rank has all of this linear matrix. */
    node_id tied_to;     /* The embedding that a head is, unless the checkpoint has another head. */
    const float *values; /* Of a table. */
    float deviation;     /* Of random weights, or 0 for the kind's own. */
} weight_binding;

/* Both are [slots, positions, ...], and a row appends to its request's slot at its position. */
typedef enum {
    STATE_PAGED,
    STATE_WINDOW, /* A row reads only the last `window` positions, its own among them. */
    STATE_KIND_COUNT
} state_kind;

typedef struct {
    node_id node;
    state_kind kind;
    int64_t window;
} state_declaration;

/* Each weight and each state of the graph has an entry, in the order of their nodes. */
typedef struct {
    const char *name;
    graph *graph; /* Symbolic. */
    LIST(weight_binding) weights;
    LIST(state_declaration) states;
} manifest_module;

typedef enum {
    PHASE_DECODE, /* Runs its module once, and picks each row's next token from the logits. */
    PHASE_KIND_COUNT
} phase_kind;

typedef struct {
    phase_kind kind;
    int module;
} manifest_phase;

typedef struct {
    const char *model_type; /* Names the model in messages. */
    /* A checkpoint is refused if it has a weight whose name begins so, and no module binds it. */
    const char *prefix;
    LIST(const char *) ignored; /* Names that begin with one of these are exempt from that. */
    int64_t positions;          /* The longest context. */
    int32_t end_id;             /* The default of the config's eos_token_id, or NO_TOKEN. */
    LIST(manifest_module) modules;
    LIST(manifest_phase) phases;
} manifest;

manifest_module manifest_module_new(const char *name, arena *a);
/* The module of the decode phase, in a manifest that has passed manifest_check. */
const manifest_module *manifest_decoder(const manifest *m);

/* Checks the graph, and what the passes and the engine assume of a module's inputs. `culprit` is
 * the node at fault, or 0. */
fata_status manifest_check_module(const manifest *m, const manifest_module *module,
                                  node_id *culprit, fata_error *err);
/* Checks the phases, and that their modules have what they need. */
fata_status manifest_check_phases(const manifest *m, fata_error *err);
/* Both of these, for all modules. */
fata_status manifest_check(const manifest *m, fata_error *err);

#endif
