/* The times of the tasks in a model's last step. */
#include "compile/profile.h"

#include <stdlib.h>

#include "engine/engine.h"

fata_status fata_profile(fata_model *model, char **trace_json, char **table, fata_error *err) {
    REQUIRE(model);
    REQUIRE(trace_json);
    REQUIRE(table);
    *trace_json = *table = NULL;
    const bucket *b = model->last_run;
    if (!model->options.profile) {
        return FAIL(err, FATA_INVALID, "the model was opened without the option profile");
    }
    if (!b) {
        return FAIL(err, FATA_INVALID, "the model has not run a step yet");
    }
    task_time *times = xcalloc((size_t)b->plan.tasks.count, sizeof *times);
    fata_status status = model->backend->calls->task_times(b->program, times, err);
    if (status == FATA_OK) {
        strbuf trace = {0};
        strbuf rows = {0};
        profile_write(&b->plan, times, &trace, &rows);
        *trace_json = strbuf_take(&trace);
        *table = strbuf_take(&rows);
    }
    free(times);
    return status;
}
