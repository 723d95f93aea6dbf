/* Kernels. Every launch is checked as the driver checks it. The Python side submits its work, or translates its PTX. */
#include "simulator.h"

enum { WARP = 32, SLOT_BITS = 19, SLOTS = 1 << SLOT_BITS };
/* No simulated card has oversized shared memory. Triton 3.8 asks for it, and opts in as usual only if refused. */
enum { SHARED_MEMORY_MODE = 17 };
static Kernel *registered[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Kernel **slot_of(const void *entry) {
    size_t slot = (uint64_t)entry * 0x9E3779B97F4A7C15 >> (64 - SLOT_BITS);
    while (registered[slot] && registered[slot]->entry != entry) slot = (slot + 1) % SLOTS;
    return &registered[slot];
}

/* `entry` is a kernel's host stub, or a handle that the driver gave out. */
Kernel *kernel_at(const void *entry) { return *slot_of(entry); }

static Kernel *add_kernel(const void *entry, const char *name, Module *module) {
    Kernel *kernel = malloc(sizeof *kernel);
    *kernel = (Kernel){entry ? entry : kernel, name, module, .dynamic_shared_memory = -1};
    pthread_mutex_lock(&lock);
    *slot_of(kernel->entry) = kernel;
    pthread_mutex_unlock(&lock);
    return kernel;
}

int load_kernel(Kernel **kernel, Module *module, const char *name) {
    const Limits *limits = limits_in(module, name);
    if (!limits) return CUDA_ERROR_NOT_FOUND;
    return *kernel = add_kernel(NULL, limits->name, module), 0;
}

/* What nvcc's generated code calls when a library is loaded. */
Module *__cudaRegisterFatBinary(FatBinaryWrapper *wrapper) {
    Module *module = calloc(1, sizeof *module);
    return module->fat_binary = wrapper->fat_binary, module;
}
void __cudaRegisterFunction(Module *module, const void *entry, char *device_name, const char *name) {
    add_kernel(entry, name, module);
}
ANSWERS(__cudaRegisterFatBinaryEnd, 0)
ANSWERS(__cudaUnregisterFatBinary, 0)
ANSWERS(__cudaRegisterVar, 0)
ANSWERS(__cudaRegisterManagedVar, 0)
ANSWERS(__cudaRegisterHostVar, 0)
ANSWERS(__cudaInitModule, 1)

static const Limits *limits_of(Kernel *kernel) {
    static const Limits unstated = {.threads = MOST_THREADS};
    return kernel->limits ?: (kernel->limits = limits_in(kernel->module, kernel->name) ?: &unstated);
}

/* Each quarter of a multiprocessor has 16,384 registers, and a warp takes them in units of 256. */
static int warps_by_registers(Kernel *kernel) { return 16384 / (((limits_of(kernel)->registers ?: 1) + 7) / 8 * 256) * 4; }

static int dynamic_shared_memory(Kernel *kernel) {
    int by_default = DEFAULT_SHARED_MEMORY - limits_of(kernel)->shared_memory;
    return kernel->dynamic_shared_memory < 0 ? by_default : kernel->dynamic_shared_memory;
}

int kernel_attribute(Kernel *kernel, int attribute, int *value) {
    const Limits *limits = limits_of(kernel);
    int by_registers = warps_by_registers(kernel) * WARP;
#define IS(name, answer) case CU_FUNC_ATTRIBUTE_##name: return *value = answer, 0
    switch (attribute) {
        IS(MAX_THREADS_PER_BLOCK, by_registers < limits->threads ? by_registers : limits->threads);
        IS(SHARED_SIZE_BYTES, limits->shared_memory);
        IS(MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_shared_memory(kernel));
        IS(NUM_REGS, limits->registers ?: 64);
        IS(PTX_VERSION, code_for_card(kernel->module));
        IS(BINARY_VERSION, code_for_card(kernel->module));
    }
    return *value = 0, 0;
}

int set_kernel_attribute(Kernel *kernel, int attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        if (value < 0 || value > card.shared_memory_per_block - limits_of(kernel)->shared_memory) return cudaErrorInvalidValue;
        kernel->dynamic_shared_memory = value;
    }
    if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) kernel->allows_large_clusters = value;
    return attribute == SHARED_MEMORY_MODE ? cudaErrorInvalidValue : 0;
}

static long least(long a, long b) { return a < b ? a : b; }

int blocks_per_multiprocessor(Kernel *kernel, int threads, size_t shared_memory) {
    long warps = least(card.threads_per_multiprocessor / WARP, warps_by_registers(kernel));
    long bytes = shared_memory + limits_of(kernel)->shared_memory + reserved_shared_memory();
    long blocks = least(card.blocks_per_multiprocessor, warps / (((threads > 0 ? threads : 1) + WARP - 1) / WARP));
    return bytes ? least(blocks, card.shared_memory_per_multiprocessor / bytes) : blocks;
}

static const CUlaunchAttributeValue *option(const CUlaunchConfig *launched, CUlaunchAttributeID id) {
    for (unsigned place = 0; place < launched->numAttrs; place++)
        if (launched->attrs[place].id == id) return &launched->attrs[place].value;
    return NULL;
}

