/* Streams, events and graphs. All work goes through `submit`: it runs at once, or becomes a node of a graph.
 * A graph's nodes run in the order of their capture, which every dependency between streams allows. */
#include "simulator.h"

#include <time.h>

enum { MOST_BRANCHES = 48 };
typedef struct { Task *task; void *arguments; } Node;
typedef struct Stream Stream;
/* For each branch of a capture, how much of its work lies behind a stream or an event. */
typedef struct { unsigned work[MOST_BRANCHES]; } Progress;

typedef struct Graph {
    unsigned long long id;
    Node *nodes;
    size_t node_count, kernel_count;
    int device, references, is_invalid, branch_count;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    Stream *branches[MOST_BRANCHES]; /* The first is where the capture began. */
    struct Graph *next;
} Graph;
struct Stream { Graph *capture; int branch, blocks; Progress progress; };
typedef struct { struct timespec time; unsigned long long capture, waits_before; Progress progress; } Event;

static Graph *captures, *destroyed;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long capture_count, host_waits = 1;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
__thread int only_shapes;

static int is_legacy(const void *handle) { return !handle || handle == cudaStreamLegacy; }

static Stream *stream_of(void *handle) {
    static __thread Stream per_thread = {.blocks = 1};
    static Stream legacy;
    return is_legacy(handle) ? &legacy : handle == cudaStreamPerThread ? &per_thread : handle;
}

static int invalidate(Graph *capture, int error) { return capture->is_invalid = 1, error; }

/* Invalidates the captures under way that `forbids` picks. Returns `error` if there was one. */
static int invalidate_all(int (*forbids)(Graph *), int error) {
    int found = 0;
    if (!captures) return 0;
    pthread_mutex_lock(&lock);
    for (Graph *capture = captures; capture; capture = capture->next)
        if (forbids(capture)) found = invalidate(capture, error);
    pthread_mutex_unlock(&lock);
    return found;
}

static int is_on_this_device(Graph *capture) { return capture->device == current_device; }
static int blocks_legacy_stream(Graph *capture) { return is_on_this_device(capture) && capture->branches[0]->blocks; }
static int forbids_unsafe_calls(Graph *capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed || capture->mode == cudaStreamCaptureModeRelaxed) return 0;
    return pthread_equal(capture->thread, pthread_self()) ||
           (thread_mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal);
}

int unsafe_call(void) { return invalidate_all(forbids_unsafe_calls, cudaErrorStreamCaptureUnsupported); }

static int stream_error(void *handle) {
    Graph *capture = stream_of(handle)->capture;
    if (context_error) return context_error;
    if (capture) return capture->is_invalid ? cudaErrorStreamCaptureInvalidated : 0;
    return is_legacy(handle) ? invalidate_all(blocks_legacy_stream, cudaErrorStreamCaptureImplicit) : 0;
}

int submit(void *handle, Task *task, const void *arguments, size_t size) {
    Stream *stream = stream_of(handle);
    Graph *graph = stream->capture;
    int error = stream_error(handle);
    if (error || only_shapes) return error;
    if (!graph) return task(arguments);
    pthread_mutex_lock(&lock);
    if (!(graph->node_count & (graph->node_count - 1)))
        graph->nodes = realloc(graph->nodes, (2 * graph->node_count + 1) * sizeof(Node));
    graph->nodes[graph->node_count++] = (Node){task, memcpy(malloc(size), arguments, size)};
    stream->progress.work[stream->branch]++;
    pthread_mutex_unlock(&lock);
    return 0;
}

int simulator_count_kernel(void *handle) {
    Graph *graph = stream_of(handle)->capture;
    if (graph) graph->kernel_count++;
    return stream_error(handle);
}

/* Python keeps its own work, and a node holds only its place there. */
typedef int PythonTask(unsigned long long graph, size_t place);
typedef struct { PythonTask *task; unsigned long long graph; size_t place; } PythonWork;
static int run_python(const void *arguments) {
    const PythonWork *work = arguments;
    return work->task(work->graph, work->place);
}

unsigned long long simulator_capture_id(void *handle) {
    Graph *graph = stream_of(handle)->capture;
    return graph ? graph->id : 0;
}
int simulator_submit(void *handle, PythonTask *task, size_t place) {
    return submit(handle, run_python, &(PythonWork){task, simulator_capture_id(handle), place}, sizeof(PythonWork));
}

