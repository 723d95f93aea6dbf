/* Tells the plugin what was not simulated, and keeps the error that ends a CUDA context. */
#include "simulator.h"

#include <fcntl.h>
#include <unistd.h>

int context_error;
static char source_of_untrue_indices[256];

/* NULL in a process that belongs to no trial, such as a fork server. */
const char *state_file(char path[4096], const char *name) {
    const char *folder = getenv("SIMULATED_CARD_STATE");
    return folder && snprintf(path, 4096, "%s/%s", folder, name) < 4096 ? path : NULL;
}

void simulator_report(const char *kind, const char *text) {
    char path[4096], line[1024];
    int length = snprintf(line, sizeof line, "%s\t%.900s\n", kind, text);
    if (!strcmp(kind, "gap")) fprintf(stderr, "vllm-repro: not simulated: %s\n", text);
    int file = state_file(path, "report") ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666) : -1;
    /* A line that is lost could turn a gap into a verdict. */
    if (getenv("SIMULATED_CARD_STATE") && write(file, line, length) != length) {
        perror("vllm-repro: cannot write the simulated card's report");
        abort();
    }
    if (file >= 0) close(file);
}

int unsimulated_call(const char *name) {
    char text[256];
    /* Python computes torch's products, so torch's calls of cuBLAS for them have nothing to do. */
    if (only_shapes && !strncmp(name, "cublas", 6)) return 0;
    snprintf(text, sizeof text, "the CUDA call %s", name);
    simulator_report("gap", text);
    return cudaErrorNotSupported;
}

/* Where no verdict weighs a kernel that gave no values, its zeros must not pass in silence. */
int simulator_refuses_unrun(const char *kernel) {
    const char *policy = getenv("SIMULATED_CARD_UNRUN");
    char text[800];
    if (!policy || strcmp(policy, "error")) return 0;
    snprintf(text, sizeof text, "the values of the kernel %s", kernel);
    simulator_report("gap", text);
    return cudaErrorNotSupported;
}

void simulator_distrust_indices(const char *kernel) {
    if (!*source_of_untrue_indices) snprintf(source_of_untrue_indices, sizeof source_of_untrue_indices, "%s", kernel);
}

/* A stray access says nothing about vLLM if its index may have come from a kernel that did not run. */
int simulator_fault(int code, const char *where) {
    char text[800];
    if (*source_of_untrue_indices) {
        snprintf(text, sizeof text, "the indices that %s computes, on which a device fault may rest (%.400s)",
                 source_of_untrue_indices, where);
        simulator_report("gap", text);
    }
    if (code == cudaErrorIllegalAddress) simulator_report("stray", where);
    fprintf(stderr, "vllm-repro: simulated device fault in %s\n", where);
    return context_error = code;
}
