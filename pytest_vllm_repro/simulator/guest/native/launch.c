/* Kernels. Every launch is checked as the driver checks it. None runs: the Python side submits its work. */
#include "simulator.h"

enum { SLOT_BITS = 19, SLOTS = 1 << SLOT_BITS };
static Kernel *registered[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Kernel **slot_of(const void *entry) {
    size_t slot = (uint64_t)entry * 0x9E3779B97F4A7C15 >> (64 - SLOT_BITS);
    while (registered[slot] && registered[slot]->entry != entry) slot = (slot + 1) % SLOTS;
    return &registered[slot];
}

/* `entry` is a kernel's host stub, or a handle that the driver gave out. */
Kernel *kernel_at(const void *entry) { return *slot_of(entry); }

static Kernel *add_kernel(const void *entry, const char *name, const char *fat_binary) {
    Kernel *kernel = malloc(sizeof *kernel);
    *kernel = (Kernel){entry ? entry : kernel, name, fat_binary, DEFAULT_SHARED_MEMORY};
    pthread_mutex_lock(&lock);
    *slot_of(kernel->entry) = kernel;
    pthread_mutex_unlock(&lock);
    return kernel;
}

Kernel *loaded_kernel(const char *name) { return add_kernel(NULL, strdup(name), NULL); }

/* What nvcc's generated code calls when a library is loaded. */
typedef struct { int magic, version; const char *fat_binary; } FatBinaryWrapper;
void **__cudaRegisterFatBinary(FatBinaryWrapper *wrapper) { return (void **)&wrapper->fat_binary; }
void __cudaRegisterFunction(void **fat_binary, const void *entry, char *device_name, const char *name) {
    add_kernel(entry, name, *fat_binary);
}
ANSWERS(__cudaRegisterFatBinaryEnd, 0)
ANSWERS(__cudaUnregisterFatBinary, 0)
ANSWERS(__cudaRegisterVar, 0)
ANSWERS(__cudaRegisterManagedVar, 0)
ANSWERS(__cudaRegisterHostVar, 0)
ANSWERS(__cudaInitModule, 1)

/* A fat binary is a header, then one image for each architecture that it was built for. */
typedef struct { uint32_t magic; uint16_t version, header_size; uint64_t size; } FatBinary;
typedef struct {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t before_architecture[3], architecture, before_flags[2];
    uint64_t flags;
} Image;
enum { PTX = 1, ARCHITECTURE_SPECIFIC = 1 << 20, FAMILY_SPECIFIC = 1 << 21 };

static int runs_on_card(const Image *image) {
    long architecture = card.major * 10 + card.minor;
    if (image->flags & ARCHITECTURE_SPECIFIC) return image->architecture == architecture;
    int crosses_majors = image->kind == PTX && !(image->flags & FAMILY_SPECIFIC);
    return image->architecture <= architecture && (crosses_majors || image->architecture / 10 == card.major);
}

/* Returns the newest architecture of the kernel's that the card can run, or 0. */
int code_for_card(const Kernel *kernel) {
    const FatBinary *header = (const FatBinary *)kernel->fat_binary;
    if (!header) return card.major * 10 + card.minor; /* It was compiled for this card a moment ago. */
    const char *at = kernel->fat_binary + header->header_size, *end = at + header->size;
    uint32_t newest = 0;
    for (const Image *image; image = (const Image *)at, at < end; at += image->header_size + image->size)
        if (runs_on_card(image) && image->architecture > newest) newest = image->architecture;
    return newest;
}

int allow_shared_memory(Kernel *kernel, int bytes) {
    if (bytes > card.shared_memory_per_block) return cudaErrorInvalidValue;
    kernel->shared_memory_limit = bytes;
    return 0;
}

/* Registers are left out: only the machine code knows how many a kernel takes. */
int blocks_per_multiprocessor(int threads, size_t shared_memory) {
    long blocks = card.blocks_per_multiprocessor, by_threads = card.threads_per_multiprocessor / (threads > 0 ? threads : 1);
    long by_memory = shared_memory ? card.shared_memory_per_block / shared_memory : blocks;
    if (by_threads < blocks) blocks = by_threads;
    return by_memory < blocks ? by_memory : blocks;
}

/* Between these two calls the Python side answers for the values, and wants to know if anything was launched. */
static __thread int supervised, launches;
static int python_attached;
void simulator_attach(void) { python_attached = 1; }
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
    if (!python_attached)
        simulator_report("gap", "kernels in a process that did not load the simulator's sitecustomize module");
    if (!kernel->reported++) simulator_report("unrun", kernel->name);
    simulator_distrust_indices(kernel->name);
    return simulator_refuses_unrun(kernel->name);
}

int launch(Kernel *kernel, dim3 grid, dim3 block, size_t shared_memory, void **parameters, void *stream) {
    if (context_error) return context_error;
    if (!kernel) return unsimulated_call("that launches a kernel of unknown origin");
    if (!code_for_card(kernel)) return cudaErrorNoKernelImageForDevice;
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || !threads ||
        threads > MOST_THREADS || block.z > 64)
        return cudaErrorInvalidConfiguration;
    if (shared_memory > (size_t)kernel->shared_memory_limit) return cudaErrorInvalidValue;
    for (int place = 0; kernel->parameter_sizes && kernel->parameter_sizes[place]; place++)
        memcpy(&latest_parameters[place], parameters[place], kernel->parameter_sizes[place]);
    launches++;
    return simulator_count_kernel(stream) ?: supervised ? 0 : report_unrun(kernel);
}
