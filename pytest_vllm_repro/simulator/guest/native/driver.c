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

/* Kernels that are loaded at run time. A library is a module here, and its kernels are functions. */
CUresult cuModuleLoad(CUmodule *module, const char *path) { return load_module_file((Module **)module, path); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return load_module((Module **)module, image); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return load_kernel((Kernel **)function, (Module *)module, name);
}
CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule module) { return *count = ((Module *)module)->count, 0; }
CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned count, CUmodule module) {
    for (unsigned place = 0; place < count && place < ((Module *)module)->count; place++)
        cuModuleGetFunction(functions + place, module, ((Module *)module)->kernels[place].name);
    return 0;
}
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) { return *function = (CUfunction)kernel, 0; }
CUresult cuFuncGetName(const char **name, CUfunction function) { return *name = kernel_at(function)->name, 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return kernel_attribute(kernel_at(function), attribute, value);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return set_kernel_attribute(kernel_at(function), attribute, value);
}
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
    return set_kernel_attribute(kernel_at(kernel), attribute, value);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared_memory) {
    return *blocks = blocks_per_multiprocessor(kernel_at(function), threads, shared_memory), 0;
}
CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *launched) {
    return most_clusters(kernel_at(function), launched, count);
}
ALIAS(cuModuleLoad, cuLibraryLoadFromFile)
ALIAS(cuModuleLoad, cudaLibraryLoadFromFile)
ALIAS(cuModuleLoadData, cuLibraryLoadData)
ALIAS(cuModuleLoadData, cudaLibraryLoadData)
ALIAS(cuModuleLoadData, cuModuleLoadDataEx)
ALIAS(cuModuleLoadData, cuModuleLoadFatBinary)
ALIAS(cuModuleGetFunction, cuLibraryGetKernel)
ALIAS(cuModuleGetFunction, cudaLibraryGetKernel)
ALIAS(cuModuleGetFunctionCount, cuLibraryGetKernelCount)
ALIAS(cuModuleGetFunctionCount, cudaLibraryGetKernelCount)
ALIAS(cuModuleEnumerateFunctions, cuLibraryEnumerateKernels)
ALIAS(cuModuleEnumerateFunctions, cudaLibraryEnumerateKernels)
ALIAS(cuFuncGetName, cuKernelGetName)
ALIAS(cuFuncGetName, cudaFuncGetName)
ALIAS(cuFuncGetAttribute, cuKernelGetAttribute)
ALIAS(cuFuncSetAttribute, cudaKernelSetAttributeForDevice)
ANSWERS(cuModuleUnload, 0)
ANSWERS(cuLibraryUnload, 0)
ANSWERS(cudaLibraryUnload, 0)
ANSWERS(cuFuncSetCacheConfig, 0)

/* The CuTe DSL's own version of this would start the CUDA runtime that it brings. Its errors are TVM's. */
int cuda_dialect_init_library_once(void **library, int (*load)(void **), int (*prepare)(void **, int),
                                   void (*raise)(const char *kind, const char *text)) {
    void *loaded = *library;
    int error = loaded ? 0 : load(&loaded) ?: prepare ? prepare(&loaded, current_device) : 0;
    if (error) raise("RuntimeError", cudaGetErrorName(error));
    else *library = loaded;
    return error;
}
ANSWERS(cuda_dialect_unload_library_once, 0)
const char *cuda_dialect_get_error_name(int error) { return cudaGetErrorName(error); }
void CuteDSLRT_TVMFFISetRaisedCudaError(void (*raise)(const char *kind, const char **parts, int count), int error) {
    raise("RuntimeError", (const char *[]){"CUDA Error: ", cudaGetErrorName(error)}, 2);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launched, CUfunction function, void **parameters, void **extra) {
    int error = launch(kernel_at(function), launched, parameters);
    return error == cudaErrorInvalidConfiguration ? CUDA_ERROR_INVALID_VALUE : error;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream stream, void **parameters,
                        void **extra) {
    CUlaunchConfig launched = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_memory, stream};
    return cuLaunchKernelEx(&launched, function, parameters, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                                   unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream stream, void **parameters) {
    CUlaunchAttribute together = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
    CUlaunchConfig launched = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_memory, stream, &together, 1};
    return cuLaunchKernelEx(&launched, function, parameters, NULL);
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
