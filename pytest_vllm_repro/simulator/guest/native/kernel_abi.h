/* How the simulator calls a Triton kernel that was translated for the host. */
#pragma once
#include <stdint.h>

typedef struct { uint64_t start, end; } Range;
/* True if the device can reach the address; `range` then holds the allocation around it. */
typedef int Reachable(uint64_t address, Range *range);
