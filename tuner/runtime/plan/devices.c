/* Implements the driver's device interface for the CPU and for CUDA. devices.py has each device's Python half. */
#include "driver.h"

enum { DLPACK_CPU = 1, DLPACK_BYTE = 0x10801 };
enum { SETTINGS, IDLE_SLOTS, DEVICE_OBJECT }; /* the fields of an `EncodedDevice` */
enum { BLOCK_ADDRESS, BLOCK_SIZE };            /* the first fields of a `MemoryBlock` */

/* Releases the result of a Python call, and returns it as an integer, or -1 with an exception set. */
static int64_t take_integer(Object *result) {
  int64_t integer = result ? PyLong_AsLongLong(result) : -1;
  Py_DecRef(result);
  return integer;
}

static int64_t block_field(Object *block, int field) { return PyLong_AsLongLong(PyTuple_GetItem(block, field)); }

/* The CPU runs its kernels without the GIL, on the launcher's threads. */

static int enter_cpu(Device *device, int (*run)(void *), void *argument, int keep_team) {
  const DeviceSettings *cpu = device->settings;
  void *python_thread = PyEval_SaveThread();
  int failed;
  if ((device->in_team = keep_team)) {
    failed = cpu->lead(run, argument, cpu->threads);
  } else {
    /* OpenMP keeps a count for each calling thread. */
    int count_before = cpu->threads ? (*cpu->thread_count)() : 0;
    if (count_before != cpu->threads) cpu->set_thread_count(cpu->threads);
    failed = run(argument);
    if (count_before != cpu->threads) cpu->set_thread_count(count_before);
  }
  PyEval_RestoreThread(python_thread);
  return failed;
}

static int launch_on_cpu(Device *device, KernelEntry entry, Argument *arguments, int count, const Bytes *next_weight) {
  if (device->in_team) device->settings->expect(next_weight);
  return entry(NULL, arguments, count, &(Argument){0});
}

static int64_t read_cpu_flag(Device *device, int64_t offset) { return *(uint32_t *)(device->arena + offset); }

/* A GPU's kernels are queued on the caller's stream. The GIL is held between launches, since those may need memory. */

static int enter_cuda(Device *device, int (*run)(void *), void *argument, int keep_team) {
  if (!device->has_stream) device->stream = (void *)take_integer(PyObject_CallMethod(device->object, "stream", NULL));
  device->has_stream = 1;
  return PyErr_Occurred() || run(argument);
}

/* Returns the bytes of scratch memory without which the kernel has not run, or 0 if it has, or -1 if it has failed. */
static int64_t try_launch(Device *device, KernelEntry entry, Argument *arguments, int count) {
  Argument result = {0};
  void *python_thread = PyEval_SaveThread();
  int failed = entry(device->stream, arguments, count, &result);
  PyEval_RestoreThread(python_thread);
  if (failed && result.type == ARGUMENT_TEXT) device->failure = (const char *)result.value;
  return failed ? -1 : result.value;
}

static int launch_on_cuda(Device *device, KernelEntry entry, Argument *arguments, int count, const Bytes *next_weight) {
  int64_t lacking = try_launch(device, entry, arguments, count), stride = 1;
  if (lacking > 0) {
    Object *block = PyObject_CallMethod(device->object, "take_memory", "L", (long long)lacking);
    if (!block) return 1;
    void *data = (void *)block_field(block, BLOCK_ADDRESS);
    Tensor scratch = {data, device->settings->type, device->settings->id, 1, DLPACK_BYTE, &lacking, &stride, 0};
    arguments[count] = (Argument){ARGUMENT_TENSOR, 0, (intptr_t)&scratch};
    lacking = try_launch(device, entry, arguments, count + 1);
    Py_DecRef(block); /* only later work on the same stream can get this memory */
  }
  if (!lacking && device->settings->waits) Py_DecRef(PyObject_CallMethod(device->object, "wait", NULL));
  return lacking || PyErr_Occurred();
}

static int64_t read_cuda_flag(Device *device, int64_t offset) {
  return take_integer(PyObject_CallMethod(device->object, "read_flag", "OL", device->block, (long long)offset));
}

static const DeviceFunctions cpu_functions = {enter_cpu, launch_on_cpu, read_cpu_flag};
static const DeviceFunctions cuda_functions = {enter_cuda, launch_on_cuda, read_cuda_flag};

/* Takes an idle block that is large enough out of its slot, so that the usual call runs no Python. */
static Object *take_idle_block(Object *slots, int64_t bytes) {
  for (ptrdiff_t i = 0; i < PyList_Size(slots); i++) {
    Object *block = PyList_GetItem(slots, i);
    if (block == NONE || block_field(block, BLOCK_SIZE) < bytes) continue;
    Py_IncRef(block);
    PyList_SetItem(slots, i, retained(NONE));
    return block;
  }
  return NULL;
}

/* Hands the reference to a block over to an empty slot, and returns whether there was one. */
static int put_into_slot(Object *slots, Object *block) {
  for (ptrdiff_t i = 0; i < PyList_Size(slots); i++)
    if (PyList_GetItem(slots, i) == NONE) return !PyList_SetItem(slots, i, block);
  return 0;
}

int open_device(Device *device, Object *encoded, int64_t arena_bytes) {
  const DeviceSettings *settings = bytes_at(encoded, SETTINGS);
  *device = (Device){settings->type == DLPACK_CPU ? &cpu_functions : &cuda_functions, settings,
                     PyTuple_GetItem(encoded, DEVICE_OBJECT), PyTuple_GetItem(encoded, IDLE_SLOTS)};
  device->block = take_idle_block(device->idle_slots, arena_bytes);
  device->block_was_idle = device->block != NULL;
  if (!device->block) device->block = PyObject_CallMethod(device->object, "take_memory", "L", (long long)arena_bytes);
  if (device->block) device->arena = (char *)block_field(device->block, BLOCK_ADDRESS);
  return !device->block;
}

void close_device(Device *device) {
  if (!device->block) return;
  if (device->block_was_idle && put_into_slot(device->idle_slots, device->block)) return;
  Object *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_DecRef(PyObject_CallMethod(device->object, "give_back", "(O)", device->block));
  Py_DecRef(device->block);
  if (type) PyErr_Restore(type, value, traceback);
}
