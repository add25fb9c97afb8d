/* Runs a list of kernels with no Python between them. plan/executor.py writes the list. */
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "team.h"

#define MAX_ARGUMENTS 32

typedef struct { void *data; int32_t device, id, rank, dtype; const int64_t *shape, *strides; uint64_t offset; } Tensor;
typedef struct { int32_t type, padding; int64_t value; } Any;
typedef int (*Entry)(void *module, Any *arguments, int32_t count, Any *result);
enum { ANY_INT = 1, ANY_TENSOR = 7, CPU = 1 };

/* `size`, `start` and `layout` are places among the call's values. A layout is an offset in bytes, the
 * shape and the strides. `base` is a place among the tensors, or its complement among the constants. */
typedef struct { int64_t timer, size, variants, operands; } Step;
typedef struct { int64_t size, address; } Variant;
typedef struct { int64_t base, start, layout, rank; } Operand;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* `upcoming` may have, for each step, the place among `weights` of the next that a later step reads, or -1. */
typedef struct {
  const Step *steps;
  char *const *constants, *const *bases;
  double *seconds;
  const int64_t *upcoming;
  const Bytes *weights;
  const int64_t *values;
} Replay;

/* Each step is followed by its variants and its operands, and the last has none. Returns zero on success. */
static int replay(void *argument) {
  const Replay *own = argument;
  const Step *step = own->steps;
  const int64_t *values = own->values, *upcoming = own->upcoming;
  char *const *constants = own->constants, *const *bases = own->bases;
  for (double before = now(); step->variants;) {
    if (upcoming) tilewright_expect(*upcoming < 0 ? NULL : own->weights + *upcoming), upcoming++;
    const Variant *variant = (const Variant *)(step + 1), *last = variant + step->variants - 1;
    const Operand *operand = (const Operand *)(last + 1);
    Tensor tensors[MAX_ARGUMENTS];
    Any arguments[MAX_ARGUMENTS + 1] = {{ANY_INT, 0, values[step->size]}}, result = {0};
    while (variant < last && variant->size < values[step->size]) variant++;
    for (int i = 0; i < step->operands; i++, operand++) {
      const int64_t *layout = values + operand->layout;
      char *data = (operand->base < 0 ? constants[~operand->base] : bases[operand->base]) + values[operand->start];
      tensors[i] = (Tensor){data + layout[0], CPU, 0, operand->rank, 0, layout + 1, layout + 1 + operand->rank, 0};
      arguments[i + 1] = (Any){ANY_TENSOR, 0, (intptr_t)&tensors[i]};
    }
    if (((Entry)variant->address)(NULL, arguments, step->operands + 1, &result)) return 1;
    double after = now();
    own->seconds[step->timer] += after - before;
    before = after, step = (const Step *)operand;
  }
  return 0;
}

int tilewright_replay(const Step *steps, const int64_t *values, char *const *constants, char *const *bases,
                      double *seconds) {
  return replay(&(Replay){steps, constants, bases, seconds, .values = values});
}

/* For a step of decoding, whose kernels are too short to wake the threads for each. */
int tilewright_replay_in_team(const Replay *prepared, const int64_t *values, int threads) {
  Replay own = *prepared;
  own.values = values;
  return tilewright_lead(replay, &own, threads);
}
