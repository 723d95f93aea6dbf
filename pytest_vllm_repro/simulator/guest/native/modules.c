/* Compiled device code: which of its images the card can run, and the limits that each kernel carries. */
#include "simulator.h"

#include <dlfcn.h>
#include <elf.h>

/* A fat binary is a header, then one image for each architecture that it was built for. */
typedef struct { uint32_t magic; uint16_t version, header_size; uint64_t size; } FatBinary;
typedef struct {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t compressed_size, before_architecture[2], architecture, before_flags[2];
    uint64_t flags, before_plain_size, plain_size;
} Image;
enum { FAT_BINARY = 0xba55ed50, WRAPPER = 0x466243b1, PTX = 1 };
enum { LZ4 = 1 << 13, ZSTD = 1 << 15, ARCHITECTURE_SPECIFIC = 1 << 20, FAMILY_SPECIFIC = 1 << 21 };
/* The attributes in a cubin's `.nv.info` sections. */
enum { WITH_SIZE = 4, MAX_THREADS = 0x05, REQUIRED_THREADS = 0x10, REGISTER_COUNT = 0x2f, CLUSTER_SHAPE = 0x3d };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int runs_on_card(const Image *image) {
    long architecture = card.major * 10 + card.minor;
    if (image->flags & ARCHITECTURE_SPECIFIC) return image->architecture == architecture;
    int crosses_majors = image->kind == PTX && !(image->flags & FAMILY_SPECIFIC);
    return image->architecture <= architecture && (crosses_majors || image->architecture / 10 == card.major);
}

/* The newest that the card can run. Machine code wins over PTX of the same architecture. */
static const Image *image_for_card(const FatBinary *header) {
    const char *at = (const char *)header + header->header_size, *end = at + header->size;
    const Image *best = NULL;
    for (const Image *image; image = (const Image *)at, at < end; at += image->header_size + image->size)
        if (runs_on_card(image) && (!best || image->architecture + (image->kind != PTX) > best->architecture)) best = image;
    return best;
}

/* Returns the architecture of the code that the card would run, or 0. */
int code_for_card(const Module *module) {
    if (!module->fat_binary) return card.major * 10 + card.minor; /* It was loaded for this card a moment ago. */
    const Image *image = image_for_card(module->fat_binary);
    return image ? image->architecture : 0;
}

static Limits *add_limits(Module *module, const char *name, size_t length) {
    module->kernels = realloc(module->kernels, ++module->count * sizeof *module->kernels);
    module->kernels[module->count - 1] = (Limits){strndup(name, length), .threads = MOST_THREADS};
    return &module->kernels[module->count - 1];
}

static void read_ptx(Module *module, const char *text) {
    module->ptx = strdup(text);
    for (const char *body; (text = strstr(text, ".entry ")) && (body = strchr(text += 7, '{')); text = body) {
        Limits *limits = add_limits(module, text, strcspn(text, "( \n"));
        const char *bound = memmem(text, body - text, "ntid ", 5); /* .maxntid or .reqntid */
        int x, y = 1, z = 1;
        if (bound && sscanf(bound, "ntid %d, %d, %d", &x, &y, &z) > 0) limits->threads = x * y * z;
    }
}

#define EACH_ATTRIBUTE(at, cubin, section) \
    for (const uint8_t *at = (const uint8_t *)cubin + (section)->sh_offset, *end = at + (section)->sh_size; at < end; \
         at += 4 + (at[0] == WITH_SIZE ? *(const uint16_t *)(at + 2) : 0))

/* Code that was compiled with line numbers carries its PTX, with a zero after each line. */
static void keep_ptx(Module *module, const char *lines, size_t size) {
    module->ptx = calloc(size + 1, 1);
    for (size_t place = 0; place < size; place++) module->ptx[place] = lines[place] ?: '\n';
}

