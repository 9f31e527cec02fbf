#include "search/tuning.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/util.h"
#include "ir/infer.h"
#include "ir/precision.h"
#include "passes/canonical/canonical.h"

static const char FOLDER[] = "fata/tuning";
static const char FIX[] = "delete the file, or optimize again with --again";

enum { LARGEST_NUMBER = 1 << 24, FIRST_CANONICAL_FORMAT = 3, KEYED_REQUESTS = 16 };

/* A model's cache counts as bf16 and as having 16 slots, as in format 1. Its type follows from the
 * weights', so no two models get one key by that. */
static void print_for_key(const graph *g, bool called, strbuf *key) {
    arena scratch = {0};
    graph same = *g;
    same.nodes.at = arena_copy(&scratch, g->nodes.at, sizeof(node) * (size_t)g->nodes.count);
    for (node_id id = 1; id < g->nodes.count && !called; id++) {
        node *n = &same.nodes.at[id];
        n->type = n->page_table ? DTYPE_BF16 : n->type;
        if (n->page_table) {
            n->shape.dims[0] = same.nodes.at[n->page_table].shape.dims[0] = KEYED_REQUESTS;
        }
        infer_node(&same, id, n, NULL);
    }
    graph_print(&same, key);
    arena_free(&scratch);
}

tuning tuning_locate(const graph *g, const compile_target *target, arena *a) {
    tuning t = {0};
    char *folder = user_cache_path(FOLDER);
    if (folder) {
        strbuf key = {0};
        strbuf_printf(&key, "%s %s\n", target->name, target->fuse.called ? "call" : "steps");
        print_for_key(g, target->fuse.called, &key);
        for (node_id id = 1; id < g->nodes.count; id++) {
            if (graph_node(g, id)->format.kind) {
                strbuf_printf(&key, "%d", id);
                format_print(graph_node(g, id)->format, &key);
            }
        }
        t.path =
            arena_printf(a, "%s/%016" PRIx64 "%016" PRIx64 ".json", folder,
                         hash_bytes(key.text, key.length, 0), hash_bytes(key.text, key.length, 1));
        strbuf_free(&key);
    }
    free(folder);
    return t;
}

typedef struct {
    arena *arena;
    const char *wrong; /* The first field that is missing or out of range. */
} reader;

static int number_in(reader *r, const json *value, const char *field) {
    int64_t number = json_int(value, -1);
    if (number < 0 || number > LARGEST_NUMBER) {
        r->wrong = r->wrong ? r->wrong : field;
        return 0;
    }
    return (int)number;
}

static int number_of(reader *r, const json *object, const char *field) {
    return number_in(r, json_get(object, field), field);
}

static const json *list_of(reader *r, const json *object, const char *field, int most, int *count) {
    const json *list = json_get(object, field);
    bool fits = json_kind_of(list) == JSON_ARRAY && json_count(list) <= (size_t)most;
    r->wrong = r->wrong || fits ? r->wrong : field;
    *count = fits ? (int)json_count(list) : 0;
    return list;
}

static formula_step read_step(reader *r, const json *list) {
    const char *name = json_string(json_at(list, 0), NULL);
    formula_step s = {.index = number_in(r, json_at(list, 1), "steps")};
    while (s.op < OP_COUNT && !(name && strcmp(op_table[s.op].name, name) == 0)) {
        s.op++;
    }
    for (size_t i = 0; i < ARG_COUNT && i + 2 < json_count(list); i++) {
        s.args[i] = number_in(r, json_at(list, i + 2), "steps");
    }
    return s;
}

static kernel_recipe read_kernel(reader *r, const json *object) {
    kernel_recipe k = {.step = number_of(r, object, "step")};
    k.parts = number_of(r, object, "parts");
    k.tile = number_of(r, object, "tile");
    const json *grid = list_of(r, object, "grid", MAX_RANK, &k.axis_count);
    for (int i = 0; i < k.axis_count; i++) {
        const json *axis = json_at(grid, (size_t)i);
        k.axes[i].index = number_in(r, json_at(axis, 0), "grid");
        k.axes[i].parts = number_in(r, json_at(axis, 1), "grid");
        k.axes[i].tile = number_in(r, json_at(axis, 2), "grid");
    }
    return k;
}

