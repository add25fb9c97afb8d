/* Keeps the threads awake over a run of short kernels. launcher.c has the team, and tape.c uses it. */
#include <stdint.h>

typedef struct { const char *start; int64_t count; } Bytes;

/* Calls `run` while the other threads stand by for its kernels. 0 threads are the usual number. */
int tilewright_lead(int (*run)(void *), void *argument, int threads);

/* Tells them which weight they will read next. It must outlive the run. */
void tilewright_expect(const Bytes *weight);
