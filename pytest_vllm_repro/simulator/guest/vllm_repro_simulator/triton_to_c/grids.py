"""C for `run_grid`, which runs the kernel's function `f0` for the programs of a grid.

Each of the launch's parameters has eight bytes in `slots`, and the storage of its tensor in `own`.
"""

START = """\
int run_grid(uint64_t *slots, const Range *own, const uint32_t grid[3], Reachable *reachable) {{
    void *parameters[] = {{{addresses}0}};
    storages = own;
    memset(known, 0, sizeof known);
    return run_programs(parameters, grid, reachable);
}}
"""
# For checks alone. The last program has the highest addresses and comes first. The others are spread over the
# grid, and the next launch goes on where this one stopped, so a model's layers check different programs.
# Only the first of them gets the whole budget.
SAMPLED = """\
static int run_programs(void **parameters, const uint32_t grid[3], Reachable *reachable) {
    static uint64_t turn, previous_count;
    const uint64_t count = (uint64_t)grid[0] * grid[1] * grid[2], prime = 2305843009213693951ull;
    int error = 0;
    budget = count == previous_count ? BUDGET / 16 : BUDGET;
    previous_count = count;
    for (uint64_t step = 0; step <= count && !error; step++) {
        uint64_t at = step ? (unsigned __int128)turn++ * prime % count : count - 1;
        uint32_t id[3] = {at % grid[0], at / grid[0] % grid[1], at / grid[0] / grid[1]};
        error = (budget -= 16) < 0 ? BUDGET_SPENT : f0(parameters, id, grid, reachable);
    }
    return error;
}
"""
ONE_BY_ONE = """\
static int run_programs(void **parameters, const uint32_t grid[3], Reachable *reachable) {
    uint32_t id[3];
    int error = 0;
    for (id[2] = 0; id[2] < grid[2]; id[2]++)
        for (id[1] = 0; id[1] < grid[1]; id[1]++)
            for (id[0] = 0; id[0] < grid[0]; id[0]++)
                if ((error = f0(parameters, id, grid, reachable))) return error;
    return 0;
}
"""
# For programs that wait for each other: each has a stack of its own, and gives way while it waits.
TAKING_TURNS = """\
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#define STACK_BYTES (64 << 20)
typedef struct { ucontext_t context; void **parameters; uint32_t id[3]; int result; } Turn;
static ucontext_t scheduler;
static Turn *turn;
static const uint32_t *whole_grid;
static Reachable *reaches;
static void take_turn(void) { turn->result = f0(turn->parameters, turn->id, whole_grid, reaches); }
static void give_way(void) { swapcontext(&turn->context, &scheduler); }
static int run_programs(void **parameters, const uint32_t grid[3], Reachable *reachable) {
    size_t count = (size_t)grid[0] * grid[1] * grid[2], left = count;
    Turn **turns = calloc(count, sizeof *turns);
    int error = 0;
    whole_grid = grid, reaches = reachable;
    for (size_t step = 0; left; step++) {
        size_t at = step % count;
        if (step < count) {
            int how = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            turn = turns[at] = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, how, -1, 0);
            uint32_t x = at % grid[0], y = at / grid[0] % grid[1], z = at / grid[0] / grid[1];
            *turn = (Turn){.parameters = parameters, .id = {x, y, z}, .result = -1 /* not yet */};
            getcontext(&turn->context);
            turn->context.uc_stack = (stack_t){.ss_sp = turn + 1, .ss_size = STACK_BYTES - sizeof *turn};
            turn->context.uc_link = &scheduler;
            makecontext(&turn->context, take_turn, 0);
        }
        if (!(turn = turns[at])) continue;
        if (!error) swapcontext(&scheduler, &turn->context);
        if (turn->result > 0) error = turn->result;
        if (error || !turn->result) munmap(turn, STACK_BYTES), turns[at] = 0, left--;
    }
    free(turns);
    return error;
}
"""
