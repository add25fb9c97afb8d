/* The two limits of a machine: multiply-adds on registers, and a plain read of memory. */
#include <omp.h>
#include <stdint.h>

typedef float Vector __attribute__((vector_size(LANES * 4)));

#if !defined INSTRUCTION
#define STEP(sum, operand) sum = sum * operand + operand
#elif defined __aarch64__
#define STEP(sum, operand) __asm__ volatile(INSTRUCTION : "+w"(sum) : "w"(operand))
#else
#define STEP(sum, operand) __asm__ volatile(INSTRUCTION : "+v"(sum) : "v"(operand))
#endif

static volatile float sink, factor = 0.5f;

/* Each thread runs until the work is gone, so a slow core does not hide a fast one's capacity. */
void multiply_add(int64_t pieces, int64_t steps) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t piece = 0; piece < pieces; piece++) {
    Vector sums[SUMS], scale = (Vector){0} + factor;
#pragma GCC unroll 32
    for (int i = 0; i < SUMS; i++) sums[i] = scale * (float)i;
    for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 32
      for (int i = 0; i < SUMS; i++) STEP(sums[i], scale);
    }
#pragma GCC unroll 32
    for (int i = 0; i < SUMS; i++) scale += sums[i];
    for (int lane = 0; lane < LANES; lane++) sink = scale[lane];
  }
}

/* Each piece is read as `streams` sequences side by side, with a prefetch `ahead` bytes on, if not 0. */
void read_memory(const Vector *data, int64_t pieces, int64_t piece_bytes, int64_t streams, int64_t ahead) {
  int64_t length = piece_bytes / sizeof(Vector) / streams;
#pragma omp parallel for schedule(dynamic)
  for (int64_t piece = 0; piece < pieces; piece++) {
    Vector a = {0}, b = {0}, c = {0}, d = {0};
    for (int64_t i = 0; i < length; i += 4) {
      for (int64_t stream = 0; stream < streams; stream++) {
        const Vector *at = data + (piece * streams + stream) * length + i;
        for (int line = 0; ahead && line < 4 * sizeof(Vector); line += 64)
          __builtin_prefetch((const char *)at + ahead + line, 0, 2);
        a += at[0], b += at[1], c += at[2], d += at[3];
      }
    }
    for (int lane = 0; lane < LANES; lane++) sink = (a + b + c + d)[lane];
  }
}
