/* Calls a saved model without entering the interpreter, for inputs like some that have passed its checks.
 *
 * A model's weights evict everything else from the caches, so the few microseconds that Python needs around a plan
 * become hundreds, which shows on a short query. saved/shortcuts.py prepares all that this reads. */
#include <omp.h>

#include "python.h"

#define MAX_TENSORS 16
#define MAX_RANK 16

/* The start of an ndarray, which NumPy 1 and 2 share. */
typedef struct {
  Object *head[2];
  char *data;
  int rank;
  intptr_t *shape, *strides;
  Object *base, *dtype;
} Array;

/* `bases` has the place, among the inputs and then the outputs, of each tensor that the tape reads. The offsets of the
 * failure flags in the arena follow. */
typedef struct {
  int64_t tape, values, constants, seconds, calls, arena, threads, base_count, flag_count, bases[];
} Shortcut;

enum { GENERAL, SHORTCUTS, NAMES, BY_PLACE, ARRAY_TYPE }; /* the items of a model's state */
enum { HEADER, MAKERS, KEYS, FINISH };                    /* and those of a shortcut */

extern int (*tilewright_thread_count)(void);
int tilewright_replay(int64_t tape, int64_t values, int64_t constants, char *const *bases, int64_t seconds);
void *tilewright_allocate(int device, int id, uint64_t bytes, int code, int bits);
int tilewright_free(int device, int id, void *data);

/* Adds what a plan depends on to a key, and returns the key's new end, or NULL if `x` is no plain tensor. */
static int64_t *describe(Object *x, Object *array_type, int64_t *key, char **data) {
  Object *type = PyObject_Type(x);
  Py_DecRef(type);
  Tensor tensor;
  if (type == array_type) {
    const Array *array = (const Array *)x;
    tensor = (Tensor){array->data, 0, 0, array->rank, 0, array->shape, array->strides, 0};
    *key++ = (intptr_t)array->dtype;
  } else {
    if (!tilewright_lend(x, &tensor)) return NULL;
    *key++ = (int64_t)tensor.device << 32 | (uint32_t)tensor.dtype;
  }
  if (tensor.rank > MAX_RANK) return NULL;
  *data = (char *)tensor.data + tensor.offset;
  *key++ = tensor.rank * 8 + (uintptr_t)*data % 8;
  for (int axis = 0; axis < tensor.rank; axis++) *key++ = tensor.shape[axis], *key++ = tensor.strides[axis];
  return key;
}

static Object *key_of(Object *const *inputs, ptrdiff_t count, Object *array_type, char **data) {
  int64_t key[MAX_TENSORS * (2 + 2 * MAX_RANK)], *end = count <= MAX_TENSORS ? key : NULL;
  for (ptrdiff_t i = 0; end && i < count; i++) end = inputs[i] ? describe(inputs[i], array_type, end, data + i) : NULL;
  return end ? PyBytes_FromStringAndSize(key, (end - key) * sizeof *key) : NULL;
}

/* key(array_type, *inputs): the bytes that a shortcut is filed under, or None. */
static Object *key(Object *self, Object *const *arguments, ptrdiff_t count) {
  char *data[MAX_TENSORS];
  Object *found = key_of(arguments + 1, count - 1, arguments[0], data);
  PyErr_Clear();
  return found ? found : Py_BuildValue("");
}

/* Returns whether every step has run and raised no flag. */
static int run(const Shortcut *shortcut, char *const *data) {
  char *bases[1 + 2 * MAX_TENSORS];
  if (!(bases[0] = tilewright_allocate(0, 0, shortcut->arena, 0, 0))) return 0;
  for (int i = 0; i < shortcut->base_count; i++) bases[i + 1] = data[shortcut->bases[i]];
  void *thread = PyEval_SaveThread();
  int before = shortcut->threads ? tilewright_thread_count() : 0;
  if (before != shortcut->threads) omp_set_num_threads(shortcut->threads);
  int failed = tilewright_replay(shortcut->tape, shortcut->values, shortcut->constants, bases, shortcut->seconds);
  if (before != shortcut->threads) omp_set_num_threads(before);
  PyEval_RestoreThread(thread);
  for (int i = 0; i < shortcut->flag_count; i++) failed |= *(int32_t *)(bases[0] + shortcut->bases[shortcut->base_count + i]);
  tilewright_free(0, 0, bases[0]);
  *(int64_t *)shortcut->calls += !failed;
  return !failed;
}

