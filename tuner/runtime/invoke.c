/* Calls kernels from Python, with torch tensors lent through DLPack's C exchange table.
 *
 * A small layer takes less time than Python needs to check its input, so the usual call never enters
 * the interpreter. Bundles carry this code: see docs/internals.md. */
#include "python.h"

#define MAX_ARGUMENTS 36
#define MAX_RANK 16

typedef struct {
  uint32_t major, minor;
  void *older, *allocate, *take, *give;
  int (*lend)(Object *, Tensor *);
  int (*current_stream)(int32_t device, int32_t id, void **stream);
} Exchange;

typedef struct { int32_t type, padding; int64_t value; } Any;
typedef int (*Entry)(void *stream, Any *arguments, int32_t count, Any *result);
enum { ANY_INT = 1, ANY_TENSOR = 7, ANY_TEXT = 8, CPU = 1, COMPLEX = 5 };

static const Exchange *exchange;
static Object *tensor_type, *is_neg, *is_conj, *tracing_state, *dispatch_modes;

static Object *fail(Object *kind, const char *message) {
  PyErr_SetString(kind, message);
  return NULL;
}

/* Runs a kernel. Returns zero if that has run, or -1 with a Python error.
 * A GPU kernel that has too little scratch memory does not run, and returns the bytes that it wants as one more tensor. */
static long long run(Object *address, Object *size, Object *const *operands, ptrdiff_t count) {
  Tensor tensors[MAX_ARGUMENTS];
  Any values[MAX_ARGUMENTS + 1], result = {0};
  values[0] = (Any){ANY_INT, 0, PyLong_AsLongLong(size)};
  for (ptrdiff_t i = 0; i < count; i++) {
    if (exchange->lend(operands[i], &tensors[i])) return -1;
    int usable = tensors[i].data != NULL;
    for (int axis = 0; axis < tensors[i].rank; axis++) usable |= !tensors[i].shape[axis];
    if (!usable) return fail(PyExc_RuntimeError, "a tensor has no data"), -1;
    values[i + 1] = (Any){ANY_TENSOR, 0, (intptr_t)&tensors[i]};
  }
  void *stream = NULL;
  if (count && tensors[0].device != CPU && exchange->current_stream(tensors[0].device, tensors[0].id, &stream)) return -1;
  Entry entry = PyLong_AsVoidPtr(address);
  void *thread = PyEval_SaveThread();
  int failed = entry(stream, values, count + 1, &result);
  PyEval_RestoreThread(thread);
  if (!failed) return result.type == ANY_INT ? result.value : 0;
  if (result.type == ANY_TEXT) fail(PyExc_RuntimeError, (const char *)result.value);
  else fail(PyExc_MemoryError, "the kernel could not get its scratch memory");
  return -1;
}

/* call(address, size, *tensors) runs a kernel, and returns the bytes of scratch memory that it lacks. */
static Object *call(Object *self, Object *const *arguments, ptrdiff_t count) {
  if (count < 2 || count > MAX_ARGUMENTS) return fail(PyExc_RuntimeError, "wrong number of arguments");
  long long lacking = run(arguments[0], arguments[1], arguments + 2, count - 2);
  return lacking < 0 ? NULL : Py_BuildValue("L", lacking);
}

/* Returns whether calling `function` gives something false. `argument` may be NULL. */
static int answers_no(Object *function, Object *argument) {
  Object *answer = PyObject_CallFunctionObjArgs(function, argument, NULL);
  int no = answer && !PyObject_IsTrue(answer);
  Py_DecRef(answer);
  return no;
}

static int lend_plain(Object *x, Tensor *tensor) {
  Object *type = PyObject_Type(x);
  Py_DecRef(type);
  return type == tensor_type && !exchange->lend(x, tensor) && tensor->data && tensor->rank <= MAX_RANK &&
         answers_no(is_neg, x) && ((tensor->dtype & 0xFF) != COMPLEX || answers_no(is_conj, x));
}

int tilewright_lend(Object *x, Tensor *tensor) {
  return lend_plain(x, tensor) && answers_no(tracing_state, NULL) && answers_no(dispatch_modes, NULL);
}

/* signature(inputs) returns bytes that are equal for tuples of plain tensors with the same devices, dtypes,
 * shapes, strides and alignment. It returns None for other objects, and while torch is tracing. */
