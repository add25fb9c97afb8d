/* Runs a plan: it evaluates the sizes, allocates the results, and launches each kernel's variant for its size.
 *
 * A model's weights evict everything else from the caches, so the few microseconds that Python would need around a
 * plan become hundreds. Python is therefore called only for operator steps, views, unusual allocations and failures. */
#include <time.h>

#include "driver.h"

/* Larger results are allocated in Python, which gives them huge pages. */
#define MOST_QUICK_ELEMENTS (1 << 20)

/* These are the fields of a `BoundPlan` and of a `QuickAllocator`, and the members of `_Failure`, in driver.py. */
enum { PLAN, CONSTANTS, DEVICES, CALLBACKS, NUMPY_TYPE, ADDRESS_OF, ALLOCATORS, KEEP_TEAM };
enum { ALLOCATOR_FUNCTION, ALLOCATOR_DTYPE };
enum { UNSUPPORTED_SIZES, LAUNCH_FAILED, FLAG_RAISED };

/* driver.py and encoding.py write these structs.
 * A `number` or a `layout` is an index among the call's numbers. Four lists follow the header: the size program of the
 * limits, which has no numbers, then the plan's size program, its stages and its outputs. */
typedef struct { int64_t object_count, arena_number, contiguous_inputs; double *seconds; int64_t *calls; } Header;
/* A stage is a run of kernels on one device, or else one operator step. Five lists follow it: its allocations, the
 * objects that its kernels use, its kernel steps, their failure flags, and the objects that are then released. */
typedef struct { int64_t device, first_step; } Stage;
typedef struct { int64_t object, layout, rank; } Allocation;
typedef struct { int64_t step, offset_number; } Flag;
/* A kernel step is followed by its variants and its operands. `next_weight` is a constant's index, or -1. */
typedef struct { int64_t timer, size_number, next_weight, variant_count, operand_count; } KernelStep;
typedef struct { int64_t size; KernelEntry entry; } Variant;
typedef struct { int64_t storage, index, layout, rank; } Operand;
typedef struct { Bytes bytes; int64_t layout[3]; } Constant;
enum { IN_OBJECT, IN_CONSTANT, IN_PACKED, IN_ARENA };
enum { OPERATOR_STAGE = -1, COMPUTED_OUTPUT = -1 };

/* This is the state of one call. */
typedef struct {
  Object *bound_plan, *objects;
  Object *numbers_object; /* a copy of the numbers, which is made when Python first needs them */
  const Header *header;
  const Constant *constants;
  const int64_t *numbers;
  int64_t number_count;
  char **addresses; /* of the objects, as far as they are known */
  Device *device;   /* of the current stage */
  const List *steps;
} Call;

/* Calls a method of `_Callbacks` with an index, the objects and the numbers. */
static Object *call_back(Call *call, const char *method, long long index) {
  if (!call->numbers_object)
    call->numbers_object = PyBytes_FromStringAndSize(call->numbers, call->number_count * sizeof(int64_t));
  if (!call->numbers_object) return NULL;
  Object *callbacks = PyTuple_GetItem(call->bound_plan, CALLBACKS);
  return PyObject_CallMethod(callbacks, method, "LOO", index, call->objects, call->numbers_object);
}

/* Has Python raise the exception for a failure, unless one is set already. */
static Outcome fail(Object *bound_plan, int failure, long long step, long long flag, const char *cause) {
  Object *callbacks = PyTuple_GetItem(bound_plan, CALLBACKS);
  if (!PyErr_Occurred()) PyObject_CallMethod(callbacks, "fail", "iLLz", failure, step, flag, cause);
  return RAISED;
}

/* Sizes */

static int64_t integer_at(Object *sequence, int64_t index) {
  Object *item = PySequence_GetItem(sequence, index);
  int64_t integer = item ? PyLong_AsLongLong(item) : -1;
  Py_DecRef(item);
  return integer;
}

/* Returns one size of the inputs. The caller must look for an exception. */
static int64_t read_size(const SizeRead *read, Object *inputs, const Tensor *described, int contiguous) {
  int64_t size = 1;
  if (described) {
    const Tensor *input = described + read->input;
    if (read->field == READ_SHAPE) return input->shape[read->axis];
    for (int axis = read->axis + 1; axis < input->rank; axis++) size *= input->shape[axis];
    return size;
  }
  if (read->field == READ_VALUE) return integer_at(inputs, read->input);
  Object *input = PySequence_GetItem(inputs, read->input), *sizes;
  if (!input) return -1;
  /* The stride of a contiguous tensor is taken from its shape, since an axis of extent 1 may have any. */
  int from_shape = read->field == READ_SHAPE || contiguous;
  if ((sizes = from_shape ? PyObject_GetAttrString(input, "shape") : PyObject_CallMethod(input, "stride", NULL))) {
    if (read->field == READ_SHAPE || !contiguous) size = integer_at(sizes, read->axis);
    else for (ptrdiff_t axis = read->axis + 1; axis < PySequence_Size(sizes); axis++) size *= integer_at(sizes, axis);
  }
  Py_DecRef(sizes), Py_DecRef(input);
  return size;
}

