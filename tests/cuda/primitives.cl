// device.cuh for OpenCL, without the tensor cores. They are macros, since a pointer's address space is part of its type.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF
#define ANYWHERE __attribute__((overloadable))
#define tw_select(condition, a, b) ((condition) ? (a) : (b))

#define ACCESSES(space) \
  ANYWHERE uint tw_load1(space uchar *from) { return *from; } \
  ANYWHERE uint tw_load2(space uchar *from) { return as_ushort(vload2(0, from)); } \
  ANYWHERE uint tw_load4(space uchar *from) { return as_uint(vload4(0, from)); } \
  ANYWHERE void tw_store1(space uchar *to, uint a) { *to = a; } \
  ANYWHERE void tw_store2(space uchar *to, uint a) { vstore2(as_uchar2((ushort)a), 0, to); } \
  ANYWHERE void tw_store4(space uchar *to, uint a) { vstore4(as_uchar4(a), 0, to); }
ACCESSES(__global) ACCESSES(__local)
#define tw_load8(w, from) ((w)[0] = tw_load4(from), (w)[1] = tw_load4((from) + 4))
#define tw_load16(w, from) (tw_load8(w, from), tw_load8((w) + 2, (from) + 8))
#define tw_stream16 tw_load16
#define tw_store8(to, a, b) (tw_store4(to, a), tw_store4((to) + 4, b))
#define tw_store16(to, a, b, c, d) (tw_store8(to, a, b), tw_store8((to) + 8, c, d))

#define tw_fetch4(to, from, there) tw_store4(to, (there) ? tw_load4(from) : 0)
#define tw_fetch8(to, from, there) (tw_fetch4(to, from, there), tw_fetch4((to) + 4, (from) + 4, there))
#define tw_fetch16(to, from, there) (tw_fetch8(to, from, there), tw_fetch8((to) + 8, (from) + 8, there))
#define tw_commit()
#define tw_wait(pending)
#define tw_barrier() barrier(CLK_LOCAL_MEM_FENCE)
#define tw_overlay(word, mask, others) ((word) & (mask) | (others))
#define tw_exchange(word, lanes) exchanged(mailboxes, word, lanes)
uint exchanged(__local uint *mailboxes, uint word, int lanes) {
  mailboxes[get_local_id(0)] = word;
  tw_barrier();
  word = mailboxes[get_local_id(0) ^ lanes];
  tw_barrier();
  return word;
}

#define tw_float(bits) as_float((uint)(bits))
#define tw_float_bits(x) as_uint((float)(x))
#define tw_double(bits) as_double((long)(bits))
#define tw_double_bits(x) as_long((double)(x))
#define tw_subtract_float32(a, b) ((a) - (b))
#define tw_subtract_float64(a, b) ((a) - (b))
uint tw_permute(uint low, uint high, uint n) {
  return as_uint(shuffle(as_uchar8((uint2)(low, high)), (uchar4)(n & 7, n >> 4 & 7, n >> 8 & 7, n >> 12 & 7)));
}
int tw_dot4(uint a, uint b, int sum) {
  int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
  return sum + products.x + products.y + products.z + products.w;
}

float tw_widen_float16(uint bits) { ushort own = bits; return vload_half(0, (half *)&own); }
uint tw_round_float16(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
float widen_bfloat16(uint bits) { return as_float(bits << 16); }
uint tw_round_bfloat16(float x) { return isnan(x) ? 0x7FFF : (as_uint(x) + 0x7FFF + (as_uint(x) >> 16 & 1)) >> 16; }
#define FMA(name, widen, round) \
  uint name(uint a, uint b, uint c) { \
    return round(fma(widen(a), widen(b), widen(c))) | round(fma(widen(a >> 16), widen(b >> 16), widen(c >> 16))) << 16; \
  }
FMA(tw_fma_float16, tw_widen_float16, tw_round_float16) FMA(tw_fma_bfloat16, widen_bfloat16, tw_round_bfloat16)
