/* Puts a µGraph together from the default fuser's kernels and those of a recipe. */
#include "search/recipe.h"

#include "base/util.h"
#include "search/build.h"

typedef struct {
    const char *name;
    block_graph *block;
    int *args;
    bool live;
} pending_kernel;

typedef LIST(pending_kernel) pending_list;

static const piece_recipe *recipe_for(const recipe *r, const piece_list *pieces, const piece *p) {
    for (int i = 0; i < r->pieces.count; i++) {
        if (r->pieces.at[i].root == pieces->at[p->first_equal].root) {
            return &r->pieces.at[i];
        }
    }
    return NULL;
}

static bool add_piece(fuser *f, const piece *p, const piece_recipe *r, pending_list *kernels) {
    formula_facts facts;
    built_kernel built[MAX_PIECE_KERNELS];
    if (!piece_accepts(p, &r->formula, f->arena, &facts) ||
        !build_kernels(f, p, &facts, r, built)) {
        return false;
    }
    for (int k = 0; k < r->kernel_count; k++) {
        const kernel_builder *d = &built[k].builder;
        const char *name = f->out->kernels.at[p->kernel].name;
        if (k < r->kernel_count - 1) {
            const store *last = &d->block->stores.at[d->block->stores.count - 1];
            name = f->out->tensors.at[d->args.at[last->param]].name;
        }
        if (!build_grid(&built[k], &r->kernels[k])) {
            return false;
        }
        LIST_PUSH(f->arena, *kernels, (pending_kernel){name, d->block, d->args.at, false});
    }
    return true;
}

/* An edge is written by the last kernel that stores it before its readers. The default fuser's
 * kernels for the inside of a piece are left without readers, and so drop out. Returns, by tensor,
 * whether a kernel uses it. */
static bool *mark_live(const fuser *f, const pending_list *kernels) {
    int count = f->out->tensors.count;
    bool *awaited = ARENA_NEW(f->arena, bool, count);
    bool *used = ARENA_NEW(f->arena, bool, count);
    for (int k = kernels->count - 1; k >= 0; k--) {
        pending_kernel *kernel = &kernels->at[k];
        const block_graph *b = kernel->block;
        for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
            kernel->live |=
                b->params.at[s->param].role != ROLE_EDGE || awaited[kernel->args[s->param]];
        }
        for (int p = 0; p < b->params.count && kernel->live; p++) {
            awaited[kernel->args[p]] = used[kernel->args[p]] = true;
        }
        for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
            awaited[kernel->args[s->param]] = false;
        }
    }
    return used;
}

static void keep_live(fuser *f, const pending_list *kernels) {
    const bool *used = mark_live(f, kernels);
    mugraph all = *f->out;
    int *moved_to = ARENA_NEW(f->arena, int, all.tensors.count);
    *f->out = (mugraph){.launch = all.launch};
    for (int i = 0; i < all.tensors.count; i++) {
        moved_to[i] = f->out->tensors.count;
        all.tensors.at[i].writer = NO_KERNEL;
        if (used[i] || all.tensors.at[i].layout.role != ROLE_EDGE) {
            LIST_PUSH(f->arena, f->out->tensors, all.tensors.at[i]);
        }
    }
    for (const pending_kernel *k = kernels->at; k && k < kernels->at + kernels->count; k++) {
        if (k->live) {
            int *args = ARENA_NEW(f->arena, int, k->block->params.count);
            for (int p = 0; p < k->block->params.count; p++) {
                args[p] = moved_to[k->args[p]];
            }
            schedule_add(f->out, f->arena, k->name, k->block, args);
        }
    }
}

static fata_status replace_pieces(fuser *f, const recipe *r, fata_error *err) {
    piece_list pieces = pieces_find(f);
    pending_list kernels = {0};
    const piece *p = pieces.at;
    int served = 0;
    for (int k = 0; k < f->out->kernels.count; k++) {
        const mu_kernel *kernel = &f->out->kernels.at[k];
        bool is_piece = p < pieces.at + pieces.count && p->kernel == k;
        const piece_recipe *own = is_piece ? recipe_for(r, &pieces, p) : NULL;
        if (!own) {
            pending_kernel kept = {kernel->name, f->out->codes.at[kernel->code], kernel->args,
                                   false};
            LIST_PUSH(f->arena, kernels, kept);
        } else if (!add_piece(f, p, own, &kernels)) {
            return FAIL(err, FATA_INVALID, "the recipe for %s does not compute it", kernel->name);
        }
        served += own && own->root == p->root;
        p += is_piece;
    }
    if (served != r->pieces.count) {
        return FAIL(err, FATA_INVALID, "the recipe is for a piece that the program does not have");
    }
    keep_live(f, &kernels);
    return FATA_OK;
}

fata_status recipe_apply(const recipe *r, const graph *g, const fuse_target *target, arena *a,
                         mugraph *out, fata_error *err) {
    fuse_target own = *target;
    own.most_splits = r->most_splits;
    fuser f = fuse_kernels(g, &own, a, out);
    if (r->pieces.count) {
        TRY(replace_pieces(&f, r, err));
    }
    schedule_kernels(&f);
    return FATA_OK;
}
