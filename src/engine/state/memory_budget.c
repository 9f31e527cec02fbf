#include "engine/state/memory_budget.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "engine/state/weight_loader.h"

/* Bounds on the default size of the KV cache; docs/c-api.md has the rules. */
enum { LEAST_KV_TOKENS = 512, SMALL_KV_TOKENS = 4096, MODEST_KV_TOKENS = 32768, MODEST_SHARE = 4 };
/* Left free for the steps' activations, the logits and the rest of the process. */
static const double GPU_SPARE_BYTES = 2e9;
static const double GPU_SPARE_SHARE = 0.1;
/* Other programs need the host's memory too. */
static const double HOST_SHARE = 0.5;

typedef struct {
    double weight_bytes, page_bytes[KV_KINDS];
    double slice_bytes; /* The staging buffer, needed only while weights are loaded. */
} footprint;

static footprint rank_footprint(const fata_model *m, const step_graph *step, const mugraph *layouts,
                                int rank) {
    footprint f = {0};
    const weight_source *source = step->weights.at;
    for (int i = 0; i < layouts->tensors.count; i++) {
        const tensor_layout *layout = &layouts->tensors.at[i].layout;
        if (layouts->tensors.at[i].owner != rank) {
            source += layout->role == ROLE_WEIGHT;
            continue;
        }
        double bytes = (double)layout_bytes(layout);
        const mu_tensor *tensor = &layouts->tensors.at[i];
        if (layout->page_length && tensor_first_twin(step->graph, tensor) == tensor->node) {
            f.page_bytes[tensor_kv_kind(step->graph, tensor)] += bytes;
        }
        if (layout->role == ROLE_WEIGHT) {
            bool is_external =
                m->has_external_weights && weight_serves_in_place(m->backend, layout, source);
            f.weight_bytes += is_external ? 0 : bytes;
            source++;
        }
        if (layout->format.kind) {
            double plain = (double)shape_elements(&layout->shape) * dtype_table[layout->type].bytes;
            f.slice_bytes = MAX(f.slice_bytes, MIN(plain, SLICE_BYTES));
        }
    }
    return f;
}

/* Under tensor parallelism every rank must fit. So this counts each rank as the fullest one, and
 * free_bytes counts each device as the one with least free memory. */
static footprint footprint_of(const fata_model *m, const step_graph *step, const mugraph *layouts) {
    int ranks = mugraph_ranks(layouts);
    footprint f = {0};
    for (int rank = 0; rank < ranks; rank++) {
        footprint own = rank_footprint(m, step, layouts, rank);
        f.weight_bytes = MAX(f.weight_bytes, ranks * own.weight_bytes);
        for (kv_kind kind = 0; kind < KV_KINDS; kind++) {
            f.page_bytes[kind] = MAX(f.page_bytes[kind], ranks * own.page_bytes[kind]);
        }
        f.slice_bytes = MAX(f.slice_bytes, ranks * own.slice_bytes);
    }
    return f;
}

static double free_bytes(const fata_model *m) {
    if (m->backend->processes.count) {
        return (double)m->backend->least_share_bytes * m->backend->rank_count;
    }
    double least = INFINITY;
    for (int rank = 0; rank < m->backend->rank_count; rank++) {
        backend *b = m->backend->ranks[rank];
        least = fmin(least, (double)b->calls->free_bytes(b) / b->sharers);
    }
    return least * m->backend->rank_count;
}

static footprint own_footprint(const fata_model *m) {
    return footprint_of(m, &m->buckets[0].step, m->buckets[0].plan.mugraph);
}

/* The inverse of kv_pages_needed, which adds up to one page for each request. */
static double tokens_in(const fata_model *m, double kv_bytes, footprint f) {
    double global = f.page_bytes[KV_GLOBAL];
    double window = f.page_bytes[KV_WINDOW];
    double pages = kv_bytes / (global + window);
    page_counts most = kv_pages_needed(&m->kv_sizes, INT64_MAX / 2, m->info.max_batch);
    if (pages > (double)most.of[KV_WINDOW]) {
        pages = (kv_bytes - window * (double)most.of[KV_WINDOW]) / global;
    }
    return (floor(pages) - SURE_SLOTS) * PAGE_TOKENS;
}

