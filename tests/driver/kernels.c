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
