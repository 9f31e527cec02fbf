/* fata doctor: what this machine offers. */
#include <string.h>

#include "app/characters.h"
#include "cli/command.h"

static bool doctor(const arguments *args) {
    (void)args;
    char *report = fata_doctor();
    print_safely(report, strlen(report));
    fata_free(report);
    return true;
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Show what was found of the driver, GPUs, NVRTC, cuBLAS and the CPU",
    .run = doctor,
};