/* Where memory is short, long requests are served by taking pages from the windows: for a whole
 * context, as far as half the memory goes. With no global layer, long requests cost nothing. */
static double tokens_for_long_requests(const fata_model *m, double kv_bytes, footprint f) {
    double global = f.page_bytes[KV_GLOBAL];
    double spare =
        kv_bytes - f.page_bytes[KV_WINDOW] * (double)kv_window_pages_of_one(&m->kv_sizes);
    if (!m->kv_sizes.window || spare <= 0) {
        return 0;
    }
    return global > 0 ? MIN((floor(MIN(spare, kv_bytes / 2) / global) - SURE_SLOTS) * PAGE_TOKENS,
                            (double)m->max_context)
                      : (double)(SURE_SLOTS * m->max_context);
}

static double unreserved_bytes(const fata_model *m) {
    double budget = free_bytes(m);
    return budget - (device_uses_host_memory(&m->device)
                         ? 0
                         : MAX(GPU_SPARE_BYTES * m->backend->rank_count, GPU_SPARE_SHARE * budget));
}

/* The default takes only a modest share of host memory, and of a GPU that also holds the caller's
 * own model. */
int64_t memory_default_kv_tokens(const fata_model *m, int64_t *window_pages) {
    int64_t positions = m->buckets[0].step.positions;
    footprint f = own_footprint(m);
    double budget = unreserved_bytes(m) - f.weight_bytes;
    int64_t most = m->info.max_batch * m->max_context;
    double least = SMALL_KV_TOKENS;
    if (device_uses_host_memory(&m->device)) {
        /* In host memory, a KV cache that does not fit gets the process killed, with no error. */
        least = MIN(least, MAX(tokens_in(m, HOST_SHARE * budget, f), LEAST_KV_TOKENS));
    }
    if (m->has_external_weights || device_uses_host_memory(&m->device)) {
        budget /= MODEST_SHARE;
        most = MIN(most, MAX(positions, MODEST_KV_TOKENS));
    }
    double even = MAX(tokens_in(m, budget, f), least);
    double tokens = MIN(MAX(even, tokens_for_long_requests(m, budget, f)), (double)most);
    page_counts pages = kv_pages_needed(&m->kv_sizes, (int64_t)tokens, m->info.max_batch);
    double left = budget - f.page_bytes[KV_GLOBAL] * (double)pages.of[KV_GLOBAL];
    *window_pages = tokens > even ? (int64_t)ceil(left / f.page_bytes[KV_WINDOW]) : INT64_MAX;
    return (int64_t)tokens;
}

int64_t memory_most_kv_tokens(const fata_model *m) {
    const mugraph *layouts = m->buckets[0].plan.mugraph;
    int64_t most_bytes = m->backend->target.most_cache_bytes;
    page_counts all = kv_pages_needed(&m->kv_sizes, INT64_MAX / 2, m->info.max_batch);
    int64_t most = INT64_MAX;
    for (int i = 0; i < layouts->tensors.count && most_bytes; i++) {
        const mu_tensor *t = &layouts->tensors.at[i];
        int64_t pages = t->layout.page_length ? most_bytes / layout_bytes(&t->layout) : 0;
        if (pages > SURE_SLOTS && pages < all.of[tensor_kv_kind(m->buckets[0].step.graph, t)]) {
            most = MIN(most, (pages - SURE_SLOTS) * PAGE_TOKENS);
        }
    }
    return most;
}

