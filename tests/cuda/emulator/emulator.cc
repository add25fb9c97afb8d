// Runs a block's threads as fibers, with the fragment layouts of NVIDIA's PTX manual. It is as unkind as a GPU may be:
// each warp runs ahead as far as it can, a copy spoils its target at once and arrives only when waited for, wgmma reads
// as late as it may, shared memory starts as NaNs, and tensor cores truncate.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "emulator.h"

dim3 threadIdx, blockIdx, gridDim;
alignas(1024) unsigned char shared[256 << 10] asm("shared_ptr");  // as TVM names it

namespace {
enum State { FRESH, READY, AT_WARP, AT_BARRIER, AT_SOME_BARRIER, AT_GATE, DONE };
struct Copy { void *to; const void *from; int bytes; bool there; };
struct Offer { uint32_t words[6]; const void *row; };
using Deferred = std::vector<std::function<void()>>;
struct Gate { int arrivals, missing, bytes; uint32_t phase; Deferred copies; };
struct Fiber {
  State state;
  jmp_buf place;
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> groups;
  Deferred issued;
  std::deque<Deferred> batches;
  Gate *gate;
  uint32_t parity;
  Offer offers[2];
  unsigned meetings;
};
Fiber fibers[1024];
char stacks[1024][256 << 10];
jmp_buf scheduler;
const char *fault;
void (*body)(void *), *state;
int room, some_threads;
std::map<void *, Gate> gates;
std::map<void *, int> allowed;

Fiber &self() { return fibers[threadIdx.x]; }
void pause(State why) {
  self().state = why;
  if (!_setjmp(self().place)) _longjmp(scheduler, 1);
}
void resume(uint32_t number) {
  threadIdx.x = number;
  if (_setjmp(scheduler)) return;
  if (self().state == READY) _longjmp(self().place, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number], 0, sizeof *stacks};
  makecontext(&context, [] { body(state), pause(DONE); }, 0);
  setcontext(&context);
}
int count(Fiber *first, int fibers, State state) {
  int found = 0;
  for (int i = 0; i < fibers; i++) found += first[i].state == state;
  return found;
}
// Lets them go on if `wanted` of them are in that state.
bool wake(Fiber *first, int fibers, State state, int wanted) {
  if (!wanted || count(first, fibers, state) != wanted) return false;
  for (int i = 0; i < fibers; i++)
    if (first[i].state == state) first[i].state = READY;
  return true;
}
void advance(Gate &gate) {
  if (!gate.missing && !gate.bytes) gate.missing = gate.arrivals, gate.phase ^= 1;
}
bool is_open(Gate &gate, uint32_t parity) {
  if (gate.phase != parity) return true;
  for (auto &copy : gate.copies) copy();
  gate.copies.clear(), advance(gate);
  return gate.phase != parity;
}
bool run_warp(uint32_t first) {
  for (bool moved = false;; moved = true) {
    bool now = wake(fibers + first, 32, AT_WARP, 32);
    for (uint32_t i = first; i < first + 32; i++) {
      if (fibers[i].state == AT_GATE && is_open(*fibers[i].gate, fibers[i].parity)) fibers[i].state = READY;
      if (fibers[i].state <= READY) resume(i), now = true;
    }
    if (!now) return moved;
  }
}
void run_block(uint32_t threads) {
  gates.clear();
  for (uint32_t i = 0; i < threads; i++) fibers[i] = {FRESH};
  for (unsigned round = blockIdx.x; !fault; round++) {
    bool moved = wake(fibers, threads, AT_BARRIER, threads) || wake(fibers, threads, AT_SOME_BARRIER, some_threads);
    for (uint32_t turn = 0; turn < threads; turn += 32) moved |= run_warp(round % 2 ? threads - 32 - turn : turn);
    if (count(fibers, threads, DONE) == (int)threads) return;
    if (!moved) fault = "threads diverged at a barrier or an exchange, or wait at a gate for ever";
  }
}

// What each lane of the warp offers.
struct Meeting {
  unsigned parity = self().meetings++ % 2, lane = threadIdx.x % 32, first = threadIdx.x - lane;
  Meeting(Offer own) { self().offers[parity] = own, pause(AT_WARP); }
  const Offer &operator[](int other) const { return fibers[first + other].offers[parity]; }
};
void within_shared(const void *place, int bytes) {
  auto offset = (const unsigned char *)place - shared;
  if (offset < 0 || offset + bytes > room || offset % bytes) fault = "a bad address in shared memory";
}

