/* Declares the team of threads that runs kernels. launcher.c implements it, sharing.c sizes it, and the driver in plan/
 * leads it. Saved models carry these functions, so their signatures must not change. */
#include <stdint.h>

typedef struct { const char *start; int64_t count; } Bytes;

/* Returns how many of the `wanted` threads have a CPU to themselves. Call it outside any parallel region. */
int tilewright_team_size(int wanted);

/* Keeps the threads awake over a run of short kernels: it calls `run` while the others stand by for its kernels.
 * If `threads` is 0, the team has the calling thread's own count. */
int tilewright_lead(int (*run)(void *), void *argument, int threads);

/* Tells the waiting threads which weight they will read next. `weight` must outlive the run. */
void tilewright_expect(const Bytes *weight);