static piece_recipe read_piece(reader *r, const json *object) {
    piece_recipe p = {.root = number_of(r, object, "root")};
    int count;
    const json *steps = list_of(r, object, "steps", MAX_STEPS, &count);
    LIST_PUSH(r->arena, p.formula, (formula_step){.op = OP_COUNT});
    for (int i = 0; i < count; i++) {
        LIST_PUSH(r->arena, p.formula, read_step(r, json_at(steps, (size_t)i)));
    }
    const json *kernels = list_of(r, object, "kernels", MAX_PIECE_KERNELS, &p.kernel_count);
    for (int i = 0; i < p.kernel_count; i++) {
        p.kernels[i] = read_kernel(r, json_at(kernels, (size_t)i));
    }
    return p;
}

static void read_fields(reader *r, const json *root, tuning *t) {
    const char *device = json_string(json_get(root, "timed_on"), NULL);
    t->timed_on = device ? arena_printf(r->arena, "%s", device) : NULL;
    t->complete = json_flag(json_get(root, "complete"), false);
    t->cut_at_seconds = json_real(json_get(root, "cut_at_seconds"), 0);
    t->verdict = json_flag(json_get(root, "proved"), false) ? FATA_EQUAL : FATA_NOT_PROVED;
    t->before_ns = json_real(json_get(root, "before_ns"), 0);
    t->after_ns = json_real(json_get(root, "after_ns"), 0);
    t->recipe.most_splits = number_of(r, root, "most_splits");
    int count;
    const json *pieces = list_of(r, root, "pieces", LARGEST_NUMBER, &count);
    for (int i = 0; i < count; i++) {
        LIST_PUSH(r->arena, t->recipe.pieces, read_piece(r, json_at(pieces, (size_t)i)));
    }
    if (t->format >= FIRST_CANONICAL_FORMAT) {
        t->form = number_of(r, root, "form");
    } else {
        t->recipe.as_written = count > 0;
    }
    const json *launches = list_of(r, root, "launches", MAX_LAUNCHES, &t->launch_count);
    for (int i = 0; i < t->launch_count; i++) {
        const json *launch = json_at(launches, (size_t)i);
        t->launches[i].cluster = number_of(r, launch, "cluster");
        t->launches[i].ring_slots = number_of(r, launch, "ring_slots");
        t->launches[i].in_flight = number_of(r, launch, "in_flight");
        t->launches[i].loaders = number_of(r, launch, "loaders");
    }
}

static fata_status with_fix(fata_status status, fata_error *err) {
    if (status != FATA_OK && err) {
        fata_error cause = *err;
        error_set(err, "%s; %s", cause.message, FIX);
    }
    return status;
}

fata_status tuning_read(tuning *t, arena *a, fata_error *err) {
    if (!t->path || !file_exists(t->path)) {
        return FATA_OK;
    }
    json *root;
    TRY(with_fix(json_read_file(t->path, &root, err), err));
    reader r = {a, NULL};
    int format = t->format = number_of(&r, root, "format");
    read_fields(&r, root, t);
    json_free(root);
    r.wrong = format < 1 ? "format" : !r.wrong && !t->launch_count ? "launches" : r.wrong;
    if (format > TUNING_FORMAT) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s has format %d, and this Fata reads up to format %d; upgrade Fata, %s",
                    t->path, format, TUNING_FORMAT, FIX);
    }
    return r.wrong ? FAIL(err, FATA_INVALID, "%s: \"%s\" is missing or out of range; %s", t->path,
                          r.wrong, FIX)
                   : FATA_OK;
}

static void print_piece(const piece_recipe *p, strbuf *out) {
    strbuf_printf(out, "\n    {\"root\": %d,\n     \"steps\": [", p->root);
    for (int id = 1; id < p->formula.count; id++) {
        const formula_step *s = &p->formula.at[id];
        strbuf_printf(out, "%s[\"%s\", %d", id > 1 ? ", " : "", op_table[s->op].name, s->index);
        for (int i = 0; i < step_arity(s); i++) {
            strbuf_printf(out, ", %d", s->args[i]);
        }
        strbuf_puts(out, "]");
    }
    strbuf_puts(out, "],\n     \"kernels\": [");
    for (const kernel_recipe *k = p->kernels; k < p->kernels + p->kernel_count; k++) {
        strbuf_printf(out, "%s{\"step\": %d, \"parts\": %d, \"tile\": %d, \"grid\": [",
                      k > p->kernels ? ", " : "", k->step, k->parts, k->tile);
        for (const grid_axis *axis = k->axes; axis < k->axes + k->axis_count; axis++) {
            strbuf_printf(out, "%s[%d, %d, %d]", axis > k->axes ? ", " : "", axis->index,
                          axis->parts, axis->tile);
        }
        strbuf_puts(out, "]}");
    }
    strbuf_puts(out, "]}");
}

