/* Evaluates a size program, which sizes.py describes and encodes.
 *
 * The arithmetic is Python's: a value is an integer or a float, division rounds down, and a remainder has the sign of
 * its divisor. Where Python would raise an exception or need an integer of more than 64 bits, the program refuses. */
#include <math.h>
#include <stdlib.h>

#include "driver.h"

typedef struct { int64_t is_float; union { int64_t integer; double real; }; } Value;
typedef struct { int64_t code, left, right; } Operation;

/* The order is that of `OPERATIONS` in sizes.py. */
enum {
  ADD, MUL, FLOORDIV, MOD, TRUEDIV, POW, MIN, MAX, LT, LE, EQ, NE, AND, OR,
  NOT, ABS, FLOOR, CEIL, TRUNC, ROUND, SQRT, FLOAT, REFUSE
};

#define MOST_ON_STACK 512
#define LARGEST_EXACT_INTEGER (1LL << 53) /* a double holds every integer up to this one */

/* Every function that computes a result returns 1, or 0 to refuse. */
static int set_integer(Value *result, int64_t integer) { return *result = (Value){0, .integer = integer}, 1; }
static int set_real(Value *result, double real) { return *result = (Value){1, .real = real}, 1; }
static int set_rounded(Value *result, double whole) {
  return whole >= -0x1p63 && whole < 0x1p63 && set_integer(result, (int64_t)whole);
}

static double as_real(Value value) { return value.is_float ? value.real : (double)value.integer; }
/* A long double holds both kinds exactly, on x86-64 and on Arm, so comparisons do not round. */
static long double exactly(Value value) { return value.is_float ? (long double)value.real : value.integer; }
static int is_true(Value value) { return value.is_float ? value.real != 0 : value.integer != 0; }

static int integer_power(int64_t base, int64_t exponent, Value *result) {
  int64_t power = 1;
  for (; exponent; exponent >>= 1) {
    if (exponent & 1 && __builtin_mul_overflow(power, base, &power)) return 0;
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return 0;
  }
  return set_integer(result, power);
}

static int real_power(double base, double exponent, Value *result) {
  double power = pow(base, exponent);
  /* Python raises an exception for an overflow and for 0 to a negative power, and a negative base's root is complex. */
  return (isfinite(power) || !isfinite(base) || !isfinite(exponent)) && set_real(result, power);
}

static int divide_integers(int64_t code, int64_t a, int64_t b, Value *result) {
  if (b == 0) return 0;
  if (b == -1) return code == MOD ? set_integer(result, 0) : a != INT64_MIN && set_integer(result, -a);
  int64_t quotient = a / b, remainder = a % b;
  if (remainder && (remainder < 0) != (b < 0)) quotient -= 1, remainder += b;
  return set_integer(result, code == MOD ? remainder : quotient);
}

static int divide_reals(int64_t code, double a, double b, Value *result) {
  if (b == 0) return 0;
  double remainder = fmod(a, b), quotient = (a - remainder) / b;
  if (remainder != 0 && (remainder < 0) != (b < 0)) quotient -= 1, remainder += b;
  /* The quotient is within a rounding error of a whole number. */
  double whole = floor(quotient);
  return set_real(result, code == MOD ? remainder : quotient - whole > 0.5 ? whole + 1 : whole);
}

static int is_exact_as_real(int64_t a) { return -LARGEST_EXACT_INTEGER <= a && a <= LARGEST_EXACT_INTEGER; }

static int apply_to_integers(int64_t code, int64_t a, int64_t b, Value *result) {
  int64_t exact;
  switch (code) {
    case ADD: return !__builtin_add_overflow(a, b, &exact) && set_integer(result, exact);
    case MUL: return !__builtin_mul_overflow(a, b, &exact) && set_integer(result, exact);
    case FLOORDIV: case MOD: return divide_integers(code, a, b, result);
    /* Python rounds the exact quotient once. Larger operands would be rounded before the division too. */
    case TRUEDIV: return b && is_exact_as_real(a) && is_exact_as_real(b) && set_real(result, (double)a / b);
    case POW: return b < 0 ? real_power(a, b, result) : integer_power(a, b, result);
    case MIN: return set_integer(result, b < a ? b : a);
    case MAX: return set_integer(result, b > a ? b : a);
    case LT: return set_integer(result, a < b);
    case LE: return set_integer(result, a <= b);
    case EQ: return set_integer(result, a == b);
    case NE: return set_integer(result, a != b);
    case AND: return set_integer(result, a & b);
    case OR: return set_integer(result, a | b);
    case NOT: return set_integer(result, !a);
    case ABS: return a != INT64_MIN && set_integer(result, a < 0 ? -a : a);
    case FLOOR: case CEIL: case TRUNC: case ROUND: return set_integer(result, a);
    case SQRT: return a >= 0 && set_real(result, sqrt(a));
    case FLOAT: return set_real(result, a);
    default: return 0;
  }
}

