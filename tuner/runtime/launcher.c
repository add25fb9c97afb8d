/* Runs kernels' parallel loops on the process's OpenMP threads, and lends them scratch memory.
 *
 * It is linked against no OpenMP runtime, so its calls resolve to torch's, or to a saved model's copy of that. */
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "team.h"

#define LINE 64
#define SPINS_PER_YIELD 1024
#define MOST_FETCHED (192 << 10) /* it must stay in L2 */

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

static void deal(Queue *queues, int threads, int32_t tasks) {
  for (int i = threads - 1; i >= 0; i--) {
    uint64_t next = (uint64_t)tasks * i / threads, end = (uint64_t)tasks * (i + 1) / threads;
    atomic_store_explicit(&queues[i].range, end << 32 | next, memory_order_release);
  }
}

/* Threads that stay together over many kernels. The first runs the kernels, and the others wait for tasks. One that
 * holds a task may read the loop, which cannot end before that task is counted. So no one waits for an idle thread. */
typedef struct {
  _Alignas(LINE) Body body;
  void *closure;
  Group group;
  int size;
  Queue *queues;
  _Alignas(LINE) _Atomic int32_t finished, failed;
  _Alignas(LINE) const Bytes *_Atomic upcoming;
  _Atomic int dismissed;
} Team;

static _Thread_local Team *led;

static void relax(int spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  if (spins % SPINS_PER_YIELD == 0) sched_yield();
}

static int work(Team *team, int self) {
  int32_t count = 0;
  for (int i = 0; i < team->size && (count || !i || !self); i++) {
    for (int32_t task; (task = take(&team->queues[(self + i) % team->size], i == 0)) >= 0; count++)
      if (team->body(task, &team->group, team->closure)) team->failed = 1;
  }
  if (count) team->finished += count;
  return count;
}

/* Memory would lie idle between kernels, so a waiting thread fetches the start of its share of the next weight. */
static void follow(Team *team, int self) {
  const Bytes *weight = NULL;
  const char *next = NULL, *end = NULL;
  for (int spins = 1; !team->dismissed; spins = work(team, self) ? 1 : spins % SPINS_PER_YIELD + 1) {
    const Bytes *upcoming = atomic_load_explicit(&team->upcoming, memory_order_relaxed);
    if (upcoming != weight && (weight = upcoming)) {
      int64_t share = weight->count / team->size;
      next = weight->start + share * self, end = next + (share < MOST_FETCHED ? share : MOST_FETCHED);
    }
    if (next >= end) relax(spins);
    for (int i = 0; i < 8 && next < end; i++, next += LINE) __builtin_prefetch(next, 0, 2);
  }
}

void tilewright_expect(const Bytes *weight) {
  if (led) atomic_store_explicit(&led->upcoming, weight, memory_order_relaxed);
}

int tilewright_lead(int (*run)(void *), void *argument, int threads) {
  threads = tilewright_team_size(threads ? threads : tilewright_thread_count());
  Queue queues[threads];
  for (int i = 0; i < threads; i++) atomic_init(&queues[i].range, 0);
  Team team = {.size = threads, .queues = queues};
  int failed = 0;
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num()) {
    follow(&team, omp_get_thread_num());
  } else {
    led = &team, failed = run(argument), led = NULL;
    team.dismissed = 1;
  }
  return failed;
}

static int launch_in_team(Team *team, Body body, void *closure, Group group, int threads) {
  team->body = body, team->closure = closure, team->group = group;
  atomic_store_explicit(&team->finished, 0, memory_order_relaxed);
  deal(team->queues, threads, group.tasks);
  work(team, 0);
  for (int spins = 1; team->finished < group.tasks; spins = spins % SPINS_PER_YIELD + 1) relax(spins);
  return team->failed;
}

int tilewright_launch(Body body, void *closure, int32_t unused) {
  /* TVM divides the loop's extent by the group's size, so a task may hold several iterations. */
  Group group = {NULL, plan.tasks < (1 << 24) ? plan.tasks : (1 << 24)};
  int threads = plan.threads < group.tasks ? plan.threads : group.tasks;
  int team_size = threads <= 1 ? 1 : led ? led->size : tilewright_team_size(tilewright_thread_count());
  if (threads > team_size) threads = team_size;
  if (threads <= 1) return body(0, &(Group){NULL, 1}, closure);
  if (led) return launch_in_team(led, body, closure, group, threads);

  Queue queues[threads];
  deal(queues, threads, group.tasks);
  int failed = 0;
  /* Always the whole team: libgomp ends the threads that a smaller one leaves out. A team smaller
   * than expected still finishes, since every member goes through every queue. */
#pragma omp parallel num_threads(team_size) reduction(| : failed)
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