/* A kernel's sections and its symbol all name the section of its code. */
static void read_cubin(Module *module, const char *cubin) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)cubin;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + header->e_shoff), *last = sections + header->e_shnum;
    const char *names = cubin + sections[header->e_shstrndx].sh_offset;
    int *place_of = calloc(header->e_shnum, sizeof *place_of);
    for (const Elf64_Shdr *section = sections; section < last; section++) {
        const char *name = names + section->sh_name;
        if (!strcmp(name, ".nv_debug_ptx_txt")) keep_ptx(module, cubin + section->sh_offset, section->sh_size);
        if (strncmp(name, ".nv.info.", 9) || section->sh_info >= header->e_shnum) continue;
        Limits *limits = add_limits(module, name + 9, SIZE_MAX);
        place_of[section->sh_info] = module->count;
        EACH_ATTRIBUTE(at, cubin, section) {
            const uint32_t *shape = (const uint32_t *)(at + 4);
            if (at[1] == MAX_THREADS || at[1] == REQUIRED_THREADS) limits->threads = shape[0] * shape[1] * shape[2];
            if (at[1] == CLUSTER_SHAPE) limits->cluster = (dim3){shape[0], shape[1], shape[2]};
        }
    }
    for (const Elf64_Shdr *section = sections; section < last; section++) {
        const char *name = names + section->sh_name;
        /* Since Hopper, the section includes what the driver reserves in each block. */
        long own = section->sh_size - (card.major >= 9 ? reserved_shared_memory() : 0);
        if (!strncmp(name, ".nv.shared.", 11) && section->sh_info < header->e_shnum && place_of[section->sh_info] && own > 0)
            module->kernels[place_of[section->sh_info] - 1].shared_memory = own;
        if (strcmp(name, ".nv.info")) continue;
        const Elf64_Sym *symbols = (const Elf64_Sym *)(cubin + sections[section->sh_link].sh_offset);
        EACH_ATTRIBUTE(at, cubin, section) {
            const uint32_t *pair = (const uint32_t *)(at + 4);
            int code = at[1] == REGISTER_COUNT ? symbols[pair[0]].st_shndx : 0;
            if (code < header->e_shnum && place_of[code]) module->kernels[place_of[code] - 1].registers = pair[1];
        }
    }
    free(place_of);
}

static int read_code(Module *module, const char *code) {
    if (!strncmp(code, ELFMAG, SELFMAG)) read_cubin(module, code);
    else if (strstr(code, ".version ")) read_ptx(module, code);
    else return CUDA_ERROR_INVALID_IMAGE;
    return 0;
}

static int unpack(const Image *image, char *plain) {
    const char *packed = (const char *)(image) + image->header_size;
    void *library = dlopen(image->flags & ZSTD ? "libzstd.so.1" : "liblz4.so.1", RTLD_NOW);
    if (!library) return 0;
    if (image->flags & ZSTD) {
        size_t (*decompress)(void *, size_t, const void *, size_t) = dlsym(library, "ZSTD_decompress");
        return decompress(plain, image->plain_size, packed, image->compressed_size) <= image->plain_size;
    }
    int (*decompress)(const char *, char *, int, int) = dlsym(library, "LZ4_decompress_safe");
    return decompress(packed, plain, image->compressed_size, image->plain_size) > 0;
}

static int read_fat_binary(Module *module, const FatBinary *header) {
    const Image *image = image_for_card(header);
    if (!image) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (!(image->flags & (LZ4 | ZSTD))) return read_code(module, (const char *)image + image->header_size);
    char *plain = calloc(image->plain_size + 1, 1);
    int error = unpack(image, plain) ? read_code(module, plain) : CUDA_ERROR_NOT_SUPPORTED;
    if (error) simulator_report("gap", "a compressed kernel; install libzstd1 and liblz4-1, which unpack it");
    return free(plain), error;
}

int load_module(Module **module, const void *code) {
    *module = calloc(1, sizeof **module);
    if (!code) return CUDA_ERROR_INVALID_VALUE;
    if (*(const uint32_t *)code == WRAPPER) code = ((const FatBinaryWrapper *)code)->fat_binary;
    return *(const uint32_t *)code == FAT_BINARY ? read_fat_binary(*module, code) : read_code(*module, code);
}

int load_module_file(Module **module, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    long size = (fseek(file, 0, SEEK_END), ftell(file));
    char *code = calloc(size + sizeof(FatBinary), 1);
    int error = (rewind(file), fread(code, size, 1, file)) ? load_module(module, code) : CUDA_ERROR_INVALID_IMAGE;
    return fclose(file), free(code), error;
}

/* NULL if the module has no such kernel. A library's own code is unpacked only when one of its kernels is used. */
const Limits *limits_in(Module *module, const char *name) {
    pthread_mutex_lock(&lock);
    if (module->fat_binary && !module->kernels) read_fat_binary(module, module->fat_binary);
    pthread_mutex_unlock(&lock);
    for (size_t place = 0; place < module->count; place++)
        if (!strcmp(module->kernels[place].name, name)) return &module->kernels[place];
    return NULL;
}