double widened(uint32_t bits, int mantissa) {
  int most = (1 << (15 - mantissa)) - 1, exponent = bits >> mantissa & most, fraction = bits & ((1 << mantissa) - 1);
  double size = ldexp(fraction + (exponent ? 1 << mantissa : 0), max(exponent, 1) - most / 2 - mantissa);
  return (bits & 0x8000 ? -1 : 1) * (exponent < most ? size : fraction ? NAN : INFINITY);
}
uint32_t rounded(double x, int mantissa) {
  int most = (1 << (15 - mantissa)) - 1, sign = signbit(x) ? 0x8000 : 0;
  if (!isfinite(x)) return isnan(x) ? 0x7FFF : sign | most << mantissa;
  int exponent = max(x ? ilogb(x) + most / 2 : 0, 1);
  return sign | min(((exponent - 1) << mantissa) + (int)rint(ldexp(fabs(x), most / 2 + mantissa - exponent)), most << mantissa);
}
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c, int m) {
  auto half = [=](int shift) { return rounded(widened(a >> shift, m) * widened(b >> shift, m) + widened(c >> shift, m), m); };
  return half(0) | half(16) << 16;
}
template <int mantissa> float half_value(uint32_t bits) {
  static std::vector<float> table = [] {
    std::vector<float> values;
    for (uint32_t each = 0; each < 1 << 16; each++) values.push_back(widened(each, mantissa));
    return values;
  }();
  return table[bits & 0xFFFF];
}

// `add` gets the eight words of a row and of a column.
template <typename Sum, typename Add> void mma(Sum *c, Offer own, Add add) {
  Meeting warp(own);
  for (int i = 0; i < 4; i++) {
    uint32_t a[8], b[8], group = warp.lane / 4, column = warp.lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; k++) {
      a[k] = warp[4 * group + k % 4].words[i / 2 + k / 4 * 2];
      b[k] = warp[4 * column + k % 4].words[4 + k / 4];
    }
    c[i] = add(c[i], a, b);
  }
}
template <int mantissa> float truncated_sum(float sum, uint32_t *a, uint32_t *b) {
  double exact = sum;
  for (int k = 0; k < 16; k++)
    exact += (double)half_value<mantissa>(a[k / 2] >> k % 2 * 16) * half_value<mantissa>(b[k / 2] >> k % 2 * 16);
  return fabs((float)exact) > fabs(exact) ? nextafterf(exact, 0) : (float)exact;
}
int dotted(int sum, uint32_t *a, uint32_t *b) {
  for (int k = 0; k < 8; k++) sum = __dp4a(a[k], b[k], sum);
  return sum;
}

// In each 128 bytes, vectors change places by the next three bits of their address.
unsigned char *swizzled(const void *start, int64_t offset) {
  offset += (const unsigned char *)start - shared;
  return shared + (offset ^ (offset >> 3 & 0x70));
}
// The 32 bytes along k of one row of wgmma's operand.
void read_row(uint32_t *words, const void *start, int row, bool turned) {
  for (int k = 0; k < 16; k++)
    memcpy((uint16_t *)words + k, swizzled(start, turned ? row / 64 * 8192 + k * 128 + row % 64 * 2 : row * 128 + k * 2), 2);
}
void copy_later(void *to, int bytes, void *gate, std::function<void()> copy) {
  within_shared(to, 16), within_shared((unsigned char *)to + bytes - 16, 16);
  if (fault) return;
  memset(to, 0xFF, bytes);
  gates.at(gate).copies.push_back([=] { copy(), gates.at(gate).bytes -= bytes; });
}
}  // namespace

extern "C" void __ubsan_handle_type_mismatch_v1(void *, void *) { fault = "a misaligned address"; }

cudaError_t allow(void *kernel, int bytes) { return allowed[kernel] = bytes, bytes > 227 << 10 ? "too much shared memory" : nullptr; }
cudaError_t run(void *kernel, void (*function)(void *), void *values, uint32_t blocks, uint32_t threads, int bytes) {
  if (threads > 1024 || threads % 32 || bytes > max(allowed[kernel], 48 << 10)) return "an invalid launch";
  body = function, state = values, room = bytes, fault = nullptr;
  for (uint32_t block = 0; block < blocks && !fault; block++) {
    memset(shared, 0xFF, bytes + 1024);
    blockIdx.x = blocks - 1 - block, gridDim.x = blocks;
    run_block(threads);
    for (int i = 0; i < 1024; i++)
      if (shared[bytes + i] != 0xFF) fault = "a write past the end of shared memory";
  }
  return fault;
}

