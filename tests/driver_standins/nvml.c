/* A stand-in libnvidia-ml.so.1. It answers from the folder in STANDIN_GPU_HOST, afresh at each
 * call; __init__.py writes that folder and describes its files. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, BAD_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7,
       TIMEOUT = 10, NO_LIBRARY = 12, LOST = 15, VERSION_MISMATCH = 18 };
enum { MOST = 64, MIG_SLOTS = 7, RESERVED_MIB = 500 };
#define MIB (1ULL << 20)

typedef unsigned long long u64;
typedef struct { char uuid[64], state[16], name[96]; int major, minor, parent; u64 mib; } Device;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;

static FILE *open_in_host(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("STANDIN_GPU_HOST"), folder, name);
    return fopen(path, "r");
}

static int read_devices(Device *all) {
    FILE *file = getenv("STANDIN_GPU_HOST") ? open_in_host(".", "nvidia") : NULL;
    int n = 0;
    if (!file) return -1;
    for (Device *d = all; n < MOST; n++, d++)
        if (fscanf(file, "%63s %d.%d %llu %d %15s %95[^\n]", d->uuid, &d->major, &d->minor, &d->mib,
                   &d->parent, d->state, d->name) != 7) break;
    fclose(file);
    return n;
}

static int is(const Device *d, const char *state) { return !strcmp(d->state, state); }

/* A handle is a line number, from 1. */
static int find(size_t handle, Device *d) {
    Device all[MOST];
    if (handle < 1 || (int)handle > read_devices(all)) return BAD_ARGUMENT;
    *d = all[handle - 1];
    return is(d, "lost") ? LOST : is(d, "denied") ? NO_PERMISSION : OK;
}
#define DEVICE(handle) Device d; int status = find(handle, &d); if (status) return status

static int is_running(unsigned pid) {
    char path[64], state = 'Z';
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    if (fscanf(file, "%*d (%*[^)]) %c", &state) != 1) state = 'Z';
    fclose(file);
    return state != 'Z';
}

/* Fills `list` with the processes of one kind, and returns the bytes that all kinds use. */
static u64 read_use(const Device *d, const char *wanted, Process *list, unsigned *count) {
    char path[4096], kind[16];
    u64 total = 0, mib;
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_GPU_HOST"), d->uuid);
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        unsigned pid = atoi(entry->d_name);
        FILE *file = entry->d_name[0] == '.' ? NULL : open_in_host(d->uuid, entry->d_name);
        if (!file) continue;
        if (fscanf(file, "%llu %15s", &mib, kind) == 2 && (!pid || is_running(pid))) {
            total += mib * MIB;
            if (pid && list && *count < MOST && !strcmp(kind, wanted))
                list[(*count)++] = (Process){pid, d->mib ? mib * MIB : -1ULL, -1U, -1U};
        }
        fclose(file);
    }
    if (folder) closedir(folder);
    return total;
}

static int list_processes(size_t handle, const char *kind, unsigned *count, Process *out) {
    DEVICE(handle);
    Process list[MOST];
    unsigned room = *count;
    *count = 0;
    read_use(&d, kind, list, count);
    if (*count > room) return TOO_SMALL;
    if (*count) memcpy(out, list, *count * sizeof *list);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) {
    Device all[MOST];
    int n = read_devices(all);
    return n < 0 ? NO_LIBRARY : n && is(all, "mismatch") ? VERSION_MISMATCH : OK;
}
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.95.05"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = 13000; return OK; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    Device all[MOST];
    *out = 0;
    for (int n = read_devices(all); n-- > 0;) *out += all[n].parent < 0;
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *out) { DEVICE(index + 1); *out = index + 1; return OK; }
int nvmlDeviceGetUUID(size_t h, char *out, unsigned size) { DEVICE(h); snprintf(out, size, "%s", d.uuid); return OK; }
int nvmlDeviceGetName(size_t h, char *out, unsigned size) { DEVICE(h); snprintf(out, size, "%s", d.name); return OK; }

int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) {
    DEVICE(handle);
    if (d.parent >= 0) return BAD_ARGUMENT;
    *major = d.major, *minor = d.minor;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(size_t handle, Memory2 *out) {
    DEVICE(handle);
    if (!d.mib) return NOT_SUPPORTED;
    if (is(&d, "mig")) return NO_PERMISSION;
    out->total = d.mib * MIB, out->reserved = RESERVED_MIB * MIB, out->used = read_use(&d, "", NULL, NULL);
    out->free = out->total - out->reserved - out->used;
    return OK;
}
int nvmlDeviceGetMemoryInfo(size_t handle, Memory *out) {
    Memory2 m;
    int status = nvmlDeviceGetMemoryInfo_v2(handle, &m);
    if (!status) *out = (Memory){m.total, m.free, m.used + m.reserved};
    return status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t h, unsigned *n, Process *out) { return list_processes(h, "compute", n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(size_t h, unsigned *n, Process *out) { return list_processes(h, "graphics", n, out); }

int nvmlDeviceGetMigMode(size_t handle, unsigned *current, unsigned *pending) {
    DEVICE(handle);
    *current = *pending = is(&d, "mig");
    return d.mib ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(size_t handle, unsigned *out) { DEVICE(handle); *out = MIG_SLOTS; return OK; }

/* Slices sit in every other slot, so that callers meet empty ones. */
int nvmlDeviceGetMigDeviceHandleByIndex(size_t handle, unsigned slot, size_t *out) {
    Device all[MOST];
    unsigned at = 0;
    for (int line = 0, n = read_devices(all); line < n; line++)
        if (all[line].parent == (int)handle - 1 && 2 * at++ == slot) return *out = line + 1, OK;
    return NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(size_t handle, unsigned *out) { DEVICE(handle); *out = handle; return OK; }
int nvmlDeviceGetComputeInstanceId(size_t handle, unsigned *out) { DEVICE(handle); *out = 0; return OK; }

/* A set of events for one device. As with the driver, it misses those from before it was registered. */
typedef struct { size_t handle; int seen; } EventSet;
typedef struct { size_t handle; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
enum { XID_EVENTS = 8 };

static int next_xid(EventSet *set, u64 *xid) {
    char name[32];
    int at = 0;
    snprintf(name, sizeof name, "xids-%zu", set->handle);
    FILE *file = open_in_host(".", name);
    while (file && at <= set->seen && fscanf(file, "%llu", xid) == 1) at++;
    if (file) fclose(file);
    return at > set->seen ? ++set->seen : 0;
}
int nvmlEventSetCreate(EventSet **out) { *out = calloc(1, sizeof **out); return OK; }
int nvmlDeviceRegisterEvents(size_t handle, u64 types, EventSet *set) {
    DEVICE(handle);
    if (d.parent >= 0 || types != XID_EVENTS) return NOT_SUPPORTED;
    set->handle = handle;
    for (u64 xid; next_xid(set, &xid);) {}
    return OK;
}
int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned milliseconds) {
    *out = (Event){set->handle, XID_EVENTS, 0, -1U, -1U};
    return next_xid(set, &out->data) ? OK : TIMEOUT;
}
