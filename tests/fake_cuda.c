// A stand-in for NVIDIA's driver, enough for IREE's. Memory is the host's, and work runs at once.
// It is stricter than the real one: it reports any use of memory, modules or streams from a thread with no
// context. IREE's own threads only wait for events and launch work, which the real driver allows.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Kernels go here. With no handler, they do nothing.
void (*on_launch)(const void *image, const unsigned *grid, unsigned threads, unsigned shared, void **arguments);

typedef struct { const void *image; unsigned most_shared; } Function;
typedef struct { Function *function; unsigned grid[3], block[3], shared; void **arguments; } Launch;
typedef struct { size_t x, y, z, level; int type; char *host, *device; void *array, *unused; size_t pitch, height; } End;
typedef struct { End source, target; size_t bytes; } Copy;
typedef struct { char *target; size_t pitch; unsigned value, width; size_t count; } Fill;
typedef struct { Launch launch; Copy copy; Fill fill; } Node;
typedef struct { size_t count; Node *nodes; } Graph;
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, USUAL_SHARED = 49152, MOST_SHARED = 232448, MEMORY = 1 << 30 };
static __thread void *context;

#define API(name, ...) int fake_##name(__VA_ARGS__)
#define NEEDS_CONTEXT if (!context) return fprintf(stderr, "%s had no context\n", __func__), INVALID_CONTEXT
#define MAKES(name) API(name, void **out) { return *out = malloc(1), 0; }

MAKES(cuDevicePrimaryCtxRetain) MAKES(cuStreamCreate) MAKES(cuEventCreate) MAKES(cuMemPoolCreate)
MAKES(cuGraphAddEmptyNode)
API(cuCtxSetCurrent, void *to) { return context = to, 0; }
API(cuDriverGetVersion, int *out) { return *out = 13000, 0; }
API(cuDeviceGetCount, int *out) { return *out = getenv("FAKE_GPUS") ? atoi(getenv("FAKE_GPUS")) : 1, 0; }
API(cuDeviceGet, int *out, int number) { return *out = number, 0; }
API(cuDeviceGetName, char *out) { return strcpy(out, "Fake GPU"), 0; }
API(cuDeviceGetUuid, char *out) { return memset(out, 7, 16), 0; }
API(cuGetErrorName, int code, const char **out) { return *out = "CUDA_ERROR_INVALID_CONTEXT", 0; }
API(cuGetErrorString, int code, const char **out) { return *out = "from the stand-in", 0; }
API(cuDeviceGetAttribute, int *out, int which) {
    enum { SHARED = 8, WARP_SIZE = 10, MAJOR = 75, MINOR = 76, OPT_IN_SHARED = 97, MEMORY_POOLS = 115 };
    switch (which) {
    case MAJOR: return *out = 9, 0;
    case MINOR: case MEMORY_POOLS: return *out = 0, 0;
    case WARP_SIZE: return *out = 32, 0;
    case SHARED: return *out = USUAL_SHARED, 0;
    case OPT_IN_SHARED: return *out = MOST_SHARED, 0;
    default: return *out = 1024, 0;
    }
}

API(cuMemAlloc, void **out, size_t size) {
    NEEDS_CONTEXT;
    return posix_memalign(out, 256, size) ? 2 : (memset(*out, 0, size), 0);
}
API(cuMemHostAlloc, void **out, size_t size) { return fake_cuMemAlloc(out, size); }
API(cuMemAllocManaged, void **out, size_t size) { return fake_cuMemAlloc(out, size); }
API(cuMemHostRegister) { NEEDS_CONTEXT; return 0; }
API(cuMemHostGetDevicePointer, void **out, void *host) { return *out = host, 0; }
API(cuMemFree, void *memory) { NEEDS_CONTEXT; return free(memory), 0; }
API(cuMemFreeHost, void *memory) { return fake_cuMemFree(memory); }
API(cuModuleLoadDataEx, const void **out, const void *image) { NEEDS_CONTEXT; return *out = image, 0; }
API(cuModuleGetFunction, Function **out, const void *image) {
    return *(*out = malloc(sizeof **out)) = (Function){image, USUAL_SHARED}, 0;
}
API(cuFuncSetAttribute, Function *function, int which, unsigned value) {
    enum { MOST_DYNAMIC_SHARED = 8 };
    if (which == MOST_DYNAMIC_SHARED) function->most_shared = value;
    return function->most_shared > MOST_SHARED ? INVALID_VALUE : 0;
}
API(cuModuleUnload) { NEEDS_CONTEXT; return 0; }
API(cuStreamDestroy) { NEEDS_CONTEXT; return 0; }
API(cuLaunchHostFunc, void *stream, void (*function)(void *), void *data) { return function(data), 0; }
API(cuMemcpyAsync, void *to, const void *from, size_t bytes) { return memmove(to, from, bytes), 0; }

// Nodes run in the order in which they were added, so a missing barrier goes unnoticed.
static int add(void **out, Graph *graph, Node node) {
    NEEDS_CONTEXT;
    graph->nodes = realloc(graph->nodes, ++graph->count * sizeof node);
    return graph->nodes[graph->count - 1] = node, *out = (void *)graph->count, 0;
}
API(cuGraphCreate, Graph **out) { return *out = calloc(1, sizeof **out), 0; }
API(cuGraphInstantiate, Graph **out, Graph *graph) { NEEDS_CONTEXT; return *out = graph, 0; }
API(cuGraphExecDestroy, Graph *graph) { return free(graph->nodes), free(graph), 0; }
#define ADDS(name, type) API(name, void **out, Graph *graph, void *after, size_t count, type *given)
ADDS(cuGraphAddMemcpyNode, Copy) { return add(out, graph, (Node){.copy = *given}); }
ADDS(cuGraphAddMemsetNode, Fill) { return add(out, graph, (Node){.fill = *given}); }
ADDS(cuGraphAddKernelNode, Launch) {
    unsigned *grid = given->grid;
    if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535) return INVALID_VALUE;
    return given->shared > given->function->most_shared ? INVALID_VALUE : add(out, graph, (Node){*given});
}
static char *start_of(End end) { return (end.type == 1 ? end.host : end.device) + end.x; }
API(cuGraphLaunch, Graph *graph) {
    for (Node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        Launch k = node->launch;
        Fill fill = node->fill;
        if (k.function && on_launch) on_launch(k.function->image, k.grid, k.block[0], k.shared, k.arguments);
        if (node->copy.bytes) memmove(start_of(node->copy.target), start_of(node->copy.source), node->copy.bytes);
        if (fill.count) memset(fill.target, fill.value, fill.count * fill.width);
    }
    return 0;
}

// Every other call succeeds and does nothing.
static int nothing(void) { return 0; }
int cuGetProcAddress(const char *name, void **out) {
    char ours[99];
    snprintf(ours, sizeof ours, "fake_%s", name);
    void *found = strcmp(name, "cuGetProcAddress") ? dlsym(RTLD_DEFAULT, ours) : cuGetProcAddress;
    return *out = found ? found : nothing, 0;
}
int cuGetProcAddress_v2(const char *name, void **out) { return cuGetProcAddress(name, out); }

// What spurdog calls directly.
int cuDeviceGet(int *out, int number) { return fake_cuDeviceGet(out, number); }
int cuDeviceGetAttribute(int *out, int which) { return fake_cuDeviceGetAttribute(out, which); }
int cuDeviceTotalMem_v2(size_t *out, int device) { return *out = MEMORY, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { NEEDS_CONTEXT; return *total = MEMORY, *free = MEMORY / 2, 0; }