static dim3 cluster_of(Kernel *kernel, const CUlaunchConfig *launched) {
    const CUlaunchAttributeValue *given = option(launched, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    dim3 shape = given ? (dim3){given->clusterDim.x, given->clusterDim.y, given->clusterDim.z} : limits_of(kernel)->cluster;
    return (dim3){shape.x ?: 1, shape.y ?: 1, shape.z ?: 1};
}

static uint64_t threads_of(const CUlaunchConfig *launched) {
    return (uint64_t)launched->blockDimX * launched->blockDimY * launched->blockDimZ;
}

static uint64_t resident_blocks(Kernel *kernel, const CUlaunchConfig *launched) {
    return card.multiprocessors * blocks_per_multiprocessor(kernel, threads_of(launched), launched->sharedMemBytes);
}

/* A real card may hold a few fewer, since a cluster stays within one group of multiprocessors. */
int most_clusters(Kernel *kernel, const CUlaunchConfig *launched, int *count) {
    dim3 cluster = cluster_of(kernel, launched);
    return *count = resident_blocks(kernel, launched) / (cluster.x * cluster.y * cluster.z), 0;
}

static int refusal(Kernel *kernel, const CUlaunchConfig *launched) {
    if (!code_for_card(kernel->module)) return cudaErrorNoKernelImageForDevice;
    dim3 grid = {launched->gridDimX, launched->gridDimY, launched->gridDimZ}, cluster = cluster_of(kernel, launched);
    uint64_t threads = threads_of(launched), blocks = (uint64_t)grid.x * grid.y * grid.z;
    if (!blocks || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || !threads || threads > MOST_THREADS ||
        launched->blockDimZ > 64)
        return cudaErrorInvalidConfiguration;
    if (threads > (uint64_t)limits_of(kernel)->threads || launched->sharedMemBytes > (unsigned)dynamic_shared_memory(kernel))
        return cudaErrorInvalidValue;
    if (threads > (uint64_t)warps_by_registers(kernel) * WARP) return cudaErrorLaunchOutOfResources;
    uint64_t largest_cluster = card.major < 9 ? 1 : kernel->allows_large_clusters ? 16 : 8;
    if ((uint64_t)cluster.x * cluster.y * cluster.z > largest_cluster || grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z)
        return cudaErrorInvalidClusterSize;
    const CUlaunchAttributeValue *together = option(launched, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
    return together && together->cooperative && blocks > resident_blocks(kernel, launched) ? cudaErrorCooperativeLaunchTooLarge : 0;
}

/* Between these two calls the Python side answers for the values, and wants to know if anything was launched. */
static __thread int supervised, launches;
typedef void Translator(Kernel *kernel, const char *name, const char *ptx);
static Translator *translate;
void simulator_attach(Translator *translator) { translate = translator; }
int simulator_begin_operator(int shapes) { return only_shapes += shapes, supervised++, launches; }
int simulator_end_operator(int shapes) { return only_shapes -= shapes, supervised--, launches; }

/* A launch's parameters live only as long as its call, so Python gets a copy, with eight bytes for each. */
enum { MOST_PARAMETERS = 1024 };
static __thread uint64_t latest_parameters[MOST_PARAMETERS];
void *simulator_latest_parameters(void) { return latest_parameters; }
void simulator_keep_parameters(Kernel *kernel, const char *sizes) { kernel->parameter_sizes = strndup(sizes, MOST_PARAMETERS); }

int simulator_reachable(uint64_t address, Range *range) {
    int device;
    return find_allocation((void *)address, range, &device) && (device == PINNED || device == current_device);
}

static int report_unrun(Kernel *kernel) {
    if (!translate)
        simulator_report("gap", "kernels in a process that did not load the simulator's sitecustomize module");
    if (!kernel->reported++) simulator_report("unrun", kernel->name);
    simulator_distrust_indices(kernel->name);
    return simulator_refuses_unrun(kernel->name);
}

void simulator_give_host_code(Kernel *kernel, void *pack_parameters, void *run_grid) {
    kernel->pack_parameters = pack_parameters, kernel->run_grid = run_grid;
}

typedef struct { Kernel *kernel; HostLaunch launch; } HostWork;

static int run_host_code(const void *arguments) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    const HostWork *work = arguments;
    pthread_mutex_lock(&one_at_a_time);
    int error = work->kernel->run_grid(&work->launch);
    pthread_mutex_unlock(&one_at_a_time);
    return error == GAVE_UP ? report_unrun(work->kernel) : error ? simulator_fault(error, work->kernel->name) : 0;
}

/* PTX does not say which memory a kernel reads, so none runs once some memory lacks its values. */
static int run_from_ptx(Kernel *kernel, const CUlaunchConfig *launched, void **parameters) {
    if (simulator_missing_ranges || !parameters || !translate || !kernel->module->ptx) return report_unrun(kernel);
    if (!kernel->was_offered++) translate(kernel, kernel->name, kernel->module->ptx);
    if (!kernel->run_grid) return report_unrun(kernel);
    dim3 cluster = cluster_of(kernel, launched);
    HostWork work = {kernel, {{launched->gridDimX, launched->gridDimY, launched->gridDimZ},
                              {launched->blockDimX, launched->blockDimY, launched->blockDimZ},
                              {cluster.x, cluster.y, cluster.z}, launched->sharedMemBytes, simulator_reachable}};
    kernel->pack_parameters(work.launch.parameters, parameters);
    return submit(launched->hStream, run_host_code, &work, sizeof work);
}

int launch(Kernel *kernel, const CUlaunchConfig *launched, void **parameters) {
    if (context_error) return context_error;
    if (!kernel) return unsimulated_call("that launches a kernel of unknown origin");
    int error = refusal(kernel, launched);
    if (error) return error;
    for (int place = 0; kernel->parameter_sizes && kernel->parameter_sizes[place]; place++)
        memcpy(&latest_parameters[place], parameters[place], kernel->parameter_sizes[place]);
    launches++;
    return simulator_count_kernel(launched->hStream) ?: supervised ? 0 : run_from_ptx(kernel, launched, parameters);
}