void __syncthreads() { pause(AT_BARRIER); }
void tw_some_barrier(int threads) { some_threads = threads, pause(AT_SOME_BARRIER); }
void __syncwarp() { pause(AT_WARP); }
uint32_t __shfl_xor_sync(uint32_t, uint32_t word, int lanes) {
  Meeting warp(Offer{{word}});
  return warp[warp.lane ^ lanes].words[0];
}
uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t nibbles) {
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) result |= (((uint64_t)high << 32 | low) >> 8 * (nibbles >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
  return sum;
}

void fetch(void *to, const void *from, int bytes, bool there) {
  within_shared(to, bytes);
  if (there && (uintptr_t)from % bytes) fault = "a misaligned copy";
  if (!fault) memset(to, 0xFF, bytes), self().open.push_back({to, from, bytes, there});
}
void tw_commit() { self().groups.push_back(self().open), self().open.clear(); }
void tw_wait(unsigned pending) {
  for (auto &groups = self().groups; groups.size() > pending; groups.pop_front())
    for (Copy copy : groups.front()) copy.there ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
}

void tw_matrices(uint32_t *words, const void *row) {
  within_shared(row, 16);
  Meeting warp(Offer{{}, row});
  for (int i = 0; i < 4; i++) words[i] = ((uint32_t *)warp[8 * i + warp.lane / 4].row)[warp.lane % 4];
}
void tw_matrices_turned(uint32_t *words, const void *row) {
  within_shared(row, 16);
  Meeting warp(Offer{{}, row});
  auto element = [&](int row) -> uint32_t { return ((uint16_t *)warp[row].row)[warp.lane / 4]; };
  for (int i = 0; i < 4; i++) words[i] = element(8 * i + warp.lane % 4 * 2) | element(8 * i + warp.lane % 4 * 2 + 1) << 16;
}
void tw_mma_float16(float *c, OPERANDS) { mma(c, {{a0, a1, a2, a3, b0, b1}}, truncated_sum<10>); }
void tw_mma_bfloat16(float *c, OPERANDS) { mma(c, {{a0, a1, a2, a3, b0, b1}}, truncated_sum<7>); }
void tw_mma_int8(int *c, OPERANDS) { mma(c, {{a0, a1, a2, a3, b0, b1}}, dotted); }

void tw_gate(void *gate, uint32_t arrivals) { within_shared(gate, 8), gates[gate] = {(int)arrivals, (int)arrivals}; }
void tw_arrive(void *gate) { gates.at(gate).missing--, advance(gates.at(gate)); }
void tw_expect(void *gate, uint32_t bytes) { gates.at(gate).bytes += bytes, tw_arrive(gate); }
void tw_pass(void *gate, uint32_t parity) { self().gate = &gates.at(gate), self().parity = parity, pause(AT_GATE); }
void tw_copy_bytes(void *to, const void *from, uint32_t bytes, void *gate) {
  if (((uintptr_t)from | bytes) % 16) fault = "a misaligned copy";
  copy_later(to, bytes, gate, [=] { memcpy(to, from, bytes); });
}
void tw_copy_mapped(void *to, const tw_Map *given, int batch, int top, int left, void *gate) {
  tw_Map map = *given;
  int64_t pitch = map.columns * map.itemsize;
  if ((uintptr_t)to % 1024 || ((uintptr_t)map.data | pitch) % 16 || map.box_rows > 256) fault = "a box that TMA cannot copy";
  copy_later(to, 128 * map.box_rows, gate, [=] {
    for (int i = 0; i < 128 * map.box_rows; i++) {
      int64_t row = top + i / 128, byte = left * map.itemsize + i % 128;
      *swizzled(to, i) = row < map.rows && byte < pitch ? map.data[(batch * map.rows + row) * pitch + byte] : 0;
    }
  });
}

void group_mma(GroupProduct p) {
  int lane = threadIdx.x % 32, top = threadIdx.x / 32 % 4 * 16 + lane / 4;
  uint32_t held[2][8];
  if (!p.a) {
    Meeting warp(Offer{{p.held[0], p.held[1], p.held[2], p.held[3]}});
    for (int i = 0; i < 16; i++) held[i / 8][i % 8] = warp[lane / 4 * 4 + i % 4].words[i / 8 + i % 8 / 4 * 2];
  }
  self().issued.push_back([=]() mutable {
    for (int half = 0; p.a && half < 2; half++) read_row(held[half], p.a, top + 8 * half, p.turned_a);
    if (!p.adding) memset(p.sums, 0, 2 * p.columns);
    for (int i = 0; i < p.columns / 2; i++) {
      uint32_t b[8], *a = held[i % 4 / 2];
      read_row(b, p.b, i / 4 * 8 + lane % 4 * 2 + i % 2, p.turned_b);
      if (p.factors == OF_int8) ((int *)p.sums)[i] = dotted(((int *)p.sums)[i], a, b);
      else ((float *)p.sums)[i] = (p.factors == OF_float16 ? truncated_sum<10> : truncated_sum<7>)(((float *)p.sums)[i], a, b);
    }
  });
}
void tw_group_commit() { self().batches.push_back(self().issued), self().issued.clear(); }
void tw_group_wait(unsigned pending) {
  for (auto &batches = self().batches; batches.size() > pending; batches.pop_front())
    for (auto &product : batches.front()) product();
  __syncwarp();
}

uint32_t tw_round_float16(float x) { return rounded(x, 10); }
uint32_t tw_round_bfloat16(float x) { return rounded(x, 7); }
uint32_t tw_fma_float16(uint32_t a, uint32_t b, uint32_t c) { return fma_halves(a, b, c, 10); }
uint32_t tw_fma_bfloat16(uint32_t a, uint32_t b, uint32_t c) { return fma_halves(a, b, c, 7); }
float tw_widen_float16(uint32_t bits) { return half_value<10>(bits); }
