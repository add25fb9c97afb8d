/* Executes AMX instructions on a CPU that lacks them, from the signal that each raises. It follows Intel's manual, for
   tiles of 16 rows of 64 bytes, and aborts on any other use. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
typedef union { uint8_t u8[16][64]; int8_t s8[16][64]; uint16_t half[16][32]; int32_t s32[16][16]; float f32[16][16]; } Tile;

static __thread __attribute__((tls_model("initial-exec"))) Tile *tiles; /* null unless configured */
static const int REGISTERS[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
static struct sigaction before;
long products;

static float widened(uint16_t half) {
  union { uint32_t bits; float value; } both = {half & 0x7F80 ? (uint32_t)half << 16 : 0};
  return both.value;
}

static void configure(const uint8_t *config) {
  for (int i = 0; i < 8; i++)
    if (config[0] != 1 || config[1] || config[16 + 2 * i] != 64 || config[17 + 2 * i] || config[48 + i] != 16) abort();
  tiles = memset(realloc(tiles, 8 * sizeof(Tile)), 0, 8 * sizeof(Tile));
}

static void multiply(int opcode, int prefix, Tile *sums, const Tile *a, const Tile *b) {
  if (sums == a || sums == b || a == b) abort();
  __atomic_add_fetch(&products, 1, __ATOMIC_RELAXED);
  for (int m = 0; m < 16; m++)
    for (int n = 0; n < 16; n++)
      if (opcode == 0x5C)
        for (int k = 0; k < 32; k++) sums->f32[m][n] += widened(a->half[m][k]) * widened(b->half[k / 2][2 * n + k % 2]);
      else if (prefix == PREFIX_66)
        for (int k = 0; k < 64; k++) sums->s32[m][n] += a->u8[m][k] * b->s8[k / 4][4 * n + k % 4];
      else
        for (int k = 0; k < 64; k++) sums->s32[m][n] += a->s8[m][k] * b->u8[k / 4][4 * n + k % 4];
}

static void execute(int number, siginfo_t *information, void *context) {
  greg_t *state = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (uint8_t *)state[REG_RIP], *next = code + 5;
  if (code[0] != 0xC4 || (code[1] & 31) != 2) abort();
  int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6, tile = code[4] >> 3 & 7, base = code[4] & 7;
  uint8_t *address = NULL;
  int64_t stride = 0;
  if (mode != 3) {
    if (base == 4) {
      int index = (*next >> 3 & 7) + (code[1] & 64 ? 0 : 8);
      stride = index == 4 ? 0 : state[REGISTERS[index]] << (*next >> 6);
      base = *next++ & 7;
    }
    if (mode == 0 && base == 5) abort();
    address = (uint8_t *)state[REGISTERS[base + (code[1] & 32 ? 0 : 8)]];
    address += mode == 1 ? *(int8_t *)next : mode == 2 ? *(int32_t *)next : 0;
    next += mode == 2 ? 4 : mode;
  }
  state[REG_RIP] = (greg_t)next;

  if (opcode == 0x49 && prefix == NO_PREFIX && address) configure(address + stride);
  else if (!tiles) abort();
  else if (opcode == 0x49 && prefix == NO_PREFIX) free(tiles), tiles = NULL;
  else if (opcode == 0x49 && prefix == PREFIX_F2) memset(&tiles[tile], 0, sizeof(Tile));
  else if (opcode == 0x4B && prefix == PREFIX_F2)
    for (int row = 0; row < 16; row++) memcpy(tiles[tile].u8[row], address + row * stride, 64);
  else if (opcode == 0x4B && prefix == PREFIX_F3)
    for (int row = 0; row < 16; row++) memcpy(address + row * stride, tiles[tile].u8[row], 64);
  else if (opcode == 0x5C ? prefix == PREFIX_F3 : opcode == 0x5E && (prefix == PREFIX_F3 || prefix == PREFIX_66))
    /* tdpbf16ps, tdpbsud and tdpbusd */
    multiply(opcode, prefix, &tiles[tile], &tiles[base], &tiles[~code[2] >> 3 & 7]);
  else abort();
}

void start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = execute, .sa_flags = SA_SIGINFO}, &before); }
void stop(void) { sigaction(SIGILL, &before, NULL); }
