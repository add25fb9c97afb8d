/* Decides how many threads a kernel may use, so that processes which share CPUs do not wait for each other.
 *
 * OpenMP's threads spin, and every parallel loop waits for all of them. If one has lost its CPU, a loop of
 * microseconds takes a time slice. So the team is narrowed when Linux reports that its threads queue for CPUs, and
 * widened again when CPUs are idle. A process that has its CPUs to itself pays for a look at a coarse clock. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "team.h"

/* The team is judged each time its leader has run this long: several time slices, so one short interruption passes. */
#define SECONDS_BETWEEN_JUDGEMENTS 0.025
/* A thread that shares its CPU with another busy one queues for half of the time. Less must be seen twice in a row. */
#define MOST_QUEUED_ONCE 0.42
#define MOST_QUEUED_TWICE 0.25
/* /proc/stat counts in hundredths of a second, so idle time needs a longer look. */
#define SECONDS_BETWEEN_WIDENINGS 0.05
/* The longest wait before the team tries again for CPUs that its own process keeps busy. */
#define MOST_SECONDS_BETWEEN_TRIES 2.0
/* A CPU counts as ours if we get, or would get, all but this much of it. */
#define SLACK 0.25

/* Set by tilewright_share. Until then, a team has as many threads as were asked for. */
static cpu_set_t allowed_at_load;
static _Atomic int most_threads;

/* The CPUs of the calling thread, which its team inherits. A server may pin its workers after they were forked. */
static _Thread_local cpu_set_t allowed;
static _Thread_local int allowed_count;

static _Atomic int narrowed_to = INT_MAX;
static _Atomic int width_changes;

