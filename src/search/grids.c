#include "search/grids.h"

#include "base/util.h"
#include "ir/cluster.h"

/* An axis of fewer tiles than this is cut anywhere. */
enum { LEAST_TILES = 4 };

typedef struct {
    const grid_problem *problem;
    built_kernel *kernel;
    grid_choices found;
} grid_search;

static bool within_clusters(const grid_problem *problem, const kernel_builder *reader) {
    const kernel_builder *writer = &problem->writer->builder;
    if (block_count(reader->block) != block_count(writer->block)) {
        return false;
    }
    for (int i = 0; i < writer->block->stores.count; i++) {
        int written = writer->block->stores.at[i].param;
        edge_homes homes;
        if (!cluster_homes(writer->block, written, &homes)) {
            return false;
        }
        for (int p = 0; p < reader->args.count; p++) {
            if (reader->args.at[p] == writer->args.at[written] &&
                !cluster_reaches(reader->block, p, &homes, problem->launch.cluster)) {
                return false;
            }
        }
    }
    return true;
}

static void price(grid_search *s, const kernel_recipe *r) {
    const grid_problem *problem = s->problem;
    grid_choices *found = &s->found;
    if (!build_grid(s->kernel, r) ||
        (problem->writer && !within_clusters(problem, &s->kernel->builder))) {
        return;
    }
    const compile_target *target = problem->target;
    double ns = target->estimate_ns(target->device, s->kernel->builder.block, &problem->launch);
    found->priced++;
    int at = MIN(found->count, BEST_GRIDS - 1);
    if (at < found->count && found->ns[at] <= ns) {
        return;
    }
    found->count = at + 1;
    for (; at > 0 && found->ns[at - 1] > ns; at--) {
        found->best[at] = found->best[at - 1];
        found->ns[at] = found->ns[at - 1];
    }
    found->best[at] = *r;
    found->ns[at] = ns;
}

static void cut_indices(grid_search *s, kernel_recipe r, index_set left, int workers);

static void cut_axis(grid_search *s, kernel_recipe r, grid_axis axis, index_set left, int workers) {
    r.axes[r.axis_count++] = axis;
    cut_indices(s, r, left, workers / axis.parts);
}

/* Each index stays whole, or is cut into a power of two, into single points, or into the fewest
 * parts that are as short as the workers allow. */
static void cut_indices(grid_search *s, kernel_recipe r, index_set left, int workers) {
    if (!left) {
        price(s, &r);
        return;
    }
    int index = __builtin_ctzll(left);
    left &= ~index_bit(index);
    int64_t extent = s->kernel->builder.block->extents[s->kernel->index_of[index]];
    int output_tile = s->problem->target->fuse.output_tile;
    int tile = extent > (int64_t)LEAST_TILES * output_tile ? output_tile : 1;
    int64_t tiles = ceil_div(extent, tile);
    int evened = (int)ceil_div(tiles, ceil_div(tiles, workers));
    /* The primitives need a cut index to stream along, so the last index is cut even if only into
     * one part. */
    if (left) {
        cut_indices(s, r, left, workers);
    }
    for (int parts = left ? 2 : 1; parts < evened; parts *= 2) {
        cut_axis(s, r, (grid_axis){index, parts, tile}, left, workers);
    }
    if (evened > 1 || !left) {
        cut_axis(s, r, (grid_axis){index, evened, tile}, left, workers);
    }
    if (tile > 1 && extent <= workers) {
        cut_axis(s, r, (grid_axis){index, (int)extent, 1}, left, workers);
    }
}

grid_choices grids_choose(const grid_problem *problem, built_kernel *k, kernel_recipe r) {
    grid_search s = {.problem = problem, .kernel = k};
    r.axis_count = 0;
    cut_indices(&s, r, k->cuttable, MAX(1, problem->workers / MAX(r.parts, 1)));
    return s.found;
}
