// The entry point's side. Its first argument is the stream, and the others are as in runtime/invoke.c.
struct tw_Tensor { uchar *data; int32_t device, id, rank, dtype; int64_t *shape, *strides; uint64_t offset; };
struct tw_Any { int32_t type, padding; int64_t value; };
struct tw_Shape { int64_t blocks; int threads, shared; bool staying, early; };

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

  void fail(const char *cause) { if (!failure) failure = cause; }
  // The driver's own functions need this of a thread that has not yet used the device.
  void attach() { if (!failure) passed(cudaSetDevice(device)); }

  template <auto kernel, typename... Arguments>
  void launch(tw_Shape shape, Arguments... values) {
    static volatile int known[64];  // by device, how many blocks of it run at once
    void *places[] = {&values...};
    if (shape.blocks > INT32_MAX) failure = "it would take more than 2^31 blocks";
    if (failure || shape.blocks < 1) return;
    int at_once = device < 64 ? known[device] : 0;
    if (!at_once && !(at_once = admit((void *)kernel, shape))) return;
    if (device < 64) known[device] = at_once;
    dim3 blocks(shape.staying ? tw_least(shape.blocks, at_once) : shape.blocks), threads(shape.threads);
    // Only a kernel of this call is sure not to be writing the inputs.
    bool early_allowed = launches++ > 0;
#if CUDART_VERSION >= 12030  // before it, a graph cannot capture such a launch
    if (shape.early && early_allowed) {
      cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
      early.val.programmaticStreamSerializationAllowed = 1;
      cudaLaunchConfig_t config = {blocks, threads, (size_t)shape.shared, stream, &early, 1};
      return (void)passed(cudaLaunchKernelExC(&config, (void *)kernel, places));
    }
#endif
    passed(cudaLaunchKernel(kernel, blocks, threads, places, shape.shared, stream));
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
  // Gives a kernel its shared memory. Returns how many of its blocks run at once, or 0 after a failure.
  int admit(void *kernel, tw_Shape shape) {
    int each, multiprocessors;
    if (passed(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared)) &&
        passed(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, shape.threads, shape.shared)) &&
        passed(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device)))
      return tw_most(each, 1) * multiprocessors;
    return 0;
  }
  cudaStream_t stream;
  tw_Any *arguments;
  int count, device, before, launches = 0;
  const char *failure = nullptr;
};
}  // namespace
