/* NCCL's calls. A message is a file in the trial's folder, so sending never waits, and receiving waits for the file. */
#include "simulator.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "floats.h"

enum { CUDA_FAILED = 1, SYSTEM_ERROR = 2, INTERNAL_ERROR = 3, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, MOST_RANKS = 64, MOST_GROUPED = 1024, LARGE_MESSAGE = 1 << 20 };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum { SUM, PRODUCT, MAX, MIN, AVERAGE };
static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct { uint64_t name; char rest[120]; } UniqueId;
/* Collectives and point-to-point messages are ordered apart from each other. */
typedef enum { COLLECTIVE, DIRECT } Channel;
/* Ranks meet here before a collective. None can be more than one meeting ahead, so two rows are enough. */
typedef struct { unsigned arrivals; struct { size_t size; int lacks_values; } offers[2][MOST_RANKS]; } Meeting;
typedef struct {
    uint64_t name;
    int rank, size, splits, aborted, device, has_buffers;
    unsigned meetings;
    size_t memory;
    Meeting *meeting;
    long sent[2][MOST_RANKS], received[2][MOST_RANKS];
} Communicator;
/* The arguments of any call. `peer` is also a collective's root. */
typedef struct { Communicator *comm; const void *data; void *result; size_t count; int type, operation, peer; void *stream; } Call;

static const char *message_file(char path[4096], Communicator *comm, Channel channel, int from, int to, long number) {
    char name[96];
    snprintf(name, sizeof name, "nccl-%lx-%d-%d-%d-%ld", comm->name, channel, from, to, number);
    return state_file(path, name);
}

static int cannot_pass_messages(void) {
    simulator_report("gap", "NCCL messages that cannot be stored; free some space in the temporary folder");
    return SYSTEM_ERROR;
}

static int sizes_differ(void) {
    simulator_report("gap", "ranks that disagree on the size of an NCCL message, whose effect is undefined");
    return INVALID_USAGE;
}

/* A message's first byte says whether values follow. Without them the rest of the file is a hole. */
static int send_to(Communicator *comm, Channel channel, int peer, const void *data, size_t size) {
    char path[4096], draft[4104];
    if (peer < 0 || peer >= comm->size) return INVALID_ARGUMENT;
    if (!message_file(path, comm, channel, comm->rank, peer, comm->sent[channel][peer]++)) return cannot_pass_messages();
    snprintf(draft, sizeof draft, "%s.draft", path);
    FILE *file = fopen(draft, "we");
    int has_values = !simulator_lacks_values(data, size), written = file && fputc(has_values, file) != EOF;
    written = written && (has_values ? fwrite(data, 1, size, file) == size : !ftruncate(fileno(file), size + 1));
    return file && !fclose(file) && written && !rename(draft, path) ? 0 : cannot_pass_messages();
}

static int receive_from(Communicator *comm, Channel channel, int peer, void *data, size_t size) {
    char path[4096];
    FILE *file;
    struct stat status;
    if (peer < 0 || peer >= comm->size) return INVALID_ARGUMENT;
    if (!message_file(path, comm, channel, peer, comm->rank, comm->received[channel][peer]++)) return cannot_pass_messages();
    for (int pause = 50; !(file = fopen(path, "re")); pause += pause < 5000 ? pause / 4 : 0)
        if (usleep(pause), comm->aborted) return INTERNAL_ERROR;
    int whole = !fstat(fileno(file), &status) && (size_t)status.st_size == size + 1;
    if (whole && !fgetc(file)) simulator_drop_values(data, size);
    else if (whole) simulator_give_values(data, size), whole = fread(data, 1, size, file) == size;
    fclose(file);
    unlink(path);
    return whole ? 0 : sizes_differ();
}

/* Waits for every rank, and says whether any of them lacks values. */
static int meet(Communicator *comm, const void *data, size_t size, int *lacks_values) {
    Meeting *meeting = comm->meeting;
    __typeof__(&meeting->offers[0][0]) offers = meeting->offers[comm->meetings % 2];
    unsigned everyone = ++comm->meetings * comm->size, arrived;
    offers[comm->rank].size = size, offers[comm->rank].lacks_values = simulator_lacks_values(data, size);
    if (__sync_add_and_fetch(&meeting->arrivals, 1) == everyone) syscall(SYS_futex, &meeting->arrivals, FUTEX_WAKE, MOST_RANKS);
    while ((int)((arrived = __atomic_load_n(&meeting->arrivals, __ATOMIC_ACQUIRE)) - everyone) < 0) {
        if (comm->aborted) return INTERNAL_ERROR;
        syscall(SYS_futex, &meeting->arrivals, FUTEX_WAIT, arrived, &(struct timespec){.tv_nsec = 100000000});
    }
    *lacks_values = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        if (offers[peer].size != size) return sizes_differ();
        *lacks_values |= offers[peer].lacks_values;
    }
    return 0;
}

static int take_memory(Communicator *comm, long mib) {
    size_t size = comm->size > 1 ? (size_t)mib << 20 : 0;
    if (charge(comm->device, size)) return fputs("NCCL WARN Cuda failure 2 'out of memory'\n", stderr), CUDA_FAILED;
    return comm->memory += size, 0;
}

