/* The memory and cores that this process may use, given its CPU affinity and the limits of its
 * cgroups (v1 or v2), which containers, systemd and Slurm set. Nothing is cached between calls. */
#ifndef FATA_BASE_HOST_H
#define FATA_BASE_HOST_H

#include <stdint.h>

/* The machine's memory, or the limit if that is less. */
int64_t host_memory_bytes(void);
/* The physical cores that this process may run on. */
int host_cores(void);
/* The cgroup's CPU quota in processors, rounded up, or INT32_MAX if it has none. */
int host_cpu_quota(void);

#endif