/* Evaluates a size program at the sizes of the inputs. */
static Outcome evaluate_for(const List *program, Object *inputs, const Tensor *described, int contiguous,
                            int64_t *numbers) {
  int64_t values[read_count(program) + 1], *value = values;
  FOR_EACH(SizeRead, read, program) {
    *value++ = read_size(read, inputs, described, contiguous);
    if (described || !PyErr_Occurred()) continue;
    return PyErr_ExceptionMatches(PyExc_OverflowError) ? PyErr_Clear(), REFUSED : RAISED;
  }
  return evaluate_sizes(program, values, numbers);
}

/* Objects */

static Object *tuple_of(const int64_t *integers, int64_t count) {
  Object *tuple = PyTuple_New(count);
  for (int64_t i = 0; tuple && i < count; i++) {
    Object *integer = PyLong_FromLongLong(integers[i]);
    if (!integer) return Py_DecRef(tuple), NULL;
    PyTuple_SetItem(tuple, i, integer);
  }
  return tuple;
}

/* Allocates a small tensor with its `QuickAllocator`. Returns NULL if the tensor is left to Python. */
static Object *allocate_quickly(const Call *call, const Allocation *allocation) {
  const int64_t *shape = call->numbers + allocation->layout + 1, *strides = shape + allocation->rank;
  Object *allocator = PyTuple_GetItem(PyTuple_GetItem(call->bound_plan, ALLOCATORS), allocation->object);
  Object *dtype = PyTuple_GetItem(allocator, ALLOCATOR_DTYPE), *tensor = NULL;
  int takes_strides = dtype == NONE;
  int64_t elements = 1;
  for (int64_t axis = allocation->rank - 1; axis >= 0; axis--) {
    if (!takes_strides && shape[axis] != 1 && strides[axis] != elements) return NULL;
    if (__builtin_mul_overflow(elements, shape[axis], &elements) || elements > MOST_QUICK_ELEMENTS) return NULL;
  }
  Object *first = tuple_of(shape, allocation->rank);
  Object *second = takes_strides ? tuple_of(strides, allocation->rank) : retained(dtype);
  if (first && second)
    tensor = PyObject_CallFunctionObjArgs(PyTuple_GetItem(allocator, ALLOCATOR_FUNCTION), first, second, NULL);
  Py_DecRef(first), Py_DecRef(second);
  if (!tensor && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear(); /* Python tries again, and names the cause */
  return tensor;
}

static Outcome allocate(Call *call, const Allocation *allocation) {
  Object *tensor = allocate_quickly(call, allocation);
  if (!tensor && !PyErr_Occurred()) tensor = call_back(call, "allocate", allocation->object);
  return !tensor || PyList_SetItem(call->objects, allocation->object, tensor) ? RAISED : DONE;
}

static Outcome find_address(Call *call, int64_t index) {
  Object *tensor = PyList_GetItem(call->objects, index);
  if (has_type(tensor, PyTuple_GetItem(call->bound_plan, NUMPY_TYPE))) {
    call->addresses[index] = ((NumpyArray *)tensor)->data;
    return DONE;
  }
  Object *address = PyObject_CallFunctionObjArgs(PyTuple_GetItem(call->bound_plan, ADDRESS_OF), tensor, NULL);
  if (address) call->addresses[index] = PyLong_AsVoidPtr(address);
  Py_DecRef(address);
  return PyErr_Occurred() ? RAISED : DONE;
}

/* Returns a list of the inputs, with None for each object that a step will make. */
static Object *first_objects(Object *inputs, int64_t count) {
  ptrdiff_t input_count = PySequence_Size(inputs);
  Object *objects = input_count < 0 ? NULL : PyList_New(count);
  for (ptrdiff_t i = 0; objects && i < count; i++) {
    Object *object = i < input_count ? PySequence_GetItem(inputs, i) : retained(NONE);
    if (!object) return Py_DecRef(objects), NULL;
    PyList_SetItem(objects, i, object);
  }
  return objects;
}

/* Kernels */

static double seconds_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Describes an operand as the kernel takes it. */
static Tensor tensor_for(const Call *call, const Operand *operand) {
  const int64_t *layout = call->numbers + operand->layout;
  int32_t rank = operand->rank;
  char *start;
  if (operand->storage == IN_ARENA) {
    start = call->device->arena + call->numbers[operand->index];
  } else if (operand->storage == IN_OBJECT) {
    start = call->addresses[operand->index];
  } else {
    start = (char *)call->constants[operand->index].bytes.start;
    if (operand->storage == IN_PACKED) layout = call->constants[operand->index].layout, rank = 1;
  }
  int64_t *shape = (int64_t *)layout + 1;
  const DeviceSettings *device = call->device->settings;
  return (Tensor){start + layout[0], device->type, device->id, rank, 0, shape, shape + rank, 0};
}

/* Launches the current stage's kernels, and returns zero on success. It may not have the GIL. */
static int replay(void *argument) {
  const Call *call = argument;
  Device *device = call->device;
  const KernelStep *step = (const KernelStep *)call->steps->words, *end = (const KernelStep *)list_after(call->steps);
  for (double started = seconds_now(); step < end;) {
    const Variant *variant = (const Variant *)(step + 1), *largest = variant + step->variant_count - 1;
    const Operand *operands = (const Operand *)(largest + 1);
    int64_t size = call->numbers[step->size_number];
    while (variant < largest && variant->size < size) variant++;

    Tensor tensors[step->operand_count + 1];
    Argument arguments[step->operand_count + 2];
    arguments[0] = (Argument){ARGUMENT_INTEGER, 0, size};
    for (int i = 0; i < step->operand_count; i++) {
      tensors[i] = tensor_for(call, operands + i);
      arguments[i + 1] = (Argument){ARGUMENT_TENSOR, 0, (intptr_t)&tensors[i]};
    }
    const Bytes *next_weight = step->next_weight < 0 ? NULL : &call->constants[step->next_weight].bytes;
    if (device->functions->launch(device, variant->entry, arguments, step->operand_count + 1, next_weight)) return 1;

    double finished = seconds_now();
    call->header->seconds[step->timer] += finished - started;
    started = finished, step = (const KernelStep *)(operands + step->operand_count);
  }
  return 0;
}

static Outcome run_kernels(Call *call, const Stage *stage, const List *used_objects) {
  Device *device = call->device;
  Object *encoded = PyTuple_GetItem(PyTuple_GetItem(call->bound_plan, DEVICES), stage->device);
  if (!device->block && open_device(device, encoded, call->numbers[call->header->arena_number])) return RAISED;
  FOR_EACH(int64_t, index, used_objects) if (!call->addresses[*index] && find_address(call, *index)) return RAISED;
  call->steps = list_after(used_objects);
  if (device->functions->enter(device, replay, call, PyObject_IsTrue(PyTuple_GetItem(call->bound_plan, KEEP_TEAM))))
    return fail(call->bound_plan, LAUNCH_FAILED, 0, 0, device->failure);
  FOR_EACH(Flag, flag, list_after(call->steps)) {
    int64_t value = device->functions->read_flag(device, call->numbers[flag->offset_number]);
    if (value) return fail(call->bound_plan, FLAG_RAISED, flag->step, value, NULL);
  }
  return DONE;
}

/* The whole plan */

static Outcome run_operator(Call *call, const Stage *stage) {
  Object *result = call_back(call, "run_operator", stage->first_step);
  Py_DecRef(result);
  return result ? DONE : RAISED;
}

static Outcome run_stages(Call *call, const List *stages, Device *devices) {
  for (const Stage *stage = (const Stage *)stages->words; stage < (const Stage *)list_after(stages);) {
    const List *allocations = (const List *)(stage + 1), *used_objects = list_after(allocations);
    const List *released = list_after(list_after(list_after(used_objects)));
    FOR_EACH(Allocation, allocation, allocations) if (allocate(call, allocation)) return RAISED;
    call->device = stage->device == OPERATOR_STAGE ? NULL : devices + stage->device;
    if (call->device ? run_kernels(call, stage, used_objects) : run_operator(call, stage)) return RAISED;
    FOR_EACH(int64_t, index, released) PyList_SetItem(call->objects, *index, retained(NONE));
    stage = (const Stage *)list_after(released);
  }
  return DONE;
}

/* Each of `outputs` is the index of an object that is returned as it is, or COMPUTED_OUTPUT. */
static Object *collect_outputs(Call *call, const List *outputs) {
  Object *results = PyList_New(outputs->length);
  for (int64_t i = 0; results && i < outputs->length; i++) {
    Object *output = outputs->words[i] == COMPUTED_OUTPUT ? call_back(call, "output", i)
                                                          : retained(PyList_GetItem(call->objects, outputs->words[i]));
    if (!output) return Py_DecRef(results), NULL;
    PyList_SetItem(results, i, output);
  }
  return results;
}

/* Runs the stages, once the numbers are known. Returns the list of outputs, or NULL with an exception set. */
static Object *run_with_numbers(Call *call, const List *stages, Object *inputs, const Tensor *described) {
  if (!(call->objects = first_objects(inputs, call->header->object_count))) return NULL;
  char *addresses[call->header->object_count + 1];
  ptrdiff_t described_count = described ? PyTuple_Size(inputs) : 0;
  for (ptrdiff_t i = 0; i < call->header->object_count; i++)
    addresses[i] = i < described_count ? (char *)described[i].data + described[i].offset : NULL;
  call->addresses = addresses;

  ptrdiff_t device_count = PyTuple_Size(PyTuple_GetItem(call->bound_plan, DEVICES));
  Device devices[device_count + 1];
  for (ptrdiff_t i = 0; i < device_count; i++) devices[i].block = NULL; /* a device is opened by its first stage */
  Object *outputs = run_stages(call, stages, devices) == DONE ? collect_outputs(call, list_after(stages)) : NULL;
  for (ptrdiff_t i = 0; i < device_count; i++) close_device(devices + i);
  Py_DecRef(call->objects);
  return PyErr_Occurred() ? Py_DecRef(outputs), NULL : outputs;
}

Outcome run_plan(Object *bound_plan, Object *inputs, const Tensor *described, Object **outputs) {
  const Header *header = bytes_at(bound_plan, PLAN);
  const List *limits_list = (const List *)(header + 1), *sizes_list = list_after(limits_list);
  const List *limits = (const List *)limits_list->words, *sizes = (const List *)sizes_list->words;
  int64_t numbers[number_count(sizes) + 1];
  Outcome outcome = evaluate_for(limits, inputs, described, header->contiguous_inputs, NULL);
  if (outcome == DONE) outcome = evaluate_for(sizes, inputs, described, header->contiguous_inputs, numbers);
  if (outcome != DONE) return outcome;

  Call call = {bound_plan, NULL, NULL, header, bytes_at(bound_plan, CONSTANTS), numbers, number_count(sizes)};
  *outputs = run_with_numbers(&call, list_after(sizes_list), inputs, described);
  Py_DecRef(call.numbers_object);
  if (!*outputs) return RAISED;
  *header->calls += 1;
  return DONE;
}

/* The functions that Python calls */

/* run(bound_plan, inputs) returns the list of the plan's outputs. */
static Object *run(Object *module, Object *const *arguments, ptrdiff_t count) {
  if (count != 2) return PyErr_SetString(PyExc_RuntimeError, "a bound plan takes one sequence of inputs"), NULL;
  Object *outputs;
  Outcome outcome = run_plan(arguments[0], arguments[1], NULL, &outputs);
  if (outcome == REFUSED) fail(arguments[0], UNSUPPORTED_SIZES, 0, 0, NULL);
  return outcome == DONE ? outputs : NULL;
}

/* evaluate(program, values) takes two bytes objects, and returns the bytes of the numbers, or None. */
static Object *evaluate(Object *module, Object *const *arguments, ptrdiff_t count) {
  const List *program = (const List *)PyBytes_AsString(arguments[0]);
  const int64_t *values = (const int64_t *)PyBytes_AsString(arguments[1]);
  Object *numbers = PyBytes_FromStringAndSize(NULL, number_count(program) * sizeof(int64_t));
  Outcome outcome = numbers ? evaluate_sizes(program, values, (int64_t *)PyBytes_AsString(numbers)) : RAISED;
  if (outcome == DONE) return numbers;
  Py_DecRef(numbers);
  return outcome == REFUSED ? retained(NONE) : NULL;
}

/* Returns the digest of the sources that this library was built from, and its four functions. */
__attribute__((visibility("default"))) Object *tilewright_driver(void) {
  static Method methods[] = {
      {"run", run, FASTCALL}, {"evaluate", evaluate, FASTCALL}, {"make_direct_call", make_direct_call, ONE_ARGUMENT},
      {"first_changed_word", first_changed_word, FASTCALL}};
  return Py_BuildValue("sNNNN", SOURCE_DIGEST, PyCFunction_NewEx(&methods[0], NULL, NULL),
                       PyCFunction_NewEx(&methods[1], NULL, NULL), PyCFunction_NewEx(&methods[2], NULL, NULL),
                       PyCFunction_NewEx(&methods[3], NULL, NULL));
}
