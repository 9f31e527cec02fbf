/* For LD_PRELOAD. What the process opens under /proc and /sys comes from under FATA_FAKE_ROOT, and
 * it seems to run on the first FATA_FAKE_CPUS processors. */
#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

EXPORTED FILE *fopen(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    char moved[PATH_MAX];
    snprintf(moved, sizeof moved, "%s%s", getenv("FATA_FAKE_ROOT"), path);
    return real(strncmp(path, "/proc/", 6) == 0 || strncmp(path, "/sys/", 5) == 0 ? moved : path,
                mode);
}

EXPORTED int sched_getaffinity(pid_t process, size_t size, cpu_set_t *set) {
    (void)process;
    const char *count = getenv("FATA_FAKE_CPUS");
    CPU_ZERO_S(size, set);
    for (size_t cpu = 0; count && cpu < strtoul(count, NULL, 10); cpu++) {
        CPU_SET_S(cpu, size, set);
    }
    return 0;
}