/* Returns the id of a graph whose work Python may forget, or 0. */
unsigned long long simulator_take_destroyed_graph(void) {
    pthread_mutex_lock(&lock);
    Graph *graph = destroyed;
    unsigned long long id = graph ? graph->id : 0;
    if (graph) destroyed = graph->next;
    pthread_mutex_unlock(&lock);
    return free(graph), id;
}

/* Streams */
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->blocks = !(flags & cudaStreamNonBlocking);
    return *handle = (cudaStream_t)stream, 0;
}
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return *priority = 0, 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
ANSWERS(cudaStreamDestroy, 0)

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    Graph *capture = stream_of(handle)->capture;
    return checked(capture ? invalidate(capture, cudaErrorStreamCaptureUnsupported) : stream_error(handle));
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_waits++, cudaStreamQuery(stream); }
cudaError_t cudaDeviceSynchronize(void) {
    host_waits++;
    return checked(context_error ?: invalidate_all(is_on_this_device, cudaErrorStreamCaptureUnsupported));
}

typedef struct { cudaHostFn_t function; void *data; } HostCall;
static int call_host(const void *arguments) {
    const HostCall *call = arguments;
    return call->function(call->data), 0;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    return checked(submit(stream, call_host, &(HostCall){function, data}, sizeof(HostCall)));
}

