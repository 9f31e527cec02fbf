/* The public calls that change an open model: its lent weights, and its generation config. */
#include "engine/engine.h"
#include "engine/scheduler/prefill.h"

static bool graphs_are_equal(const graph *a, const graph *b) {
    strbuf texts[2] = {0};
    graph_print(a, &texts[0]);
    graph_print(b, &texts[1]);
    bool equal = strcmp(texts[0].text, texts[1].text) == 0;
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
    return equal;
}

/* A loaded step holds addresses. Its plan and its compiled code do not, so both serve again. */
static void unload_steps(fata_model *m) {
    for (int i = 0; i < BUCKET_COUNT; i++) {
        if (m->buckets[i].program) {
            m->backend->calls->unload(m->buckets[i].program);
            m->buckets[i].program = NULL;
        }
    }
    m->last_run = NULL;
}

/* `step` is of the new weights. */
static fata_status take_weights(fata_model *m, const step_graph *step, fata_error *err) {
    if (!graphs_are_equal(step->graph, m->buckets[0].step.graph)) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the weights have other types or ties than at first; open the model again");
    }
    pages_forget(&m->pages);
    bool moved = false;
    fata_status status = tensors_update(&m->tensors, step, &moved, err);
    if (moved) {
        unload_steps(m);
        engine_prefill_bind(m);
    }
    return status;
}

fata_status fata_update_weights(fata_model *model, const fata_weight *weights, size_t count,
                                fata_error *err) {
    REQUIRE(model);
    TRY(engine_check_idle(model, __func__, err));
    if (!model->borrows) {
        return FAIL(err, FATA_INVALID, "%s: the model was not opened on a caller's weights",
                    __func__);
    }
    model_source *source = &model->source;
    checkpoint *first = source->checkpoint;
    head_match head = source->head;
    arena scratch = {0};
    step_graph step;
    fata_status status;
    source->head = HEAD_UNCOMPARED;
    TRY_OR_DONE(
        checkpoint_open_external(source->config.source, weights, count, &source->checkpoint, err));
    TRY_OR_DONE(model_build_step(source, 1, &scratch, &step, err));
    status = take_weights(model, &step, err);
done:
    /* Later graphs take only names, shapes and ties from it, and those have not changed. */
    checkpoint_close(source->checkpoint);
    source->checkpoint = first;
    source->head = head;
    arena_free(&scratch);
    return status;
}

fata_status fata_update_generation_config(fata_model *model, const char *text, fata_error *err) {
    REQUIRE(model);
    REQUIRE(text);
    TRY(engine_check_idle(model, __func__, err));
    return model_set_generation(&model->source, text, err);
}