/* At least one of the operands is a float. */
static int apply_to_reals(int64_t code, Value left, Value right, Value *result) {
  double a = as_real(left), b = as_real(right);
  switch (code) {
    case ADD: return set_real(result, a + b);
    case MUL: return set_real(result, a * b);
    case FLOORDIV: case MOD: return divide_reals(code, a, b, result);
    case TRUEDIV: return b != 0 && set_real(result, a / b);
    case POW: return real_power(a, b, result);
    case MIN: return *result = exactly(right) < exactly(left) ? right : left, 1;
    case MAX: return *result = exactly(right) > exactly(left) ? right : left, 1;
    case LT: return set_integer(result, exactly(left) < exactly(right));
    case LE: return set_integer(result, exactly(left) <= exactly(right));
    case EQ: return set_integer(result, exactly(left) == exactly(right));
    case NE: return set_integer(result, exactly(left) != exactly(right));
    case NOT: return set_integer(result, a == 0);
    case ABS: return set_real(result, fabs(a));
    case FLOOR: return set_rounded(result, floor(a));
    case CEIL: return set_rounded(result, ceil(a));
    case TRUNC: return set_rounded(result, trunc(a));
    case ROUND: return set_rounded(result, nearbyint(a)); /* halves go to the even neighbour */
    case SQRT: return !(a < 0) && set_real(result, sqrt(a));
    case FLOAT: return set_real(result, a);
    default: return 0;
  }
}

int64_t read_count(const List *program) { return ITEM_COUNT(SizeRead, program); }

/* Fills the registers, and returns whether every operation has a result and every condition holds. */
static int compute(const List *program, const int64_t *values, Value *registers) {
  const List *literals = list_after(program), *operations = list_after(literals), *conditions = list_after(operations);
  Value *next = registers;
  for (int64_t i = 0; i < read_count(program); i++) set_integer(next++, values[i]);
  FOR_EACH(Value, literal, literals) *next++ = *literal;
  FOR_EACH(Operation, operation, operations) { /* an operation of one operand has it on both sides */
    Value left = registers[operation->left], right = registers[operation->right];
    int computed = left.is_float | right.is_float
                       ? apply_to_reals(operation->code, left, right, next++)
                       : apply_to_integers(operation->code, left.integer, right.integer, next++);
    if (!computed) return 0;
  }
  FOR_EACH(int64_t, condition, conditions) if (!is_true(registers[*condition])) return 0;
  return 1;
}

static const List *number_registers(const List *program) {
  return list_after(list_after(list_after(list_after(program))));
}

int64_t number_count(const List *program) { return number_registers(program)->length; }

Outcome evaluate_sizes(const List *program, const int64_t *values, int64_t *numbers) {
  const List *literals = list_after(program), *operations = list_after(literals);
  size_t count = read_count(program) + ITEM_COUNT(Value, literals) + ITEM_COUNT(Operation, operations);
  Value on_stack[MOST_ON_STACK], *registers = count <= MOST_ON_STACK ? on_stack : malloc(count * sizeof(Value));
  if (!registers) return PyErr_NoMemory(), RAISED;
  int64_t refused = !compute(program, values, registers);
  if (!refused) {
    FOR_EACH(int64_t, index, number_registers(program)) {
      *numbers++ = registers[*index].integer;
      refused |= registers[*index].is_float; /* a size or an offset must be an integer */
    }
  }
  if (registers != on_stack) free(registers);
  return refused ? REFUSED : DONE;
}
