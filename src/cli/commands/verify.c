/* fata verify: whether two programs compute the same. */
#include <string.h>

#include "app/characters.h"
#include "cli/flags.h"
#include "cli/io.h"

static bool verify(const arguments *args) {
    static const char *const words[] = {
        [FATA_EQUAL] = "equal", [FATA_DIFFERENT] = "different", [FATA_NOT_PROVED] = "not proved"};
    fata_verdict verdict;
    char *detail;
    fata_error err;
    if (!succeeded(fata_verify(args->model, args->other, &verdict, &detail, &err), &err)) {
        return false;
    }
    printf("%s: ", words[verdict]);
    print_safely(detail, strlen(detail));
    fputc('\n', stdout);
    fata_free(detail);
    return verdict == FATA_EQUAL;
}

const command verify_command = {
    .name = "verify",
    .summary = "Decide whether two .fata programs are equal",
    .operands = {"PROGRAM", "SECOND_PROGRAM"},
    .run = verify,
};