static void print_tuning(const tuning *t, strbuf *out) {
    strbuf seconds = {0};
    strbuf_real(&seconds, t->cut_at_seconds);
    strbuf_printf(out, "{\n  \"format\": %d,\n  \"form\": %d,\n  \"timed_on\": ", TUNING_FORMAT,
                  t->form);
    if (t->timed_on) {
        json_write_string(out, t->timed_on, strlen(t->timed_on));
    } else {
        strbuf_puts(out, "null");
    }
    strbuf_printf(
        out,
        ",\n  \"complete\": %s,\n  \"cut_at_seconds\": %s,\n  \"proved\": %s,\n"
        "  \"before_ns\": %.0f,\n  \"after_ns\": %.0f,\n  \"most_splits\": %d,\n  \"pieces\": [",
        t->complete ? "true" : "false", seconds.text, t->verdict == FATA_EQUAL ? "true" : "false",
        t->before_ns, t->after_ns, t->recipe.most_splits);
    for (int i = 0; i < t->recipe.pieces.count; i++) {
        strbuf_puts(out, i ? "," : "");
        print_piece(&t->recipe.pieces.at[i], out);
    }
    strbuf_puts(out, "],\n  \"launches\": [");
    for (const launch_shape *l = t->launches; l < t->launches + t->launch_count; l++) {
        strbuf_printf(out,
                      "%s\n    {\"cluster\": %d, \"ring_slots\": %d, \"in_flight\": %d, "
                      "\"loaders\": %d}",
                      l > t->launches ? "," : "", l->cluster, l->ring_slots, l->in_flight,
                      l->loaders);
    }
    strbuf_puts(out, "]\n}\n");
    strbuf_free(&seconds);
}

fata_status tuning_write(const tuning *t, fata_error *err) {
    char *folder = user_cache_path(FOLDER);
    if (!folder || !t->path) {
        free(folder);
        return FAIL(err, FATA_IO, "there is no folder for the result; set HOME or XDG_CACHE_HOME");
    }
    strbuf text = {0};
    print_tuning(t, &text);
    fata_status status = folder_make(folder, err);
    if (status == FATA_OK) {
        status = file_write_atomic(t->path, text.text, text.length, err);
    }
    strbuf_free(&text);
    free(folder);
    return status;
}

int tuning_form_of(const graph *g) {
    arena scratch = {0};
    const graph *canonical = canonical_form(g, &scratch);
    uint64_t hash = 0;
    for (node_id id = 1; id < canonical->nodes.count; id++) {
        const node *n = graph_node(canonical, id);
        const char *name = op_table[n->op].name;
        hash = hash_bytes(n->args, sizeof n->args, hash_bytes(name, strlen(name), hash));
    }
    arena_free(&scratch);
    return (int)(hash % LARGEST_NUMBER);
}

static bool has_cast_that_rounds(const graph *g) {
    arena scratch = {0};
    const node_precision *precisions = precision_infer(g, &scratch);
    bool rounds = false;
    for (node_id id = 1; id < g->nodes.count; id++) {
        rounds |= precisions[id].rounds;
    }
    arena_free(&scratch);
    return rounds;
}

bool tuning_is_outdated(const tuning *t, const graph *g) {
    return t->format >= FIRST_CANONICAL_FORMAT ? t->form != tuning_form_of(g)
                                               : t->format == 1 && has_cast_that_rounds(g);
}

fata_status tuning_blame(const tuning *t, fata_status status, fata_error *err) {
    if (status != FATA_OK) {
        error_prefix(err, "%s", t->path);
    }
    return with_fix(status, err);
}
