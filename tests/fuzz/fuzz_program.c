/* A tensor program. What is printed of it must read back the same, and it is compiled. */
#include <string.h>

#include "backend/cpu/cpu.h"
#include "compile/compile.h"
#include "harness.h"
#include "ir/text/parse.h"

static void check_printing(const graph *g, arena *a) {
    strbuf first = {0};
    strbuf second = {0};
    graph *again;
    fata_error err;
    graph_print(g, &first);
    if (program_parse(first.text, first.length, a, &again, &err) != FATA_OK) {
        give_up(err.message);
    }
    graph_print(again, &second);
    EXPECT(strcmp(first.text, second.text) == 0);
    strbuf_free(&first);
    strbuf_free(&second);
}

void fuzz(part input) {
    arena a = {0};
    graph *g;
    fata_error err;
    if (accepted(program_parse(input.at, input.length, &a, &g, &err), err.message)) {
        check_printing(g, &a);
        compile_target target = cpu_target(3);
        accepted(compile_graph(g, &target, COMPILE_UNVERIFIED, &a, &(plan){0}, &err), err.message);
    }
    arena_free(&a);
}
