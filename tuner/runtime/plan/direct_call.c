/* Calls a saved model without entering the interpreter, if its arguments need no conversion.
 *
 * saved/direct_call.py prepares all that this reads. Any other call, and any that fails, goes to the model's general
 * call in Python, which converts the arguments or says what is wrong with them. */
#include "driver.h"

enum { NUMPY_CONTIGUOUS_AND_ALIGNED = 0x101, DLPACK_CPU = 1, PYTHON_EQUAL = 2, FREE_AXIS = -1 };

/* These are the fields of `_State` and of `_Route` in saved/direct_call.py. */
enum { GENERAL_CALL, NAMES, POSITIONAL_COUNT, SIGNATURE, NUMPY_TYPE, NUMPY_DTYPES, NUMPY_ROUTES, TORCH_ROUTES };
enum { UNIT_AXES, BOUND_PLAN, RESULT_KEYS, MAKE_RESULT };

/* The signature starts with the launcher's `tilewright_lend`. For each input, it then has a DLPack dtype and a list of
 * extents. */
typedef struct { int (*lend)(Object *, Tensor *); int64_t inputs[]; } Signature;

/* Returns the tuple of the arguments in the order of the inputs, or NULL if they are not exactly the inputs. */
static Object *ordered_inputs(Object *state, Object *arguments, Object *keywords) {
  Object *names = PyTuple_GetItem(state, NAMES);
  ptrdiff_t count = PyTuple_Size(names), positional = PyTuple_Size(arguments);
  if (!count || positional + (keywords ? PyDict_Size(keywords) : 0) != count) return NULL;
  if (positional > PyLong_AsLongLong(PyTuple_GetItem(state, POSITIONAL_COUNT))) return NULL;
  if (positional == count) return retained(arguments);
  Object *inputs = PyTuple_New(count);
  for (ptrdiff_t i = 0; inputs && i < count; i++) {
    Object *name = PyTuple_GetItem(names, i);
    Object *input = i < positional ? PyTuple_GetItem(arguments, i) : PyDict_GetItem(keywords, name);
    if (!input) return Py_DecRef(inputs), NULL;
    PyTuple_SetItem(inputs, i, retained(input));
  }
  return inputs;
}

/* Describes a NumPy array, and returns whether it is contiguous and has this dtype. */
static int describe_numpy(Object *input, Object *dtype, Tensor *tensor) {
  const NumpyArray *array = (const NumpyArray *)input;
  *tensor = (Tensor){.data = array->data, .rank = array->rank, .shape = array->shape};
  return (array->flags & NUMPY_CONTIGUOUS_AND_ALIGNED) == NUMPY_CONTIGUOUS_AND_ALIGNED &&
         PyObject_RichCompareBool(array->dtype, dtype, PYTHON_EQUAL) == 1;
}

/* Describes a plain tensor of torch's, and returns whether it is contiguous, on the CPU, and has this dtype. */
static int describe_torch(const Signature *signature, Object *input, int64_t dtype, Tensor *tensor) {
  if (!signature->lend(input, tensor) || tensor->device != DLPACK_CPU || tensor->dtype != dtype) return 0;
  for (int64_t axis = tensor->rank - 1, stride = 1; axis >= 0; stride *= tensor->shape[axis--])
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) return 0;
  return 1;
}

/* Describes the inputs, and returns whether they fit the signature. `unit_axes` gets one bit for each free axis, the
 * last one lowest, which is set if the axis has extent 1. */
