/* Runs kernels' parallel loops on the process's OpenMP threads, and lends them scratch memory.
 *
 * It is linked against no OpenMP runtime, so its calls resolve to torch's, or to a saved model's copy of that. */
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#define LINE 64

typedef struct { void *barrier; int32_t tasks; } Group;
typedef int (*Body)(int32_t task, Group *group, void *closure);

/* The loader points this at torch's own count, which a new thread would otherwise not inherit. */
int (*tilewright_thread_count)(void) = omp_get_max_threads;

static _Thread_local struct { int64_t tasks; int32_t threads; } plan;

/* A kernel announces the extent of its next parallel loop, and the most threads worth waking. */
int32_t tilewright_plan(int64_t tasks, int32_t threads) {
  plan.tasks = tasks;
  plan.threads = threads;
  return 0;
}

/* A thread's tasks: the next in the low half, the end in the high half. Its owner takes from the
 * front and others from the back, so it keeps the same data from call to call unless it lags. */
typedef struct { _Alignas(LINE) _Atomic uint64_t range; } Queue;

static int32_t take(Queue *queue, int own) {
  uint64_t range = atomic_load_explicit(&queue->range, memory_order_relaxed);
  while ((uint32_t)range < range >> 32) {
    if (atomic_compare_exchange_weak(&queue->range, &range, own ? range + 1 : range - (1ull << 32)))
      return own ? (uint32_t)range : (range >> 32) - 1;
  }
  return -1;
}

int tilewright_launch(Body body, void *closure, int32_t unused) {
  /* TVM divides the loop's extent by the group's size, so a task may hold several iterations. */
  Group group = {NULL, plan.tasks < (1 << 24) ? plan.tasks : (1 << 24)};
  int threads = tilewright_thread_count();
  if (threads > plan.threads) threads = plan.threads;
  if (threads > group.tasks) threads = group.tasks;
  if (threads <= 1) return body(0, &(Group){NULL, 1}, closure);

  Queue queues[threads];
  for (int i = 0; i < threads; i++) {
    uint64_t next = (uint64_t)group.tasks * i / threads, end = (uint64_t)group.tasks * (i + 1) / threads;
    atomic_init(&queues[i].range, end << 32 | next);
  }
  int failed = 0;
  /* Always the whole team: libgomp ends the threads that a smaller one leaves out. A team smaller
   * than expected still finishes, since every member goes through every queue. */
#pragma omp parallel reduction(| : failed)
  {
    int self = omp_get_thread_num();
    for (int i = 0; self < threads && i < threads; i++) {
      for (int32_t task; (task = take(&queues[(self + i) % threads], i == 0)) >= 0;)
        failed |= body(task, &group, closure);
    }
  }
  return failed;
}

/* Each thread keeps its few scratch blocks between calls, because fresh pages cost more than most
 * kernels. A block starts with one line that holds its size. Very large ones go back at once. */
#define KEPT_BLOCKS 8
#define KEPT_BYTES (32u << 20)

static _Thread_local uint64_t *kept[KEPT_BLOCKS];
static pthread_key_t at_thread_exit;

static void release_blocks(void *blocks) {
  for (int i = 0; i < KEPT_BLOCKS; i++) {
    free(kept[i]);
    kept[i] = NULL;
  }
}

__attribute__((constructor)) static void start(void) { pthread_key_create(&at_thread_exit, release_blocks); }

void *tilewright_allocate(int device, int id, uint64_t bytes, int code, int bits) {
  uint64_t *block = NULL;
  for (int i = KEPT_BLOCKS - 1; i >= 0 && !block; i--) {
    block = kept[i];
    kept[i] = NULL;
  }
  if (!block || *block < bytes) {
    free(block);
    if (posix_memalign((void **)&block, LINE, LINE + bytes)) return NULL;
    *block = bytes;
    pthread_setspecific(at_thread_exit, kept);
  }
  return (char *)block + LINE;
}

int tilewright_free(int device, int id, void *data) {
  uint64_t *block = (uint64_t *)((char *)data - LINE);
  for (int i = 0; i < KEPT_BLOCKS && *block <= KEPT_BYTES; i++) {
    if (!kept[i]) {
      kept[i] = block;
      return 0;
    }
  }
  free(block);
  return 0;
}

/* TVM's code reports here that it got no scratch memory, and then returns the failure, which is all that callers read.
 * With this definition, a kernel loads where TVM's runtime is not installed. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {}