static Object *signature(Object *self, Object *inputs) {
  int64_t key[MAX_ARGUMENTS * (4 + 2 * MAX_RANK)], *end = key;
  ptrdiff_t count = PyTuple_Size(inputs);
  int plain = count <= MAX_ARGUMENTS && answers_no(tracing_state, NULL) && answers_no(dispatch_modes, NULL);
  for (ptrdiff_t i = 0; plain && i < count; i++) {
    Tensor tensor;
    if (!(plain = lend_plain(PyTuple_GetItem(inputs, i), &tensor))) break;
    uintptr_t start = (uintptr_t)tensor.data + tensor.offset;
    *end++ = (int64_t)tensor.id << 32 | tensor.device, *end++ = tensor.dtype, *end++ = tensor.rank;
    *end++ = (start % 16 == 0) + (start % 64 == 0);
    for (int axis = 0; axis < tensor.rank; axis++) *end++ = tensor.shape[axis], *end++ = tensor.strides[axis];
  }
  PyErr_Clear();
  return plain ? PyBytes_FromStringAndSize(key, (end - key) * sizeof *key) : Py_BuildValue("");
}

/* Allocates the outputs, runs the kernel, and returns the one output or a tuple of them. If the shortcut ends in None
 * and one more function, that function allocates the scratch memory. */
static Object *run_shortcut(Object *shortcut, Object *constants, Object *inputs) {
  Object *operands[MAX_ARGUMENTS];
  ptrdiff_t count = 0, outputs = PyTuple_Size(shortcut) - 2;
  Object *scratch = NULL;
  if (outputs > 2 && !PyObject_IsTrue(PyTuple_GetItem(shortcut, outputs))) {
    if (!(scratch = PyObject_CallFunctionObjArgs(PyTuple_GetItem(shortcut, outputs + 1), NULL))) return NULL;
    outputs -= 2;
  }
  for (ptrdiff_t i = 0; i < PyTuple_Size(constants); i++) operands[count++] = PyTuple_GetItem(constants, i);
  for (ptrdiff_t i = 0; i < PyTuple_Size(inputs); i++) operands[count++] = PyTuple_GetItem(inputs, i);
  Object *result = outputs > 1 ? PyTuple_New(outputs) : NULL;
  int failed = outputs > 1 && !result;
  for (ptrdiff_t i = 0; i < outputs && !failed; i++) {
    Object *y = operands[count++] = PyObject_CallFunctionObjArgs(PyTuple_GetItem(shortcut, 2 + i), NULL);
    if (outputs == 1) result = y;
    failed = !y || (outputs > 1 && PyTuple_SetItem(result, i, y));
  }
  if (scratch) operands[count++] = scratch;
  failed = failed || run(PyTuple_GetItem(shortcut, 0), PyTuple_GetItem(shortcut, 1), operands, count);
  Py_DecRef(scratch);
  if (!failed) return result;
  Py_DecRef(result);
  return NULL;
}

/* Calls a bound layer. `self` is (the general call, shortcuts, constants), where shortcuts maps the signatures
 * that the general call has accepted to (address, size, a function that allocates each output). */
static Object *layer(Object *self, Object *arguments, Object *keywords) {
  if (!keywords || !PyDict_Size(keywords)) {
    Object *key = signature(NULL, arguments);
    if (!key) return NULL;
    Object *shortcut = PyDict_GetItem(PyTuple_GetItem(self, 1), key); /* entries are never replaced or removed */
    Py_DecRef(key);
    Object *result = shortcut ? run_shortcut(shortcut, PyTuple_GetItem(self, 2), arguments) : NULL;
    if (result) return result;
    PyErr_Clear();
  }
  return PyObject_Call(PyTuple_GetItem(self, 0), arguments, keywords);
}

static Object *make_layer(Object *self, Object *state) {
  static Method method = {"layer", layer, TUPLE | KEYWORDS, "Run the kernel on the inputs that are not bound."};
  return PyCFunction_NewEx(&method, state, NULL);
}

/* Takes objects that the caller keeps alive, and returns (call, signature, make_layer). */
Object *tilewright_functions(Object *capsule, Object *type, Object *negation, Object *conjugation, Object *tracing,
                             Object *modes) {
  static Method methods[] = {
      {"call", call, FASTCALL}, {"signature", signature, ONE_ARGUMENT}, {"make_layer", make_layer, ONE_ARGUMENT}};
  const Exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!table) return NULL;
  while (table && table->major != 1) table = table->older;
  if (!table || !table->lend) return fail(PyExc_RuntimeError, "this torch does not lend tensors by DLPack 1");
  exchange = table, tensor_type = type, is_neg = negation, is_conj = conjugation;
  tracing_state = tracing, dispatch_modes = modes;
  return Py_BuildValue("NNN", PyCFunction_NewEx(&methods[0], NULL, NULL), PyCFunction_NewEx(&methods[1], NULL, NULL),
                       PyCFunction_NewEx(&methods[2], NULL, NULL));
}