fata_status memory_check(const fata_model *m, fata_error *err) {
    double needed = own_footprint(m).weight_bytes;
    double budget = device_uses_host_memory(&m->device) ? free_bytes(m) : INFINITY;
    return needed <= budget ? FATA_OK
                            : FAIL(err, FATA_NO_MEMORY,
                                   "the model needs %.2f GB for weights, but the machine or its "
                                   "container has %.2f GB; --weights int8 and int4 take less",
                                   needed / 1e9, budget / 1e9);
}

/* The footprint that the model would have in another weight format. */
static bool footprint_as(fata_model *m, const char *format, footprint *out) {
    format_choice own = m->source.formats;
    arena scratch = {0};
    step_graph step;
    bool built = formats_read(format, &m->source.formats, NULL) == FATA_OK &&
                 model_build_step(&m->source, 1, &scratch, &step, NULL) == FATA_OK;
    if (built) {
        mugraph *layouts = ARENA_NEW(&scratch, mugraph, 1);
        fuse_graph(step.graph, &m->backend->target.fuse, &scratch, layouts);
        *out = footprint_of(m, &step, layouts);
    }
    m->source.formats = own;
    arena_free(&scratch);
    return built;
}

static double total_bytes(const fata_model *m, footprint f, int64_t kv_tokens) {
    page_counts pages = kv_tokens == m->kv_tokens
                            ? m->kv_sizes.pages
                            : kv_pages_needed(&m->kv_sizes, kv_tokens, m->info.max_batch);
    return f.weight_bytes + f.slice_bytes + f.page_bytes[KV_GLOBAL] * (double)pages.of[KV_GLOBAL] +
           f.page_bytes[KV_WINDOW] * (double)pages.of[KV_WINDOW];
}

/* Appends the options with which this footprint would fit, if any would. `format` is NULL for the
 * model's own. Returns whether the KV cache keeps its full size. */
static bool suggest(const fata_model *m, const char *format, footprint f, double budget,
                    strbuf *out) {
    bool whole = total_bytes(m, f, m->kv_tokens) <= budget;
    double tokens =
        whole ? (double)m->kv_tokens : tokens_in(m, budget - f.weight_bytes - f.slice_bytes, f);
    if (tokens > 0) {
        strbuf_puts(out, out->length ? ", or" : "it would fit with");
        if (format) {
            strbuf_printf(out, " --weights %s", format);
        }
        strbuf_printf(out, " --kv-tokens %" PRId64, (int64_t)tokens);
    }
    return whole;
}

fata_status memory_advise(fata_model *m, fata_status status, fata_error *err) {
    if (status != FATA_NO_MEMORY || !err || !m->device.on_gpu || !m->buckets ||
        !m->buckets[0].planned) {
        return status;
    }
    footprint least = own_footprint(m);
    double needed = total_bytes(m, least, m->kv_tokens);
    /* If the tensors were allocated and something later failed, their memory counts as free. */
    bool taken = !m->backend->processes.count && m->tensors.memories[m->backend->rank_count - 1];
    double budget =
        (free_bytes(m) + (taken ? needed - least.slice_bytes : 0)) * (1 - GPU_SPARE_SHARE);
    if (needed <= budget) {
        return status;
    }
    static const format_kind smaller[] = {FORMAT_INT8, FORMAT_INT4};
    strbuf advice = {0};
    bool whole = suggest(m, NULL, least, budget, &advice);
    for (int i = 0; i < COUNT_OF(smaller) && !whole; i++) {
        const char *format = format_table[smaller[i]].name;
        footprint f;
        if (footprint_as(m, format, &f) && f.weight_bytes < least.weight_bytes) {
            least = f;
            whole = suggest(m, format, f, budget, &advice);
        }
    }
    if (!advice.length) {
        strbuf_printf(
            &advice,
            "even the smallest format and KV cache take %.2f GB, so free the GPU's memory, "
            "or use --device cpu",
            total_bytes(m, least, PAGE_TOKENS) / 1e9);
    }
    fata_error cause = *err;
    error_set(err, "%s; %s", cause.message, advice.text);
    strbuf_free(&advice);
    return status;
}