static double seconds_on(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void read_affinity(void) {
  /* Under OMP_PROC_BIND each thread is pinned to one CPU, which says nothing of its team's. */
  if (omp_get_proc_bind() != omp_proc_bind_false || sched_getaffinity(0, sizeof allowed, &allowed))
    allowed = allowed_at_load;
  allowed_count = CPU_COUNT(&allowed);
}

/* The share of its runnable time that this thread has spent queuing for a CPU since it last asked. It is 0 at the
 * first time since the team's width changed, and on a system that keeps no such count. */
static double queued_share(void) {
  static _Thread_local struct { double ran, queued; int width_changes; } last = {.width_changes = -1};
  char text[96] = "";
  double ran, queued;
  int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  int complete = read(file, text, sizeof text - 1) > 0 && sscanf(text, "%lf %lf", &ran, &queued) == 2;
  close(file);
  if (!complete) return 0;
  double runnable = ran - last.ran + queued - last.queued;
  double share = last.width_changes == width_changes && runnable > 0 ? (queued - last.queued) / runnable : 0;
  last.ran = ran, last.queued = queued, last.width_changes = width_changes;
  return share;
}

/* How long these CPUs have been idle in all, since the system started. */
static double idle_seconds(const cpu_set_t *cpus) {
  FILE *file = fopen("/proc/stat", "re");
  if (!file) return 0;
  char line[256];
  double ticks = 0, idle, waiting_for_disk;
  for (int cpu; fgets(line, sizeof line, file) && line[0] == 'c';) {
    int of_one_cpu = line[3] != ' '; /* the first line has the sums over all */
    if (of_one_cpu && sscanf(line, "cpu%d %*u %*u %*u %lf %lf", &cpu, &idle, &waiting_for_disk) == 3)
      ticks += CPU_ISSET(cpu, cpus) ? idle + waiting_for_disk : 0;
  }
  fclose(file);
  return ticks / sysconf(_SC_CLK_TCK);
}

/* One thread at a time changes the width. The others go on with the old one. */
static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;
static struct { _Atomic double moment; double idle, used; cpu_set_t cpus; } last_look;
static double widened_at, narrowed_at, seconds_until_try;

static void look_at_cpus(void) {
  last_look.moment = seconds_on(CLOCK_MONOTONIC);
  last_look.idle = idle_seconds(&last_look.cpus);
  last_look.used = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
}

/* Narrows a team whose threads have been queuing to the number of CPUs that they really got. */
static void narrow_if_queuing(int threads) {
  static _Thread_local double worst_before;
  double worst = 0, cpus = 0;
#pragma omp parallel num_threads(threads) reduction(max : worst) reduction(+ : cpus)
  {
    worst = queued_share();
    cpus = 1 - worst;
  }
  int queuing = worst > MOST_QUEUED_ONCE || (worst > MOST_QUEUED_TWICE && worst_before > MOST_QUEUED_TWICE);
  worst_before = worst;
  if (!queuing || pthread_mutex_trylock(&changing)) return;
  int width = cpus + SLACK;
  narrowed_to = width < 1 ? 1 : width < threads ? width : threads - 1;
  width_changes++;
  last_look.cpus = allowed;
  look_at_cpus();
  narrowed_at = last_look.moment;
  /* Each widening that fails at once doubles the wait for the next try. */
  int failed = narrowed_at < widened_at + 16 * SECONDS_BETWEEN_JUDGEMENTS;
  seconds_until_try = failed ? 2 * seconds_until_try + 4 * SECONDS_BETWEEN_WIDENINGS : 0;
  if (seconds_until_try > MOST_SECONDS_BETWEEN_TRIES) seconds_until_try = MOST_SECONDS_BETWEEN_TRIES;
  pthread_mutex_unlock(&changing);
}

/* Widens the team to the CPUs that other processes leave. */
static void widen_if_idle(void) {
  if (pthread_mutex_trylock(&changing)) return;
  double moment = last_look.moment, idle = last_look.idle, used = last_look.used;
  if (seconds_on(CLOCK_MONOTONIC) >= moment + SECONDS_BETWEEN_WIDENINGS) {
    look_at_cpus();
    double span = last_look.moment - moment, own = (last_look.used - used) / span;
    /* What the process used beyond the team's width may have gone to torch's operators, which take turns with the
     * kernels, or to other threads, which do not. Only a try tells. */
    if (own > narrowed_to && last_look.moment < narrowed_at + seconds_until_try) own = narrowed_to;
    int width = (last_look.idle - idle) / span + own + SLACK;
    if (width > narrowed_to) {
      narrowed_to = width < most_threads ? width : INT_MAX;
      widened_at = last_look.moment;
      width_changes++;
    }
  }
  pthread_mutex_unlock(&changing);
}

static int within_limits(int threads) {
  int limit = narrowed_to < most_threads ? narrowed_to : most_threads;
  if (limit > allowed_count) limit = allowed_count;
  return threads < limit ? threads : limit;
}

int tilewright_team_size(int wanted) {
  static _Thread_local double last_tick, next_judgement;
  if (wanted <= 1 || !most_threads) return wanted;
  double tick = seconds_on(CLOCK_MONOTONIC_COARSE);
  if (tick != last_tick || !allowed_count) {
    last_tick = tick;
    read_affinity();
    if (narrowed_to != INT_MAX && tick >= last_look.moment + SECONDS_BETWEEN_WIDENINGS) widen_if_idle();
    double ran = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    /* The second condition holds in a forked child, whose clock starts again. */
    if (within_limits(wanted) > 1 && (ran >= next_judgement || ran < next_judgement - 2 * SECONDS_BETWEEN_JUDGEMENTS)) {
      next_judgement = ran + SECONDS_BETWEEN_JUDGEMENTS;
      narrow_if_queuing(within_limits(wanted));
    }
  }
  return within_limits(wanted);
}

/* Takes the CPUs that the process may run on, and how many of them its quota lets it keep busy. */
void tilewright_share(const int *cpus, int count, int usable) {
  pthread_mutex_lock(&changing);
  CPU_ZERO(&allowed_at_load);
  for (int i = 0; i < count; i++) CPU_SET(cpus[i], &allowed_at_load);
  most_threads = usable;
  pthread_mutex_unlock(&changing);
}

/* A forked child must not inherit the lock from a thread that it does not have. */
static void lock(void) { pthread_mutex_lock(&changing); }
static void unlock(void) { pthread_mutex_unlock(&changing); }
__attribute__((constructor)) static void start(void) { pthread_atfork(lock, unlock, unlock); }
