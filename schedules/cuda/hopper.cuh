// Hopper's copies by TMA, the barriers in shared memory that they report to, and the products of a warpgroup.
#ifndef TW_WITHOUT_PTX
struct alignas(64) tw_Map { uint64_t opaque[16]; };

static void *tw_driver_function(const char *name) {
  void *found = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &found, cudaEnableDefault);
#endif
  return found;
}

// Boxes are 128 bytes wide and arrive swizzled. What lies outside a matrix arrives as zeros.
static tw_Map tw_map(tw_Call &call, uchar *data, uint itemsize, uint64_t batch, uint64_t rows, uint64_t columns, uint box_rows) {
  enum { UINT8, UINT16, NOT_INTERLEAVED = 0, SWIZZLE_128 = 3, L2_128 = 2, ZEROS = 0 };
  using Encode = int(tw_Map *, int, uint, void *, uint64_t *, uint64_t *, uint *, uint *, int, int, int, int);
  static auto encode = (Encode *)tw_driver_function("cuTensorMapEncodeTiled");
  uint64_t extents[] = {columns, rows, batch}, pitches[] = {columns * itemsize, rows * columns * itemsize};
  uint box[] = {128 / itemsize, box_rows, 1}, steps[] = {1, 1, 1};
  tw_Map map = {};
  if (!batch || !rows) return map;  // no block will run
  if ((batch | rows | columns) >> 31) call.fail("an operand has an axis of 2^31 or more");
  call.attach();
  if (!encode || encode(&map, itemsize == 1 ? UINT8 : UINT16, 3, data, extents, pitches, box, steps, NOT_INTERLEAVED,
                        SWIZZLE_128, L2_128, ZEROS))
    call.fail("the driver cannot describe an operand for TMA");
  return map;
}

TW int tw_blocks() { return gridDim.x; }
// The same value, which the compiler now knows to be the whole warp's.
TW int tw_uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }
#define tw_some_barrier(threads) asm volatile("bar.sync 1, %0;" :: "n"(threads) : "memory")
#define tw_give_registers(kept) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(kept))
#define tw_take_registers(wanted) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(wanted))

// A gate's phase ends when `arrivals` threads and all the bytes that it expects have arrived.
TW void tw_gate(void *gate, uint arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               :: "r"(tw_shared(gate)), "r"(arrivals) : "memory");
}
TW void tw_arrive(void *gate) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(tw_shared(gate)) : "memory"); }
TW void tw_expect(void *gate, uint bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(tw_shared(gate)), "r"(bytes) : "memory");
}
TW void tw_pass(void *gate, uint parity) {
  asm volatile("{ .reg .pred open; again: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra again; }"
               :: "r"(tw_shared(gate)), "r"(parity) : "memory");
}

TW void tw_copy_bytes(void *to, const void *from, uint bytes, void *gate) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(tw_shared(to)), "l"(from), "r"(bytes), "r"(tw_shared(gate)) : "memory");
}
TW void tw_copy_mapped(void *to, const tw_Map *map, int batch, int row, int column, void *gate) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(tw_shared(to)), "l"(map), "r"(column), "r"(row), "r"(batch), "r"(tw_shared(gate)) : "memory");
}
#define tw_warm_map(number) asm volatile("prefetch.tensormap [%0];" :: "l"(&tw_maps.each[number]))

// A swizzled operand of wgmma. Each eight rows take 1 KiB, and a transposed box 8 KiB.
TW uint64_t tw_operand(const void *place) {
  return (tw_shared(place) & 0x3FFFF) >> 4 | 8192 >> 4 << 16 | (uint64_t)(1024 >> 4) << 32 | 1ULL << 62;
}
TW void tw_group_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TW void tw_group_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define tw_group_wait(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory")
// No use of this sum moves across here.
TW void tw_pin(float *sum) { asm volatile("" : "+f"(*sum) :: "memory"); }
TW void tw_pin(int *sum) { asm volatile("" : "+r"(*sum) :: "memory"); }

// 64 rows of 32 bytes times `columns`, added to the sums if `adding`. The left side is in shared memory, or in registers.
#define TW_GROUP_SHARED(dtype, Sum, columns, turned_a, turned_b, text, ...) \
  TW void tw_group_mma(Sum *c, const void *a, const void *b, int adding) { \
    asm volatile(text : __VA_ARGS__ : "l"(tw_operand(a)), "l"(tw_operand(b)), "r"(adding)); \
  }
#define TW_GROUP_HELD(dtype, Sum, columns, turned_a, turned_b, text, ...) \
  TW void tw_group_mma(Sum *c, uint a0, uint a1, uint a2, uint a3, const void *b, int adding) { \
    asm volatile(text : __VA_ARGS__ : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(tw_operand(b)), "r"(adding)); \
  }
#endif

struct tw_Maps { tw_Map each[2]; };
#define tw_copy_box(to, number, batch, row, column, gate) tw_copy_mapped(to, &tw_maps.each[number], batch, row, column, gate)
