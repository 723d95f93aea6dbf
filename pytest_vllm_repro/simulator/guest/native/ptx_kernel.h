/* What every kernel that was translated from PTX includes: its threads, their memory and their barriers. */
#include <setjmp.h>
#include <stdlib.h>

#include "host_kernel.h"

enum { LAUNCH_FAILED = 719, GONE = INT32_MAX, MOST_RESIDENT = 2048, MOST_IDLE_ROUNDS = 4096, MOST_POLLING_ROUNDS = 1 << 16, PASSES_PER_TURN = 64 };
/* A shared address has its block's rank in the cluster above bit 24. As a generic address it lies in this window. */
#define SHARED_WINDOW (0x7ffull << 52)

typedef struct Thread Thread;
typedef struct { uint32_t arrived, turn, counted, votes, voters; } Barrier;
typedef struct { Thread *lanes; uint32_t live, waiting; } Warp;
typedef struct Block { struct Cluster *cluster; uint32_t id[3], id_in_cluster[3], live; uint64_t rank; Barrier barriers[16]; Warp warps[32]; char *shared; } Block;
typedef struct Cluster { uint32_t id[3], live; Barrier barrier; Block blocks[16]; } Cluster;
struct Thread {
    Block *block;
    Warp *warp;
    uint32_t id[3], lane, resume, turn, cluster_turn, lanes_awaited;
    uint64_t registers[REGISTERS];
    _Alignas(64) char local[LOCAL_BYTES];
};

static const HostLaunch *launch;
static _Alignas(64) char statics[STATIC_BYTES];
static uint32_t clusters_in_grid[3], shared_bytes;
static uint64_t rounds, polling_rounds;
static Range known[16];
static int moved, polled;
static jmp_buf on_failure;

static void step(Thread *t);
static _Noreturn void fail(int error) { longjmp(on_failure, error); }
static inline uint64_t volume(const uint32_t shape[3]) { return (uint64_t)shape[0] * shape[1] * shape[2]; }
static void place_in(uint32_t id[3], const uint32_t shape[3], uint64_t flat) {
    id[0] = flat % shape[0], id[1] = flat / shape[0] % shape[1], id[2] = flat / shape[0] / shape[1];
}

__attribute__((noinline)) static void *in_shared(Thread *t, uint32_t address, uint32_t alignment) {
    uint32_t rank = address >> 24, offset = address & 0xffffff;
    if (offset >= shared_bytes || rank >= volume(launch->cluster)) fail(ILLEGAL_ADDRESS);
    if (offset & (alignment - 1)) fail(MISALIGNED_ADDRESS);
    return t->block->cluster->blocks[rank].shared + offset;
}

__attribute__((noinline)) static void *in_memory(Thread *t, uint64_t address, uint32_t alignment) {
#define IS_IN(array) (address - (uint64_t)(array) < sizeof(array))
    Range *range = known + (address >> 34) % 16;
    if (address - range->start >= range->end - range->start) {
        if (address - SHARED_WINDOW <= UINT32_MAX) return in_shared(t, address, alignment);
        if (IS_IN(t->local) || IS_IN(launch->parameters) || IS_IN(statics)) return (void *)address;
        if (!launch->reachable(address, range)) fail(ILLEGAL_ADDRESS);
    }
    if (address & (alignment - 1)) fail(MISALIGNED_ADDRESS);
    return (void *)address;
}

/* Each of these is a place at which `step` returns, and later goes on. */
#define PAUSE(number, statement) t->resume = number + 1; statement; case number + 1:
#define WAIT_UNTIL_AT(number, condition) PAUSE(number, moved = 1) if (!(condition)) return; moved = 1
#define WAIT_UNTIL(...) WAIT_UNTIL_AT(__COUNTER__, (__VA_ARGS__))
#define PAUSE_AT(number, statement) PAUSE(number, statement)
#define GIVE_WAY PAUSE_AT(__COUNTER__, moved = 1; return)
#define POLL PAUSE_AT(__COUNTER__, polled = 1; return)

#define FOR_EACH_LANE \
    for (int lane = 0; lane < 32; lane++) \
        for (Thread *t = warp->lanes + lane; t && mask >> lane & 1; t = NULL)
/* Lanes may meet at different instructions, and the last one knows only the registers of its own. */
#define REQUIRE_ONE_PLACE { uint32_t place = t->resume; FOR_EACH_LANE if (t->resume != place) fail(GAVE_UP); }
#define WITH_WARP(lanes, ...) \
    t->lanes_awaited = lanes, t->warp->waiting |= 1u << t->lane; \
    WAIT_UNTIL(!(t->warp->waiting >> t->lane & 1) || !(t->lanes_awaited & t->warp->live & ~t->warp->waiting)); \
    if (t->warp->waiting >> t->lane & 1) { \
        Warp *warp = t->warp; \
        const uint32_t mask = t->lanes_awaited & warp->live | 1u << t->lane; \
        warp->waiting &= ~mask; \
        __VA_ARGS__ \
    }

static uint32_t arrive(Barrier *barrier, int vote) { return barrier->arrived++, barrier->counted += vote, barrier->turn; }
static int has_passed(Barrier *barrier, uint32_t turn, uint32_t awaited) {
    if (barrier->turn == turn && barrier->arrived >= awaited)
        *barrier = (Barrier){.turn = turn + 1, .votes = barrier->counted, .voters = barrier->arrived};
    return barrier->turn != turn;
}

