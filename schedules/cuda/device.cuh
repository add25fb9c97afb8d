// What kernels do beyond plain C. Memory is bytes, and registers hold 32-bit words.
#include <stdint.h>
typedef unsigned char uchar;
typedef unsigned int uint;
#define TW static __device__ __forceinline__
#define tw_select(condition, a, b) ((condition) ? (a) : (b))

TW uint tw_load1(const void *from) { return *(const uchar *)from; }
TW uint tw_load2(const void *from) { return *(const unsigned short *)from; }
TW uint tw_load4(const void *from) { return *(const uint *)from; }
TW void tw_load8(uint *w, const void *from) { uint2 v = *(const uint2 *)from; w[0] = v.x, w[1] = v.y; }
TW void tw_load16(uint *w, const void *from) {
  uint4 v = *(const uint4 *)from;
  w[0] = v.x, w[1] = v.y, w[2] = v.z, w[3] = v.w;
}
TW void tw_store1(void *to, uint a) { *(uchar *)to = a; }
TW void tw_store2(void *to, uint a) { *(unsigned short *)to = a; }
TW void tw_store4(void *to, uint a) { *(uint *)to = a; }
TW void tw_store8(void *to, uint a, uint b) { *(uint2 *)to = uint2{a, b}; }
TW void tw_store16(void *to, uint a, uint b, uint c, uint d) { *(uint4 *)to = uint4{a, b, c, d}; }

TW float tw_float(uint bits) { return __uint_as_float(bits); }
TW uint tw_float_bits(float x) { return __float_as_uint(x); }
TW double tw_double(int64_t bits) { return __longlong_as_double(bits); }
TW int64_t tw_double_bits(double x) { return __double_as_longlong(x); }
// These are never fused with a multiplication.
TW float tw_subtract_float32(float a, float b) { return __fsub_rn(a, b); }
TW double tw_subtract_float64(double a, double b) { return __dsub_rn(a, b); }

TW void tw_barrier() { __syncthreads(); }
TW void tw_warp_barrier() { __syncwarp(); }
TW uint tw_exchange(uint word, int lanes) { return __shfl_xor_sync(0xFFFFFFFF, word, lanes); }
TW uint tw_permute(uint low, uint high, uint nibbles) { return __byte_perm(low, high, nibbles); }
TW int tw_dot4(uint a, uint b, int sum) { return __dp4a((int)a, (int)b, sum); }

// To shared memory, or zeros if the source is not there. Those of 4 bytes and more arrive by a later tw_wait.
TW void tw_fetch1(void *to, const void *from, bool there) { tw_store1(to, there ? tw_load1(from) : 0); }
TW void tw_fetch2(void *to, const void *from, bool there) { tw_store2(to, there ? tw_load2(from) : 0); }

#ifndef TW_WITHOUT_PTX
TW uint tw_shared(const void *place) { return __cvta_generic_to_shared(place); }
// The next kernel may start once all blocks have led, and it follows by waiting for their end.
#define tw_lead() asm volatile("griddepcontrol.launch_dependents;")
#define tw_follow() asm volatile("griddepcontrol.wait;" ::: "memory")
// (word & mask) | others. Left to itself, the compiler takes two instructions for two constants.
TW uint tw_overlay(uint word, uint mask, uint others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(others));
  return word;
}
// For what is read once. It stays out of L1, and the load stays where it is written.
TW void tw_stream16(uint *w, const void *from) {
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
}
#define TW_FETCH(bytes, cache) \
  TW void tw_fetch##bytes(void *to, const void *from, bool there) { \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], " #bytes ", %2;" \
                 :: "r"(tw_shared(to)), "l"(from), "r"(there ? bytes : 0) : "memory"); \
  }
TW_FETCH(4, "ca") TW_FETCH(8, "ca") TW_FETCH(16, "cg")
TW void tw_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define tw_wait(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")

// Four matrices of 8×8 halves. Lane 8i + r names row r of matrix i.
#define TW_MATRICES(name, modifier) \
  TW void name(uint *w, const void *row) { \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(tw_shared(row)) : "memory"); \
  }
TW_MATRICES(tw_matrices, "") TW_MATRICES(tw_matrices_turned, ".trans")

// A warp adds 16 rows of 32 bytes times 8 columns to its sums.
#define TW_MMA(name, Sum, held, shape) \
  TW void name(Sum *c, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) { \
    asm volatile("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : held(c[0]), held(c[1]), held(c[2]), held(c[3]) \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  }
TW_MMA(tw_mma_float16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
TW_MMA(tw_mma_bfloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
TW_MMA(tw_mma_int8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")

// A half is the low 16 bits of a word, and the multiply-adds work on both halves of one.
#define TW_HALF(name, type) \
  TW uint tw_round_##name(float x) { \
    unsigned short bits; \
    asm("cvt.rn." type ".f32 %0, %1;" : "=h"(bits) : "f"(x)); \
    return bits; \
  } \
  TW uint tw_fma_##name(uint a, uint b, uint c) { \
    asm("fma.rn." type "x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); \
    return c; \
  }
TW_HALF(float16, "f16") TW_HALF(bfloat16, "bf16")
TW float tw_widen_float16(uint bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
}
#endif
