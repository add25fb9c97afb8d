/* Runs one kernel with no Python: harness SIZE FILE... The last file is the output, and is rewritten. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct { void *data; int32_t device, id, rank, dtype; int64_t *shape, *strides; uint64_t offset; } Tensor;
typedef struct { int32_t type, padding; int64_t value; } Any;

int __tvm_ffi_main(void *, Any *, int32_t, Any *);
int tilewright_launch(), tilewright_free();
void *tilewright_allocate();
void *__TVMBackendParallelLaunch = tilewright_launch, *__TVMBackendFreeWorkspace = tilewright_free;
void *__TVMBackendAllocWorkspace = tilewright_allocate;

int main(int count, char **arguments) {
  Tensor tensors[16] = {0};
  Any values[16] = {{1, 0, atol(arguments[1])}}, result = {0};
  FILE *file;
  long bytes;
  for (int i = 2; i < count; i++) {
    file = fopen(arguments[i], "r+b");
    fseek(file, 0, SEEK_END);
    bytes = ftell(file);
    rewind(file);
    if (fread(tensors[i].data = malloc(bytes), 1, bytes, file) != bytes) return 1;
    values[i - 1] = (Any){7, 0, (intptr_t)&tensors[i]};
  }
  if (__tvm_ffi_main(NULL, values, count - 1, &result)) return 1;
  rewind(file);
  return fwrite(tensors[count - 1].data, 1, bytes, file) != bytes || fclose(file);
}
