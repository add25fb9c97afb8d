/* The team of threads that runs kernels. launcher.c has it, sharing.c sizes it, and tape.c uses it. */
#include <stdint.h>

typedef struct { const char *start; int64_t count; } Bytes;

/* How many of the `wanted` threads have a CPU to themselves. Call it outside any parallel region. */
int tilewright_team_size(int wanted);

/* Keeps the threads awake over a run of short kernels: it calls `run` while the others stand by for its kernels.
 * 0 threads are the usual number. */
int tilewright_lead(int (*run)(void *), void *argument, int threads);

/* Tells them which weight they will read next. It must outlive the run. */
void tilewright_expect(const Bytes *weight);
