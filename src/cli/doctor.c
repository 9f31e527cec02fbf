/* fata doctor: what this machine offers. */
#include <stdio.h>

#include "cli/command.h"

static bool doctor(const arguments *args) {
    (void)args;
    char *report = fata_doctor();
    fputs(report, stdout);
    fata_free(report);
    return true;
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Show what was found of the driver, GPUs, NVRTC, cuBLAS and the CPU",
    .run = doctor,
};
