#include "base/host.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/util.h"

/* Reads the number at `index` among the words of a one-line file. Returns NAN if there is
 * none, as for "max" or -1. */
static double read_number(arena *a, const char *folder, const char *name, int index) {
    char line[64];
    FILE *file = fopen(arena_printf(a, "%s/%s", folder, name), "re");
    char *word = file ? fgets(line, sizeof line, file) : NULL;
    if (file) {
        fclose(file);
    }
    for (; word && index > 0; index--) {
        strsep(&word, " ");
    }
    return word && *word >= '0' && *word <= '9' ? (double)strtoull(word, NULL, 10) : NAN;
}

static bool lists(const char *list, const char *word) {
    size_t length = strlen(word);
    for (const char *at = list; (at = strstr(at, word)); at += length) {
        if ((at == list || at[-1] == ',') && (at[length] == ',' || !at[length])) {
            return true;
        }
    }
    return false;
}

/* Finds this process's cgroup for the controller. A v1 hierarchy that lists the controller wins
 * over the v2 hierarchy. */
static const char *find_group(arena *a, const char *controller, bool *is_v1) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    const char *group = NULL;
    char *line = NULL;
    size_t capacity = 0;
    *is_v1 = false;
    while (file && !*is_v1 && getline(&line, &capacity, file) > 0) {
        /* ID:CONTROLLERS:PATH */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && (!*controllers || lists(controllers, controller))) {
            *is_v1 = *controllers != '\0';
            group = arena_strndup(a, rest, strcspn(rest, "\n"));
        }
    }
    free(line);
    if (file) {
        fclose(file);
    }
    return group;
}

/* mountinfo writes a space or a backslash in a path as three octal digits. */
static char *unescape(char *path) {
    char *to = path;
    for (const char *from = path; *from; from++) {
        if (*from == '\\' && strspn(from + 1, "01234567") >= 3) {
            *to++ = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
            from += 3;
        } else {
            *to++ = *from;
        }
    }
    *to = '\0';
    return path;
}

typedef double (*limit_reader)(arena *a, const char *folder);

/* `line` is from mountinfo: "ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE OPTIONS". A
 * container may see only the cgroups below ROOT. Returns the lowest limit of `group` and its
 * visible ancestors. */
static double limit_in_mount(arena *a, char *line, const char *group, const char *v1_controller,
                             limit_reader read_limit) {
    char *tail = strstr(line, " - ");
    char *fields[5];
    for (int i = 0; i < COUNT_OF(fields); i++) {
        fields[i] = strsep(&line, " ");
    }
    if (!tail || !line || line > tail) {
        return INFINITY;
    }
    tail += strlen(" - ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    bool serves = v1_controller ? strcmp(type, "cgroup") == 0 && tail &&
                                      lists(strsep(&tail, "\n"), v1_controller)
                                : strcmp(type, "cgroup2") == 0;
    const char *root = unescape(fields[3]);
    size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (!serves || strncmp(group, root, hidden) != 0 || (group[hidden] && group[hidden] != '/')) {
        return INFINITY;
    }
    const char *mount_point = unescape(fields[4]);
    char *below = arena_printf(a, "%s/", group + hidden);
    double least = INFINITY;
    for (char *slash; (slash = strrchr(below, '/'));) {
        *slash = '\0';
        least = fmin(least, read_limit(a, arena_printf(a, "%s%s", mount_point, below)));
    }
    return least;
}

static double group_limit(const char *controller, limit_reader read_limit) {
    arena a = {0};
    bool is_v1;
    const char *group = find_group(&a, controller, &is_v1);
    FILE *mounts = group ? fopen("/proc/self/mountinfo", "re") : NULL;
    double least = INFINITY;
    char *line = NULL;
    size_t capacity = 0;
    while (mounts && getline(&line, &capacity, mounts) > 0) {
        least = fmin(least, limit_in_mount(&a, line, group, is_v1 ? controller : NULL, read_limit));
    }
    free(line);
    if (mounts) {
        fclose(mounts);
    }
    arena_free(&a);
    return least;
}

/* fmin ignores the NAN of an absent limit. memory.high counts as a limit because the kernel
 * throttles a cgroup heavily above it. */
static double memory_limit(arena *a, const char *folder) {
    return fmin(
        read_number(a, folder, "memory.limit_in_bytes", 0),
        fmin(read_number(a, folder, "memory.max", 0), read_number(a, folder, "memory.high", 0)));
}

static double cpu_limit(arena *a, const char *folder) {
    return fmin(read_number(a, folder, "cpu.cfs_quota_us", 0) /
                    read_number(a, folder, "cpu.cfs_period_us", 0),
                read_number(a, folder, "cpu.max", 0) / read_number(a, folder, "cpu.max", 1));
}

int64_t host_memory_bytes(void) {
    double machine = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (int64_t)fmin(machine, group_limit("memory", memory_limit));
}

int host_cpu_quota(void) {
    return (int)fmin(fmax(ceil(group_limit("cpu", cpu_limit)), 1), INT32_MAX);
}

/* Each physical core is identified by the first of its hardware threads. */
int host_cores(void) {
    cpu_set_t allowed;
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return 1;
    }
    arena a = {0};
    CPU_ZERO(&cores);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed)) {
            const char *folder = arena_printf(&a, "/sys/devices/system/cpu/cpu%zu/topology", cpu);
            double first = read_number(&a, folder, "thread_siblings_list", 0);
            CPU_SET(first < CPU_SETSIZE ? (size_t)first : cpu, &cores);
        }
    }
    arena_free(&a);
    return CPU_COUNT(&cores);
}
