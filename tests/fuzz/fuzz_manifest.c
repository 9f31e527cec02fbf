/* A model's manifest. What is printed of it must read back the same. It is then bound, with an
 * adapter and without, instantiated and compiled. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "compile/compile.h"
#include "harness.h"
#include "ir/text/manifest_text.h"
#include "model/model.h"

static void check_printing(const manifest *m, arena *a) {
    strbuf texts[2] = {0};
    manifest again;
    fata_error err;
    manifest_print(m, &texts[0]);
    EXPECT(manifest_parse(texts[0].text, texts[0].length, a, &again, &err) == FATA_OK);
    manifest_print(&again, &texts[1]);
    EXPECT(strcmp(texts[0].text, texts[1].text) == 0);
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
}

void fuzz(part input) {
    put_file("config.json", (part){"{}", 2});
    put_file(MANIFEST_FILE, input);
    char name[PATH_MAX];
    snprintf(name, sizeof name, "random:%s", scratch_folder());
    model_request request = {.lora = input.length % 2 ? "random:2" : NULL};
    model_source m;
    step_graph step;
    fata_error err;
    if (accepted(model_open(name, &request, &m, &err), err.message) &&
        accepted(model_build_step(&m, 2, &m.arena, &step, &err), err.message)) {
        check_printing(&m.manifest, &m.arena);
        compile_target target = cpu_target(3);
        accepted(compile_graph(step.graph, &target, COMPILE_UNVERIFIED, &m.arena, &(plan){0}, &err),
                 err.message);
    }
    model_close(&m);
}
