/* Declares what the files of the native driver share. driver.py describes the driver, and encodes all that it reads.
 *
 * The driver is built with the package. Kernels and the launcher may come from another release, in a saved model or a
 * bundle, so the driver is linked against neither and is given the addresses of their functions. */
#include "../python.h"
#include "../team.h"

/* The driver uses these parts of Python's stable ABI besides those in python.h. */
extern Object _Py_NoneStruct, *PyExc_Exception, *PyExc_OverflowError;
#define NONE (&_Py_NoneStruct)
Object *PyList_New(ptrdiff_t), *PyList_GetItem(Object *, ptrdiff_t);
Object *PySequence_GetItem(Object *, ptrdiff_t), *PyObject_GetAttrString(Object *, const char *);
Object *PyObject_CallMethod(Object *, const char *, const char *, ...), *PyLong_FromLongLong(long long);
Object *PyErr_Occurred(void), *PyErr_NoMemory(void);
ptrdiff_t PyList_Size(Object *), PySequence_Size(Object *);
int PyList_SetItem(Object *, ptrdiff_t, Object *);
int PyDict_SetItem(Object *, Object *, Object *);
int PyObject_RichCompareBool(Object *, Object *, int), PyErr_ExceptionMatches(Object *);
void PyErr_Fetch(Object **, Object **, Object **), PyErr_Restore(Object *, Object *, Object *), Py_IncRef(Object *);
char *PyBytes_AsString(Object *);

/* Python encodes everything as 64-bit words. A list is its length in words, followed by those words. */
typedef struct { int64_t length, words[]; } List;

static inline const List *list_after(const List *list) { return (const List *)(list->words + list->length); }

/* These count, and loop over, the items of a list whose items are structs of words. */
#define ITEM_COUNT(Type, list) ((list)->length / (int64_t)(sizeof(Type) / sizeof(int64_t)))
#define FOR_EACH(Type, item, list) \
  for (const Type *item = (const Type *)(list)->words; item < (const Type *)list_after(list); item++)

/* Returns the content of the bytes object at this index of a tuple. */
static inline const void *bytes_at(Object *tuple, int index) { return PyBytes_AsString(PyTuple_GetItem(tuple, index)); }

/* This is the start of an ndarray, which NumPy 1 and 2 share. */
typedef struct {
  Object *head[2];
  char *data;
  int rank;
  int64_t *shape, *strides;
  Object *base, *dtype;
  int flags;
} NumpyArray;

static inline int has_type(Object *object, Object *type) {
  Object *actual = PyObject_Type(object);
  Py_DecRef(actual);
  return actual == type;
}

/* Returns a new reference to an object. */
static inline Object *retained(Object *object) { return Py_IncRef(object), object; }

/* RAISED means that a Python exception is set. REFUSED means that the sizes do not fit, and that nothing has run. */
typedef enum { DONE, REFUSED, RAISED } Outcome;

/* sizes.c: A size program is five lists: its reads, literals, operations, conditions and numbers. */
typedef struct { int64_t input, field, axis; } SizeRead;
enum { READ_VALUE, READ_SHAPE, READ_STRIDES };
int64_t read_count(const List *program);
int64_t number_count(const List *program);
/* Computes the program's numbers from the values of its reads. */
Outcome evaluate_sizes(const List *program, const int64_t *values, int64_t *numbers);

/* devices.c: A device supplies memory, a stream and launches. */
typedef struct { int32_t type, padding; int64_t value; } Argument; /* the calling convention is TVM's */
typedef int (*KernelEntry)(void *stream, Argument *arguments, int32_t count, Argument *result);
enum { ARGUMENT_INTEGER = 1, ARGUMENT_TENSOR = 7, ARGUMENT_TEXT = 8 };

typedef struct Device Device;
typedef struct {
  /* Calls `run`, which launches a run of kernels, and returns its result. */
  int (*enter)(Device *, int (*run)(void *), void *argument, int keep_team);
  /* Launches a kernel, and returns zero on success. `arguments` has room for one more. `next_weight` may be NULL. */
  int (*launch)(Device *, KernelEntry, Argument *arguments, int count, const Bytes *next_weight);
  /* Returns the failure flag at this offset in the arena, or -1 with an exception set. */
  int64_t (*read_flag)(Device *, int64_t offset);
} DeviceFunctions;

/* devices.py has the same fields in `DeviceSettings`. */
typedef struct {
  int64_t type, id, waits, threads;
  int (**thread_count)(void);
  void (*set_thread_count)(int);
  int (*lead)(int (*run)(void *), void *argument, int threads);
  void (*expect)(const Bytes *weight);
} DeviceSettings;

/* This is a device as one call holds it. */
struct Device {
  const DeviceFunctions *functions;
  const DeviceSettings *settings;
  Object *object, *idle_slots, *block;
  int block_was_idle, in_team, has_stream;
  char *arena;
  void *stream;
  const char *failure; /* a failed launch may give its cause here */
};

/* Opens the device that an `EncodedDevice` describes, with an arena of this size. Returns zero on success. */
int open_device(Device *device, Object *encoded, int64_t arena_bytes);
/* Gives the arena back. The device's `block` may be NULL, and an exception may be set. */
void close_device(Device *device);

/* driver.c: Runs a `BoundPlan` on a sequence of inputs, and sets `outputs` to a list if that is DONE. `described` may
 * be NULL, or else has the address and the shape of each input, which is contiguous. */
Outcome run_plan(Object *bound_plan, Object *inputs, const Tensor *described, Object **outputs);

/* direct_call.c: Returns the native call of a saved model. */
Object *make_direct_call(Object *module, Object *state);

/* snapshots.c: Finds a word of memory that has changed. */
Object *first_changed_word(Object *module, Object *const *arguments, ptrdiff_t argument_count);
