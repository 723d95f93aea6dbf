/* Which bytes of device memory have no values. They read as zeros, and their pages cost no RAM. */
#include "simulator.h"

static Range *missing; /* These are sorted, and do not touch each other. */
static size_t room;
size_t simulator_missing_ranges;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t first_ending_after(uint64_t address) {
    size_t low = 0, high = simulator_missing_ranges;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (missing[middle].end <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* The first range that overlaps these bytes, or an empty one. */
static Range overlap(const void *address, size_t size) {
    Range found = {0};
    if (!simulator_missing_ranges || !size) return found;
    pthread_mutex_lock(&lock);
    size_t place = first_ending_after((uint64_t)address);
    if (place < simulator_missing_ranges && missing[place].start < (uint64_t)address + size) found = missing[place];
    pthread_mutex_unlock(&lock);
    return found;
}

static void mark(Range range, int is_missing) {
    pthread_mutex_lock(&lock);
    size_t first = first_ending_after(range.start - 1), after = first, count = 0;
    while (after < simulator_missing_ranges && missing[after].start <= range.end) after++;
    Range whole = range, parts[2];
    if (after > first && missing[first].start < whole.start) whole.start = missing[first].start;
    if (after > first && missing[after - 1].end > whole.end) whole.end = missing[after - 1].end;
    if (is_missing) parts[count++] = whole;
    if (!is_missing && whole.start < range.start) parts[count++] = (Range){whole.start, range.start};
    if (!is_missing && whole.end > range.end) parts[count++] = (Range){range.end, whole.end};
    if (simulator_missing_ranges + 2 > room) missing = realloc(missing, (room = 2 * room + 64) * sizeof *missing);
    memmove(missing + first + count, missing + after, (simulator_missing_ranges - after) * sizeof *missing);
    memcpy(missing + first, parts, count * sizeof *missing);
    simulator_missing_ranges += count - (after - first);
    pthread_mutex_unlock(&lock);
}

int simulator_lacks_values(const void *address, size_t size) { return overlap(address, size).end != 0; }

void simulator_give_values(const void *address, size_t size) {
    if (simulator_lacks_values(address, size)) mark((Range){(uint64_t)address, (uint64_t)address + size}, 0);
}

void simulator_drop_values(void *address, size_t size) {
    Range range = {(uint64_t)address, (uint64_t)address + size}, known = overlap(address, size);
    if (!size || (known.start <= range.start && range.end <= known.end)) return;
    /* The host writes to its own memory unseen, so a mark there could never be taken back. */
    if (zero_what_is_mapped(address, size)) mark(range, 1);
}
