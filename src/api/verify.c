/* Compares the programs in two files. */
#include "verify/verify.h"

#include "engine/arguments.h"
#include "ir/text/parse.h"

enum { SEED = 1 };

fata_status fata_verify(const char *path_a, const char *path_b, fata_verdict *result, char **detail,
                        fata_error *err) {
    REQUIRE(path_a);
    REQUIRE(path_b);
    REQUIRE(result);
    *result = FATA_NOT_PROVED;
    if (detail) {
        *detail = NULL;
    }
    arena programs = {0};
    graph *a;
    graph *b;
    verdict found;
    fata_status status;
    TRY_OR_DONE(program_read(path_a, &programs, &a, err));
    TRY_OR_DONE(program_read(path_b, &programs, &b, err));
    TRY_OR_DONE(verify_programs(a, b, SEED, &found, err));
    *result = found.verdict;
    if (detail) {
        *detail = xstrdup(found.detail);
    }
done:
    arena_free(&programs);
    return status;
}
