/* How the simulator calls a kernel that was translated for the host. */
#pragma once
#include <stdint.h>

typedef struct { uint64_t start, end; } Range;
/* True if the device can reach the address; `range` then holds the allocation around it. */
typedef int Reachable(uint64_t address, Range *range);

/* A launch of a kernel that was translated from PTX. Its `run_grid` returns CUDA's error code, or GAVE_UP. */
typedef struct { uint32_t grid[3], block[3], cluster[3], shared_bytes; Reachable *reachable; char parameters[4096]; } HostLaunch;
enum { GAVE_UP = -1 };
