/* The times of the tasks in a model's last step. */
#include "compile/profile.h"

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
    return profile_last_step(model->backend, &b->plan, b->program, trace_json, table, err);
}