typedef struct { uint64_t expected : 20, pending : 20, phase : 1; int64_t bytes : 23; } MBarrier;
static int init_mbarrier(MBarrier *barrier, uint32_t count) { return *barrier = (MBarrier){count, count}, 0; }
static int update_mbarrier(MBarrier *barrier, uint32_t arrivals, int32_t bytes) {
    int phase = barrier->phase;
    barrier->bytes += bytes, barrier->pending -= arrivals, moved = 1;
    if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->expected, barrier->phase = !phase;
    return phase;
}

/* Returns the lane that a shuffle reads, or -1 where that lies outside its segment. */
enum { UP, DOWN, BFLY, IDX };
static inline int source_lane(int mode, int lane, uint32_t offset, uint32_t clamp) {
    int segment = clamp >> 8 & 31, last = lane & segment | clamp & 31 & ~segment, by = offset & 31;
    int from = mode == UP ? lane - by : mode == DOWN ? lane + by : mode == BFLY ? lane ^ by : lane & segment | by & ~segment;
    return (mode == UP ? from >= last : from <= last) ? from : -1;
}

static double dot(const float *left, const float *right, int depth) {
    double sum = 0;
    for (int place = 0; place < depth; place++) sum += (double)left[place] * right[place];
    return sum;
}

static void leave(Thread *t) {
    /* The cluster's barrier awaits the live threads, so one that has arrived must not count twice. */
    Barrier *barrier = &t->block->cluster->barrier;
    barrier->arrived -= t->cluster_turn == barrier->turn + 1, polling_rounds = 0;
    t->resume = GONE, t->warp->live &= ~(1u << t->lane), t->block->live--, t->block->cluster->live--, moved = 1;
}

/* The lanes that are furthest behind go first, so that they meet again after a branch, as on a card. */
static int run_warp(Warp *warp) {
    int any_moved = 0;
    for (uint32_t pass = 0, floor = 0; pass < PASSES_PER_TURN || floor; pass++) {
        uint32_t lowest = GONE;
        for (Thread *t = warp->lanes; t < warp->lanes + 32; t++)
            if (t->resume >= floor && t->resume < lowest) lowest = t->resume;
        if (lowest == GONE) break;
        moved = 0;
        for (Thread *t = warp->lanes; t < warp->lanes + 32; t++)
            if (t->resume == lowest) step(t);
        floor = moved && pass < PASSES_PER_TURN ? 0 : lowest + 1, any_moved |= moved;
        if (pass > 2 * PASSES_PER_TURN) break;
    }
    return any_moved;
}

static Cluster *start_cluster(uint64_t number) {
    size_t blocks = volume(launch->cluster), threads = volume(launch->block), warps = (threads + 31) / 32;
    size_t head = (sizeof(Cluster) + 1023) / 1024 * 1024, block_bytes = shared_bytes + warps * 32 * sizeof(Thread);
    Cluster *cluster = memset(aligned_alloc(1024, head + blocks * block_bytes), 0, sizeof *cluster);
    place_in(cluster->id, clusters_in_grid, number);
    cluster->live = blocks * threads;
    for (size_t rank = 0; rank < blocks; rank++) {
        Block *block = cluster->blocks + rank;
        block->cluster = cluster, block->live = threads, block->rank = rank;
        block->shared = memset((char *)cluster + head + rank * block_bytes, 0, shared_bytes);
        place_in(block->id_in_cluster, launch->cluster, rank);
        for (int axis = 0; axis < 3; axis++) block->id[axis] = cluster->id[axis] * launch->cluster[axis] + block->id_in_cluster[axis];
        for (size_t flat = 0; flat < warps * 32; flat++) {
            Thread *t = (Thread *)(block->shared + shared_bytes) + flat;
            t->block = block, t->warp = block->warps + flat / 32, t->lane = flat % 32, t->resume = flat < threads ? 0 : GONE;
            t->cluster_turn = 0;
            t->warp->lanes = t - t->lane, t->warp->live |= (uint32_t)(flat < threads) << t->lane;
            place_in(t->id, launch->block, flat);
        }
    }
    return cluster;
}

/* Clusters run one after the other. Another one joins them only while they seem to be waiting for it. */
int run_grid(const HostLaunch *launched) {
    static Cluster *resident[MOST_RESIDENT];
    static size_t count;
    launch = launched, count = polling_rounds = 0;
    shared_bytes = (STATIC_SHARED_BYTES + launch->shared_bytes + 2047) / 1024 * 1024;
    for (int axis = 0; axis < 3; axis++) clusters_in_grid[axis] = launch->grid[axis] / launch->cluster[axis];
    memset(known, 0, sizeof known);
    int error = setjmp(on_failure);
    for (uint64_t started = 0, idle = 0; !error && (count || started < volume(clusters_in_grid)); rounds++) {
        int may_wait = !count || idle > 1 || (polled && rounds % 256 == 0);
        if (may_wait && count < MOST_RESIDENT && started < volume(clusters_in_grid)) resident[count++] = start_cluster(started++);
        if (idle++ > MOST_IDLE_ROUNDS || (polling_rounds += polled) > MOST_POLLING_ROUNDS) fail(GAVE_UP);
        polled = 0;
        for (size_t place = 0; place < count; place++) {
            Cluster *cluster = resident[place];
            for (Block *block = cluster->blocks; block < cluster->blocks + volume(launch->cluster); block++)
                for (Warp *warp = block->warps; warp < block->warps + 32 && warp->lanes; warp++)
                    if (warp->live && run_warp(warp)) idle = 0;
            if (!cluster->live) free(cluster), resident[place--] = resident[--count];
        }
    }
    while (count) free(resident[--count]);
    return error;
}