/* Events */
cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = calloc(1, sizeof(Event)), 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
/* Work has finished before its process can tell another one of it, so a shared event has always passed. */
ANSWERS(cudaIpcGetEventHandle, 0)
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), 0; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned flags) {
    Event *event = (Event *)handle;
    clock_gettime(CLOCK_MONOTONIC, &event->time);
    event->capture = flags & cudaEventRecordExternal ? 0 : simulator_capture_id(stream);
    event->waits_before = host_waits;
    event->progress = stream_of(stream)->progress;
    return checked(stream_error(stream));
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

static Graph *capture_of(const Event *event) {
    pthread_mutex_lock(&lock);
    Graph *capture = captures;
    while (capture && capture->id != event->capture) capture = capture->next;
    pthread_mutex_unlock(&lock);
    return capture;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Graph *capture = capture_of((Event *)event);
    return checked(capture ? invalidate(capture, cudaErrorCapturedEvent) : context_error);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return host_waits++, cudaEventQuery(event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    struct timespec from = ((Event *)start)->time, to = ((Event *)end)->time;
    *milliseconds = (to.tv_sec - from.tv_sec) * 1e3 + (to.tv_nsec - from.tv_nsec) / 1e6;
    return 0;
}

static int add_branch(Graph *capture, Stream *stream) {
    if (capture->branch_count == MOST_BRANCHES) return unsimulated_call("that adds this many streams to one capture");
    *stream = (Stream){capture, capture->branch_count, stream->blocks};
    capture->branches[capture->branch_count++] = stream;
    return 0;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned flags) {
    Stream *stream = stream_of(handle);
    Event *event = (Event *)awaited;
    Graph *own = stream->capture, *other = capture_of(event);
    if (!other) {
        /* The work behind the event has ended for certain only if the host has waited since. */
        int depends = own && !(flags & cudaEventWaitExternal) && !event->capture && event->waits_before == host_waits;
        return checked(depends ? invalidate(own, cudaErrorStreamCaptureIsolation) : 0);
    }
    if (own && own != other) return checked(invalidate(own, invalidate(other, cudaErrorStreamCaptureMerge)));
    if (is_legacy(handle)) return checked(invalidate(other, cudaErrorStreamCaptureImplicit));
    if (!own && add_branch(other, stream)) return checked(cudaErrorNotSupported);
    for (int branch = 0; branch < other->branch_count; branch++)
        if (event->progress.work[branch] > stream->progress.work[branch])
            stream->progress.work[branch] = event->progress.work[branch];
    return 0;
}

/* Captures */
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = thread_mode;
    return thread_mode = *mode, *mode = before, 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode) {
    if (is_legacy(handle)) return checked(cudaErrorStreamCaptureUnsupported);
    if (stream_of(handle)->capture) return checked(cudaErrorIllegalState);
    Graph *graph = malloc(sizeof *graph);
    pthread_mutex_lock(&lock);
    *graph = (Graph){++capture_count, .device = current_device, .references = 1, .mode = mode, .thread = pthread_self(), .next = captures};
    add_branch(graph, stream_of(handle));
    captures = graph;
    pthread_mutex_unlock(&lock);
    return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *made) {
    Stream *stream = stream_of(handle);
    Graph *graph = stream->capture, **link = &captures;
    *made = NULL;
    if (!graph) return checked(cudaErrorIllegalState);
    if (stream->branch) return checked(invalidate(graph, cudaErrorStreamCaptureUnmatched));
    if (graph->mode != cudaStreamCaptureModeRelaxed && !pthread_equal(graph->thread, pthread_self()))
        return checked(cudaErrorStreamCaptureWrongThread);
    int error = graph->is_invalid ? cudaErrorStreamCaptureInvalidated : 0;
    pthread_mutex_lock(&lock);
    for (int branch = 0; branch < graph->branch_count; branch++) {
        if (!error && stream->progress.work[branch] < graph->branches[branch]->progress.work[branch])
            error = cudaErrorStreamCaptureUnjoined;
        graph->branches[branch]->capture = NULL;
    }
    while (*link != graph) link = &(*link)->next;
    *link = graph->next;
    pthread_mutex_unlock(&lock);
    if (error) cudaGraphDestroy((cudaGraph_t)graph);
    else *made = (cudaGraph_t)graph;
    return checked(error);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    Graph *graph = stream_of(stream)->capture;
    *status = !graph ? cudaStreamCaptureStatusNone : graph->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    return 0;
}

/* Every version but CUDA 11's, which torch does not call, begins with these parameters. */
static int capture_info(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, Graph **graph) {
    if (id) *id = simulator_capture_id(stream);
    if (graph) *graph = stream_of(stream)->capture;
    return cudaStreamIsCapturing(stream, status);
}
#define CAPTURE_INFO(name) __typeof__(capture_info) answer_##name __asm__(#name) __attribute__((alias("capture_info")));
CAPTURE_INFO(cudaStreamGetCaptureInfo)
CAPTURE_INFO(cudaStreamGetCaptureInfo_v2)
CAPTURE_INFO(cudaStreamGetCaptureInfo_v3)

/* Graphs. An executable graph is the graph itself, with what the driver keeps of it on the card. */
static size_t size_on_card(const Graph *graph) { return card.graph_bytes + graph->kernel_count * card.graph_kernel_bytes; }

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    return *count = ((Graph *)graph)->node_count, checked(nodes ? unsimulated_call("cudaGraphGetNodes, for the nodes") : 0);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t captured, unsigned long long flags) {
    Graph *graph = (Graph *)captured;
    if (charge(graph->device, size_on_card(graph))) return checked(cudaErrorMemoryAllocation);
    __sync_fetch_and_add(&graph->references, 1);
    return *made = (cudaGraphExec_t)graph, 0;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(made, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t handle) {
    Graph *graph = (Graph *)handle;
    if (__sync_sub_and_fetch(&graph->references, 1)) return 0;
    for (size_t node = 0; node < graph->node_count; node++) free(graph->nodes[node].arguments);
    free(graph->nodes);
    pthread_mutex_lock(&lock);
    graph->next = destroyed, destroyed = graph;
    pthread_mutex_unlock(&lock);
    return 0;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t handle) {
    refund(((Graph *)handle)->device, size_on_card((Graph *)handle));
    return cudaGraphDestroy((cudaGraph_t)handle);
}

static int replay(const void *arguments) {
    static int has_reported;
    Graph *graph = *(Graph *const *)arguments;
    int device = current_device, error = 0;
    if (!has_reported++) simulator_report("replayed", "a CUDA graph");
    current_device = graph->device;
    for (size_t node = 0; node < graph->node_count && !error; node++) error = graph->nodes[node].task(graph->nodes[node].arguments);
    current_device = device;
    /* A copy's addresses were sound at its capture, so these have been freed since. */
    return error == cudaErrorInvalidValue ? simulator_fault(cudaErrorIllegalAddress, "a copy in a CUDA graph") : error;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    Graph *capture = stream_of(stream)->capture;
    return checked(capture ? invalidate(capture, cudaErrorStreamCaptureUnsupported) : submit(stream, replay, &graph, sizeof graph));
}

/* What hangs on a graph for its lifetime is never released. */
cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *data, cudaHostFn_t destroy, unsigned count, unsigned flags) {
    return NEW_HANDLE(object);
}
ANSWERS(cudaGraphRetainUserObject, 0)
ANSWERS(cudaUserObjectRelease, 0)
ANSWERS(cudaGraphUpload, 0)
