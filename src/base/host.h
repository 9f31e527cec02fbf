/* What this process may use of the machine: its affinity, and the limits of its control groups, v1
 * or v2, which is how containers, systemd and Slurm set theirs. Each call looks afresh. */
#ifndef FATA_BASE_HOST_H
#define FATA_BASE_HOST_H

#include <stdint.h>

/* The machine's memory, or the limit if that is less. */
int64_t host_memory_bytes(void);
/* The physical cores that this process may run on. */
int host_cores(void);
/* The processors' worth of time that its group may take, rounded up; INT32_MAX with no limit. */
int host_cpu_quota(void);

#endif
