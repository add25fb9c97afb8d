/* A kernel of known length, which shows whether all threads really run at once. */
#include <omp.h>
#include <stdint.h>

/* Each thread runs one chain of dependent steps, which neither a cache nor a sibling thread on its core slows much.
 * Returns the seconds from the first start to the last end, and stores those of the fastest chain. */
double run_chains(int64_t steps, double *fastest) {
  double first = 1e300, last = 0, shortest = 1e300;
#pragma omp parallel reduction(min : first, shortest) reduction(max : last)
  {
#pragma omp barrier
    uint64_t value = 3;
    first = omp_get_wtime();
    for (int64_t step = 0; step < steps; step++) {
      value *= value;
      __asm__ volatile("" : "+r"(value));
    }
    last = omp_get_wtime();
    shortest = last - first;
  }
  *fastest = shortest;
  return last - first;
}