typedef int Collective(const Call *call, size_t size);
typedef struct { Collective *run; Call call; } Work;

static int run_work(const void *arguments) {
    const Work *work = arguments;
    size_t size = work->call.count * SIZES[work->call.type];
    if (!simulator_is_mapped(work->call.data, size) || !simulator_is_mapped(work->call.result, size))
        return simulator_fault(cudaErrorIllegalAddress, "NCCL");
    return work->run(&work->call, size);
}

static int submit_call(Collective *run, Call call) {
    int error = simulator_count_kernel(call.stream) ?: submit(call.stream, run_work, &(Work){run, call}, sizeof(Work));
    return error > INVALID_USAGE ? CUDA_FAILED : error;
}

/* Communicators */
int ncclGetVersion(int *version) { return *version = NCCL_VERSION, 0; }
const char *ncclGetErrorString(int error) { return error == CUDA_FAILED ? "unhandled cuda error" : error ? "error in the simulated NCCL" : "no error"; }
const char *ncclGetLastError(Communicator *comm) { return ""; }
int ncclGetUniqueId(UniqueId *id) { return *id = (UniqueId){0}, getrandom(&id->name, sizeof id->name, 0) < 0 ? SYSTEM_ERROR : 0; }
int ncclCommCount(Communicator *comm, int *count) { return *count = comm->size, 0; }
int ncclCommUserRank(Communicator *comm, int *rank) { return *rank = comm->rank, 0; }
int ncclCommGetAsyncError(Communicator *comm, int *error) { return *error = 0, 0; }
int ncclCommDestroy(Communicator *comm) { return refund(comm->device, comm->memory), comm->memory = 0; }
int ncclCommAbort(Communicator *comm) { return comm->aborted = 1, ncclCommDestroy(comm); }
ANSWERS(ncclCommFinalize, 0)