/* With keys, `finish` makes an empty dictionary for the outputs. Without, it takes their tuple. */
static Object *finished(Object *outputs, Object *keys, Object *finish) {
  ptrdiff_t count = PyTuple_Size(keys);
  Object *result = PyObject_CallFunctionObjArgs(finish, count ? NULL : outputs, NULL);
  for (ptrdiff_t i = 0; result && i < count; i++) {
    if (PyDict_SetItem(result, PyTuple_GetItem(keys, i), PyTuple_GetItem(outputs, i))) return Py_DecRef(result), NULL;
  }
  return result;
}

/* `data` has the inputs' addresses, and room for the outputs'. */
static Object *straight(Object *shortcut, Object *array_type, char **data, ptrdiff_t inputs) {
  Object *makers = PyTuple_GetItem(shortcut, MAKERS), *result = NULL;
  ptrdiff_t count = PyTuple_Size(makers);
  Object *outputs = PyTuple_New(count);
  int ready = outputs != NULL;
  for (ptrdiff_t i = 0; ready && i < count; i++) {
    int64_t unused[2 + 2 * MAX_RANK];
    Object *y = PyObject_CallFunctionObjArgs(PyTuple_GetItem(makers, i), NULL);
    ready = y && !PyTuple_SetItem(outputs, i, y) && describe(y, array_type, unused, data + inputs + i);
  }
  if (ready && run((const Shortcut *)PyBytes_AsString(PyTuple_GetItem(shortcut, HEADER)), data))
    result = finished(outputs, PyTuple_GetItem(shortcut, KEYS), PyTuple_GetItem(shortcut, FINISH));
  Py_DecRef(outputs);
  return result;
}

/* Whatever goes wrong, the general call then says what it is. */
static Object *model(Object *self, Object *arguments, Object *keywords) {
  Object *names = PyTuple_GetItem(self, NAMES), *array_type = PyTuple_GetItem(self, ARRAY_TYPE), *inputs[MAX_TENSORS];
  ptrdiff_t count = PyTuple_Size(names), given = PyTuple_Size(arguments);
  if (count && count <= MAX_TENSORS && given + (keywords ? PyDict_Size(keywords) : 0) == count &&
      given <= PyLong_AsLongLong(PyTuple_GetItem(self, BY_PLACE))) {
    char *data[2 * MAX_TENSORS];
    for (ptrdiff_t i = 0; i < count; i++)
      inputs[i] = i < given ? PyTuple_GetItem(arguments, i) : PyDict_GetItem(keywords, PyTuple_GetItem(names, i));
    Object *filed = key_of(inputs, count, array_type, data);
    Object *shortcut = filed ? PyDict_GetItem(PyTuple_GetItem(self, SHORTCUTS), filed) : NULL;
    Py_IncRef(shortcut); /* another thread may drop it meanwhile */
    Object *result = shortcut ? straight(shortcut, array_type, data, count) : NULL;
    Py_DecRef(shortcut), Py_DecRef(filed);
    if (result) return result;
    PyErr_Clear();
  }
  return PyObject_Call(PyTuple_GetItem(self, GENERAL), arguments, keywords);
}

/* Returns (the model's call, key). */
Object *tilewright_model(Object *state) {
  static Method methods[] = {{"call", model, TUPLE | KEYWORDS, "Run the model."}, {"key", key, FASTCALL}};
  return Py_BuildValue("NN", PyCFunction_NewEx(&methods[0], state, NULL), PyCFunction_NewEx(&methods[1], NULL, NULL));
}
