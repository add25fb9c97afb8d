/* Small kernels with TVM's calling convention, on vectors of int32, for plans that the tests write by hand. */
#include <omp.h>
#include <stdint.h>

typedef struct { int32_t *data; int32_t device, id, rank, dtype; int64_t *shape, *strides; uint64_t offset; } Tensor;
typedef struct { int32_t type, padding; int64_t value; } Argument;
#define KERNEL(name) int name(void *stream, Argument *arguments, int32_t count, Argument *result)
#define TENSOR(index) ((Tensor *)arguments[index + 1].value)
#define EACH_ELEMENT for (int64_t i = 0; i < arguments[0].value; i++)
#define AT(index) TENSOR(index)->data[i * TENSOR(index)->strides[0]]

KERNEL(add_one) { EACH_ELEMENT AT(1) = AT(0) + 1; return 0; }
KERNEL(add_ten) { EACH_ELEMENT AT(1) = AT(0) + 10; return 0; }
KERNEL(count_threads) { EACH_ELEMENT AT(1) = omp_get_max_threads(); return 0; }
KERNEL(lack_memory) { return -1; }

/* Takes a table, the indices, the result and the failure flag. */
KERNEL(look_up) {
  *TENSOR(3)->data = 0;
  EACH_ELEMENT {
    int is_within = 0 <= AT(1) && AT(1) < TENSOR(0)->shape[0];
    AT(2) = is_within ? TENSOR(0)->data[AT(1)] : 0;
    if (!is_within) *TENSOR(3)->data = 1;
  }
  return 0;
}

/* Follows a GPU kernel's convention: it asks for its scratch memory, and gives the cause of a failure. Its result is
 * the input plus the stream's handle. */
KERNEL(add_stream) {
  if (arguments[0].value > 100) return *result = (Argument){8, 0, (intptr_t) "too many blocks"}, -1;
  int64_t scratch_bytes = 4 * arguments[0].value;
  if (count < 4 || TENSOR(2)->shape[0] < scratch_bytes) return *result = (Argument){1, 0, scratch_bytes}, 0;
  EACH_ELEMENT TENSOR(2)->data[i] = AT(0) + (intptr_t)stream;
  EACH_ELEMENT AT(1) = TENSOR(2)->data[i];
  return *result = (Argument){1, 0, 0}, 0;
}
