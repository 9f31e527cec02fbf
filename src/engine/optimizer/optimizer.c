#include "engine/optimizer/optimizer.h"

#include "base/util.h"
#include "compile/compile.h"

fata_status optimizer_look_up(optimizer *o, const graph *g, const compile_target *target,
                              const backend *device, fata_error *err) {
    fata_optimization *options = o->options;
    o->result = tuning_locate(g, target, &o->arena);
    o->result.form = tuning_form_of(g);
    tuning stored = o->result;
    fata_status status = tuning_read(&stored, &o->arena, options->again ? NULL : err);
    if (status != FATA_OK) {
        return options->again ? FATA_OK : status;
    }
    bool may_reuse = !options->again && !options->no_default && !options->no_pruning;
    /* A result that was timed on a device is never replaced by an estimate. */
    bool stored_is_better = !device && stored.timed_on;
    if (stored_is_better && !may_reuse) {
        return FAIL(err, FATA_INVALID,
                    "%s was timed on %s, and an estimate would replace it; optimize on that "
                    "device, or delete the file",
                    stored.path, stored.timed_on);
    }
    bool same_device =
        !device || (stored.timed_on && strcmp(stored.timed_on, device->description) == 0);
    bool has_more_time = stored.cut_at_seconds > 0 && o->seconds > stored.cut_at_seconds;
    bool serves =
        stored.complete && same_device && !has_more_time && !tuning_is_outdated(&stored, g);
    options->reused = stored.launch_count && may_reuse && (stored_is_better || serves);
    if (options->reused) {
        plan usable;
        o->result = stored;
        TRY(compile_tuned(&stored, 0, g, target, COMPILE_UNVERIFIED, &o->arena, &usable, err));
    } else {
        o->result.timed_on = device ? arena_printf(&o->arena, "%s", device->description) : NULL;
        o->result.complete = !options->no_default && !options->no_pruning;
    }
    return FATA_OK;
}

tuner_setup optimizer_begin(optimizer *o) {
    int64_t now_ns = clock_ns();
    int64_t allowed_ns = (int64_t)(o->seconds * 1e9);
    /* The search may take a third of the time. */
    o->budget.deadline_ns = now_ns + allowed_ns / 3;
    return (tuner_setup){
        .budget = &o->budget, .deadline_ns = now_ns + allowed_ns, .report = &o->report};
}
