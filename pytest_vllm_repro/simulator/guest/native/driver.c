/* The CUDA driver's calls, which Triton and a few parts of torch and vLLM make directly. */
#include "simulator.h"

#include <dlfcn.h>

CUresult cuInit(unsigned flags) { return driver_ready(); }
CUresult cuDriverGetVersion(int *version) { return *version = DRIVER_VERSION, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = visible_devices(), 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, physical_device(index) < 0 ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "%s", card.name), 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { return *bytes = total_memory(), 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return device_attribute(attribute, device, value);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    int index = physical_device(device);
    *uuid = (CUuuid){.bytes[15] = index / 10 << 4 | index % 10};
    return 0;
}

/* A device has one context, its primary one. */
static char contexts[MOST_DEVICES];
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)&contexts[device], 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return cuDevicePrimaryCtxRetain(context, current_device); }
CUresult cuCtxSetCurrent(CUcontext context) { return current_device = context ? (char *)context - contexts : 0, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current_device, 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 0, 0; }
ANSWERS(cuCtxSetLimit, 0)
ANSWERS(cuLogsRegisterCallback, 0)
ANSWERS(cuLogsUnregisterCallback, 0)
ANSWERS(cuDevicePrimaryCtxRelease_v2, 0)
CUresult cuCtxSynchronize(void) { return cudaDeviceSynchronize(); }
CUresult cuStreamSynchronize(CUstream stream) { return cudaStreamSynchronize(stream); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return cudaStreamIsCapturing(stream, (void *)status); }

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    int error = driver_ready() ?: create_context();
    *total = total_memory();
    *available = error ? 0 : *total - memory_used(physical_device(current_device));
    return error ?: context_error;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    return set_memory((void *)address, value, size, stream);
}
CUresult cuMemsetD8(CUdeviceptr address, unsigned char value, size_t size) { return cuMemsetD8Async(address, value, size, NULL); }

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    Range range;
    int device;
    if (!find_allocation((void *)address, &range, &device)) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
    else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) *(CUdeviceptr *)value = range.start;
    else return unsimulated_call("cuPointerGetAttribute, for this attribute");
    return 0;
}

/* Kernels that were compiled at run time. */
CUresult cuModuleLoad(CUmodule *module, const char *path) { return NEW_HANDLE(module); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return NEW_HANDLE(module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)loaded_kernel(name), 0;
}
ANSWERS(cuModuleUnload, 0)
ANSWERS(cuFuncSetCacheConfig, 0)
ANSWERS(cuTensorMapEncodeTiled, 0)

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 64 : 0;
    return 0;
}

/* No simulated card has oversized shared memory. Triton 3.8 asks for it, and opts in as usual only if refused. */
enum { SHARED_MEMORY_MODE = 17 };

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if ((int)attribute == SHARED_MEMORY_MODE) return CUDA_ERROR_INVALID_VALUE;
    return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? allow_shared_memory(kernel_at(function), value) : 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream stream, void **parameters,
                        void **extra) {
    dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    int error = launch(kernel_at(function), grid, block, shared_memory, parameters, stream);
    return error == cudaErrorInvalidConfiguration ? CUDA_ERROR_INVALID_VALUE : error;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launched, CUfunction function, void **parameters, void **extra) {
    return cuLaunchKernel(function, launched->gridDimX, launched->gridDimY, launched->gridDimZ, launched->blockDimX,
                          launched->blockDimY, launched->blockDimZ, launched->sharedMemBytes, launched->hStream, parameters, extra);
}

/* A name has several versions. The one that is simulated wins over those that only report a gap. */
extern char __start_unsimulated[], __stop_unsimulated[];

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
    *function = NULL;
    for (const char **suffix = (const char *[]){"", "_v2", "_v3", NULL}; *suffix; suffix++) {
        char symbol[256];
        snprintf(symbol, sizeof symbol, "%s%s", name, *suffix);
        char *candidate = dlsym(RTLD_DEFAULT, symbol);
        if (candidate && (!*function || candidate < __start_unsimulated || candidate >= __stop_unsimulated)) *function = candidate;
    }
    if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

/* Only NVIDIA's own runtime asks for these undocumented tables. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    Dl_info caller = {"a library"};
    char text[600];
    dladdr(__builtin_return_address(0), &caller);
    snprintf(text, sizeof text, "%s, which brings its own CUDA runtime", basename(caller.dli_fname));
    simulator_report("gap", text);
    return CUDA_ERROR_NOT_SUPPORTED;
}
