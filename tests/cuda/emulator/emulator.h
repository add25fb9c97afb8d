// As much of CUDA as the kernels use, on the CPU. It stands in for nvcc's own headers and for device.cuh's PTX.
#include <math.h>
#include <stdint.h>

#define TW_WITHOUT_PTX
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(...)

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct dim3 { uint32_t x; dim3(uint32_t x = 0) : x(x) {} };
extern dim3 threadIdx, blockIdx, gridDim;

template <typename T> static T min(T a, T b) { return a < b ? a : b; }
template <typename T> static T max(T a, T b) { return a < b ? b : a; }
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(uint32_t, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __double_as_longlong(x) __builtin_bit_cast(int64_t, x)
#define __fsub_rn(a, b) ((a) - (b))
#define __dsub_rn(a, b) ((a) - (b))

void __syncthreads(), __syncwarp();
uint32_t __shfl_xor_sync(uint32_t mask, uint32_t word, int lanes);
uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t nibbles);
int __dp4a(int a, int b, int sum);

#define tw_stream16 tw_load16
#define tw_lead()
#define tw_follow()
#define tw_overlay(word, mask, others) ((word) & (mask) | (others))
void fetch(void *to, const void *from, int bytes, bool there);
#define tw_fetch4(to, from, there) fetch(to, from, 4, there)
#define tw_fetch8(to, from, there) fetch(to, from, 8, there)
#define tw_fetch16(to, from, there) fetch(to, from, 16, there)
void tw_commit(), tw_wait(unsigned pending);
void tw_matrices(uint32_t *words, const void *row), tw_matrices_turned(uint32_t *words, const void *row);
#define OPERANDS uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1
void tw_mma_float16(float *c, OPERANDS), tw_mma_bfloat16(float *c, OPERANDS), tw_mma_int8(int *c, OPERANDS);
uint32_t tw_round_float16(float x), tw_round_bfloat16(float x);
uint32_t tw_fma_float16(uint32_t a, uint32_t b, uint32_t c), tw_fma_bfloat16(uint32_t a, uint32_t b, uint32_t c);
float tw_widen_float16(uint32_t bits);

struct tw_Map { unsigned char *data; int64_t itemsize, batch, rows, columns, box_rows; };
#define tw_map(call, ...) tw_Map{__VA_ARGS__}
#define tw_warm_map(number)
#define tw_blocks() ((int)gridDim.x)
#define tw_uniform(value) (value)
#define tw_give_registers(kept)
#define tw_take_registers(wanted)
#define tw_pin(sum)
#define tw_group_begin()
void tw_some_barrier(int threads);
void tw_gate(void *gate, uint32_t arrivals), tw_arrive(void *gate), tw_expect(void *gate, uint32_t bytes), tw_pass(void *gate, uint32_t parity);
void tw_copy_bytes(void *to, const void *from, uint32_t bytes, void *gate);
void tw_copy_mapped(void *to, const tw_Map *map, int batch, int row, int column, void *gate);
void tw_group_commit(), tw_group_wait(unsigned pending);
enum Factors { OF_float16, OF_bfloat16, OF_int8 };
struct GroupProduct { Factors factors; int columns; bool turned_a, turned_b, adding; void *sums; const void *a, *b; uint32_t held[4]; };
void group_mma(GroupProduct product);
#define TW_GROUP_SHARED(dtype, Sum, columns, turned_a, turned_b, ...) \
  static void tw_group_mma(Sum *c, const void *a, const void *b, bool adding) { \
    group_mma({OF_##dtype, columns, turned_a, turned_b, adding, c, a, b}); \
  }
#define TW_GROUP_HELD(dtype, Sum, columns, turned_a, turned_b, ...) \
  static void tw_group_mma(Sum *c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, const void *b, bool adding) { \
    group_mma({OF_##dtype, columns, turned_a, turned_b, adding, c, nullptr, b, {a0, a1, a2, a3}}); \
  }

typedef const char *cudaError_t;
typedef void *cudaStream_t;
const cudaError_t cudaSuccess = nullptr;
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
#define cudaGetErrorString(status) (status)
#define cudaGetDevice(device) cudaSuccess
#define cudaSetDevice(device) cudaSuccess
#define cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, ...) (*(blocks) = 1, cudaSuccess)
#define cudaDeviceGetAttribute(multiprocessors, ...) (*(multiprocessors) = 3, cudaSuccess)
#define cudaMemsetAsync(place, value, bytes, stream) (__builtin_memset(place, value, bytes), cudaSuccess)
#define cudaFuncSetAttribute(kernel, attribute, bytes) allow((void *)kernel, bytes)
cudaError_t allow(void *kernel, int shared);
cudaError_t run(void *kernel, void (*body)(void *), void *state, uint32_t blocks, uint32_t threads, int shared);

template <int... places> struct Places {};
template <typename... A, int... i> void unpacked(void (*kernel)(A...), void **values, Places<i...>) {
  kernel(*(A *)values[i]...);
}
template <typename... A>
cudaError_t cudaLaunchKernel(void (*kernel)(A...), dim3 blocks, dim3 threads, void **values, int shared, cudaStream_t) {
  auto body = [&] { unpacked(kernel, values, Places<__integer_pack((int)sizeof...(A))...>()); };
  return run((void *)kernel, [](void *state) { (*(decltype(body) *)state)(); }, &body, blocks.x, threads.x, shared);
}
