// The entry point's side. Its first argument is the stream, and the others are as in runtime/invoke.c.
struct tw_Tensor { uchar *data; int32_t device, id, rank, dtype; int64_t *shape, *strides; uint64_t offset; };
struct tw_Any { int32_t type, padding; int64_t value; };

static inline int64_t tw_quotient(int64_t a, int64_t b) { return b ? (a < 0 ? a - b + 1 : a) / b : 0; }
static inline int64_t tw_remainder(int64_t a, int64_t b) { return b ? a - b * tw_quotient(a, b) : 0; }
static inline int64_t tw_least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tw_most(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t tw_clamp(int64_t a, int64_t low, int64_t high) { return tw_most(tw_least(a, high), low); }

namespace {
// One call, on the device of its tensors. After a failure it launches nothing more.
class tw_Call {
 public:
  tw_Call(void *stream, tw_Any *arguments, int count) : stream((cudaStream_t)stream), arguments(arguments), count(count) {
    device = before = tensor(0).id;
    if (passed(cudaGetDevice(&before)) && before != device) passed(cudaSetDevice(device));
    for (int number = 0; number < count - 1; number++) {
      if (tensor(number).device != tensor(0).device || tensor(number).id != device) failure = "the tensors are not on one GPU";
      if ((uintptr_t)data(number) % 16) failure = "a tensor does not start on a multiple of 16 bytes";
    }
  }
  ~tw_Call() { if (before != device) cudaSetDevice(before); }

  const tw_Tensor &tensor(int number) const { return *(tw_Tensor *)arguments[number + 1].value; }
  uchar *data(int number) const { return tensor(number).data + tensor(number).offset; }
  int64_t bytes(int number) const { return number < count - 1 ? tensor(number).shape[0] : 0; }
  void clear(uchar *word) { if (!failure) passed(cudaMemsetAsync(word, 0, 4, stream)); }

  template <auto kernel, typename... Arguments>
  void launch(int64_t blocks, uint threads, int shared, Arguments... values) {
    static volatile uint64_t allowed;  // the devices on which it may have that much shared memory
    void *places[] = {&values...};
    if (blocks > INT32_MAX) failure = "it would take more than 2^31 blocks";
    if (failure || blocks < 1) return;
    if (shared > 48 << 10 && !(device < 64 && allowed >> device & 1)) {
      if (!passed(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared))) return;
      if (device < 64) allowed = allowed | (uint64_t)1 << device;
    }
    passed(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), places, shared, stream));
  }

  // `lacking` is the size of the scratch tensor with which to call again, or 0 if it has run.
  int answer(tw_Any *result, int64_t lacking) const {
    *result = failure ? tw_Any{TEXT, 0, (intptr_t)failure} : tw_Any{INTEGER, 0, lacking};
    return failure ? -1 : 0;
  }

 private:
  enum { INTEGER = 1, TEXT = 8 };
  bool passed(cudaError_t status) {
    if (status != cudaSuccess) failure = cudaGetErrorString(status);
    return !failure;
  }
  cudaStream_t stream;
  tw_Any *arguments;
  int count, device, before;
  const char *failure = nullptr;
};
}  // namespace