static int describe(Object *state, Object *inputs, int is_numpy, Tensor *tensors, int64_t *unit_axes) {
  const Signature *signature = bytes_at(state, SIGNATURE);
  const int64_t *dtype = signature->inputs;
  Object *numpy_dtypes = PyTuple_GetItem(state, NUMPY_DTYPES);
  for (ptrdiff_t i = 0; i < PyTuple_Size(inputs); i++) {
    Object *input = PyTuple_GetItem(inputs, i);
    const List *extents = (const List *)(dtype + 1);
    if (has_type(input, PyTuple_GetItem(state, NUMPY_TYPE)) != is_numpy) return 0;
    int usable = is_numpy ? describe_numpy(input, PyTuple_GetItem(numpy_dtypes, i), tensors + i)
                          : describe_torch(signature, input, *dtype, tensors + i);
    if (!usable || tensors[i].rank != extents->length) return 0;
    for (int axis = 0; axis < extents->length; axis++) {
      int64_t extent = tensors[i].shape[axis], saved = extents->words[axis];
      if (saved == FREE_AXIS ? extent == 0 : extent != saved) return 0;
      if (saved == FREE_AXIS) *unit_axes = *unit_axes << 1 | (extent == 1);
    }
    dtype = (const int64_t *)list_after(extents);
  }
  return 1;
}

/* Returns the outputs in the model's own structure, as `_Route` describes. */
static Object *make_result(Object *route, Object *outputs) {
  Object *make = PyTuple_GetItem(route, MAKE_RESULT);
  if (make == NONE) return retained(PyList_GetItem(outputs, 0));
  Object *keys = PyTuple_GetItem(route, RESULT_KEYS);
  ptrdiff_t count = PyTuple_Size(keys);
  Object *result = PyObject_CallFunctionObjArgs(make, count ? NULL : outputs, NULL);
  for (ptrdiff_t i = 0; result && i < count; i++)
    if (PyDict_SetItem(result, PyTuple_GetItem(keys, i), PyList_GetItem(outputs, i))) return Py_DecRef(result), NULL;
  return result;
}

static int serves_unit_axes(Object *route, int64_t unit_axes) {
  FOR_EACH(int64_t, served, (const List *)bytes_at(route, UNIT_AXES)) if (*served == unit_axes) return 1;
  return 0;
}

/* Runs the first graph that serves the inputs. Returns NULL, perhaps with an exception set, if there is no result. */
static Object *run_first_route(Object *state, Object *inputs) {
  int is_numpy = has_type(PyTuple_GetItem(inputs, 0), PyTuple_GetItem(state, NUMPY_TYPE));
  Object *routes = PyTuple_GetItem(state, is_numpy ? NUMPY_ROUTES : TORCH_ROUTES); /* no route is ever removed */
  Tensor tensors[PyTuple_Size(inputs)];
  int64_t unit_axes = 0;
  if (!PyList_Size(routes) || !describe(state, inputs, is_numpy, tensors, &unit_axes)) return NULL;
  for (ptrdiff_t i = 0; i < PyList_Size(routes); i++) {
    Object *route = PyList_GetItem(routes, i), *bound_plan = PyTuple_GetItem(route, BOUND_PLAN), *outputs;
    if (!serves_unit_axes(route, unit_axes)) continue;
    if (bound_plan == NONE) return NULL;
    Outcome outcome = run_plan(bound_plan, inputs, tensors, &outputs);
    if (outcome == REFUSED) continue;
    if (outcome == RAISED) return NULL;
    Object *result = make_result(route, outputs);
    Py_DecRef(outputs);
    return result;
  }
  return NULL;
}

static Object *direct_call(Object *state, Object *arguments, Object *keywords) {
  Object *inputs = ordered_inputs(state, arguments, keywords);
  Object *result = inputs ? run_first_route(state, inputs) : NULL;
  Py_DecRef(inputs);
  if (result) return result;
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL; /* such as KeyboardInterrupt */
  PyErr_Clear();
  return PyObject_Call(PyTuple_GetItem(state, GENERAL_CALL), arguments, keywords);
}

Object *make_direct_call(Object *module, Object *state) {
  static Method method = {"call", direct_call, TUPLE | KEYWORDS, "Run the model."};
  return PyCFunction_NewEx(&method, state, NULL);
}