int ncclCommInitRank(Communicator **comm, int size, UniqueId id, int rank) {
    char name[32], path[4096];
    if (size > MOST_RANKS || rank < 0 || rank >= size) return INVALID_ARGUMENT;
    snprintf(name, sizeof name, "nccl-%lx", id.name);
    int file = state_file(path, name) ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (file < 0 || posix_fallocate(file, 0, sizeof(Meeting))) return cannot_pass_messages();
    Meeting *meeting = mmap(0, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (meeting == MAP_FAILED) return cannot_pass_messages();
    *comm = malloc(sizeof **comm);
    **comm = (Communicator){id.name, rank, size, .device = current_device, .meeting = meeting};
    return take_memory(*comm, card.communicator_mib);
}
int ncclCommInitRankConfig(Communicator **comm, int size, UniqueId id, int rank, void *config) {
    return ncclCommInitRank(comm, size, id, rank);
}

/* Point to point. In a group, every send goes out before any receive waits. */
static __thread Call grouped[MOST_GROUPED];
static __thread int group_depth, grouped_count;

static int send_one(const Call *call, size_t size) { return send_to(call->comm, DIRECT, call->peer, call->data, size); }
static int receive_one(const Call *call, size_t size) { return receive_from(call->comm, DIRECT, call->peer, call->result, size); }

int ncclGroupStart(void) { return group_depth++, 0; }

int ncclGroupEnd(void) {
    int error = 0;
    if (--group_depth) return 0;
    for (int index = 0; index < grouped_count && !error; index++) error = submit_call(receive_one, grouped[index]);
    grouped_count = 0;
    return error;
}

int ncclSend(const void *data, size_t count, int type, int peer, Communicator *comm, void *stream) {
    return submit_call(send_one, (Call){comm, data, NULL, count, type, .peer = peer, stream});
}

int ncclRecv(void *result, size_t count, int type, int peer, Communicator *comm, void *stream) {
    if (grouped_count == MOST_GROUPED) return unsimulated_call("ncclRecv, this often in one group");
    ncclGroupStart();
    grouped[grouped_count++] = (Call){comm, NULL, result, count, type, .peer = peer, stream};
    return ncclGroupEnd();
}

/* Collectives. Each rank sends a part to every rank, and receives one from each. A stride of 0 sends all the same. */
static int exchange(Communicator *comm, const char *parts, size_t stride, char *received, size_t size) {
    int error = 0;
    for (int peer = 0; peer < comm->size && !error; peer++) error = send_to(comm, COLLECTIVE, peer, parts + peer * stride, size);
    for (int peer = 0; peer < comm->size && !error; peer++) error = receive_from(comm, COLLECTIVE, peer, received + peer * size, size);
    return error;
}

#define FOLD(Stored, Wide, widen, narrow) \
    for (size_t index = 0; index < count; index++) { \
        Wide total = widen(((Stored *)parts)[index]); \
        for (int rank = 1; rank < ranks; rank++) { \
            Wide next = widen(((Stored *)parts)[rank * count + index]); \
            total = operation == PRODUCT ? total * next : operation == MAX ? (next > total ? next : total) \
                  : operation == MIN ? (next < total ? next : total) : total + next; \
        } \
        ((Stored *)result)[index] = narrow(operation == AVERAGE ? total / ranks : total); \
    } \
    return 0

static int fold(void *result, const void *parts, size_t count, int type, int operation, int ranks) {
    switch (operation <= AVERAGE ? type : -1) {
    case INT8: FOLD(int8_t, int8_t, , );
    case UINT8: FOLD(uint8_t, uint8_t, , );
    case INT32: FOLD(int32_t, int32_t, , );
    case UINT32: FOLD(uint32_t, uint32_t, , );
    case INT64: FOLD(int64_t, int64_t, , );
    case UINT64: FOLD(uint64_t, uint64_t, , );
    case FLOAT16: FOLD(uint16_t, float, decode_f16, encode_f16);
    case BFLOAT16: FOLD(uint16_t, float, decode_bf16, encode_bf16);
    case FLOAT32: FOLD(float, float, , );
    case FLOAT64: FOLD(double, double, , );
    }
    return unsimulated_call("for an NCCL reduction of this kind"), INVALID_ARGUMENT;
}

static int reduce(const Call *call, size_t stride, size_t size) {
    Communicator *comm = call->comm;
    int lacks_values, error = meet(comm, call->data, stride ? stride * comm->size : size, &lacks_values);
    if (error) return error;
    if (lacks_values) return simulator_drop_values(call->result, call->result ? size : 0), 0;
    char *parts = malloc(size * comm->size);
    error = exchange(comm, call->data, stride, parts, size);
    if (!error && call->result) {
        simulator_give_values(call->result, size);
        error = fold(call->result, parts, call->count, call->type, call->operation, comm->size);
    }
    free(parts);
    return error;
}

static int gather(const Call *call, size_t stride, size_t size) {
    int lacks_values, error = meet(call->comm, call->data, stride ? stride * call->comm->size : size, &lacks_values);
    if (!error && lacks_values) simulator_drop_values(call->result, size * call->comm->size);
    return error || lacks_values ? error : exchange(call->comm, call->data, stride, call->result, size);
}

static int reduce_whole(const Call *call, size_t size) { return reduce(call, 0, size); }
static int reduce_parts(const Call *call, size_t size) { return reduce(call, size, size); }
static int gather_whole(const Call *call, size_t size) { return gather(call, 0, size); }
static int gather_parts(const Call *call, size_t size) { return gather(call, size, size); }

static int broadcast(const Call *call, size_t size) {
    int error = 0;
    for (int peer = 0; call->comm->rank == call->peer && peer < call->comm->size && !error; peer++)
        error = send_to(call->comm, COLLECTIVE, peer, call->data, size);
    return error ?: receive_from(call->comm, COLLECTIVE, call->peer, call->result, size);
}

/* NCCL sets up an algorithm's buffers when it first uses it, and small messages need next to none. */
static int submit_collective(Collective *run, Call call) {
    int is_first_large = call.count * SIZES[call.type] >= LARGE_MESSAGE && !call.comm->has_buffers++;
    return (is_first_large ? take_memory(call.comm, card.collectives_mib) : 0) ?: submit_call(run, call);
}

int ncclAllReduce(const void *data, void *result, size_t count, int type, int operation, Communicator *comm, void *stream) {
    return submit_collective(reduce_whole, (Call){comm, data, result, count, type, operation, .stream = stream});
}
int ncclReduce(const void *data, void *result, size_t count, int type, int operation, int root, Communicator *comm, void *stream) {
    return submit_collective(reduce_whole, (Call){comm, data, comm->rank == root ? result : NULL, count, type, operation, root, stream});
}
int ncclReduceScatter(const void *data, void *result, size_t count, int type, int operation, Communicator *comm, void *stream) {
    return submit_collective(reduce_parts, (Call){comm, data, result, count, type, operation, .stream = stream});
}
int ncclAllGather(const void *data, void *result, size_t count, int type, Communicator *comm, void *stream) {
    return submit_collective(gather_whole, (Call){comm, data, result, count, type, .stream = stream});
}
int ncclAlltoAll(const void *data, void *result, size_t count, int type, Communicator *comm, void *stream) {
    return submit_collective(gather_parts, (Call){comm, data, result, count, type, .stream = stream});
}
int ncclBroadcast(const void *data, void *result, size_t count, int type, int root, Communicator *comm, void *stream) {
    return submit_collective(broadcast, (Call){comm, data, result, count, type, .peer = root, stream});
}
int ncclBcast(void *data, size_t count, int type, int root, Communicator *comm, void *stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

int ncclCommSplit(Communicator *comm, int color, int key, Communicator **part, void *config) {
    struct { int color, key; } own = {color, key}, all[MOST_RANKS];
    int error = exchange(comm, (char *)&own, 0, (char *)all, sizeof own), size = 0, rank = 0;
    for (int peer = 0; peer < comm->size; peer++)
        if (all[peer].color == color) size++, rank += all[peer].key < key || (all[peer].key == key && peer < comm->rank);
    UniqueId id = {(comm->name + ++comm->splits) * 0x9E3779B97F4A7C15 + color};
    *part = NULL;
    return error || color < 0 ? error : ncclCommInitRank(part, size, id, rank);
}
