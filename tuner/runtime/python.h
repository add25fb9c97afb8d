/* Declares DLPack's tensor, and the part of Python's stable ABI that the launcher uses. With these declarations,
 * building needs no headers and a bundle runs under any Python. */
#include <stddef.h>
#include <stdint.h>

typedef struct Object Object;
typedef struct { const char *name; void *call; int flags; const char *doc; } Method;
enum { TUPLE = 0x1, KEYWORDS = 0x2, ONE_ARGUMENT = 0x8, FASTCALL = 0x80 };
extern Object *PyExc_RuntimeError, *PyExc_MemoryError;
Object *PyCFunction_NewEx(Method *, Object *, Object *), *Py_BuildValue(const char *, ...), *PyObject_Type(Object *);
Object *PyBytes_FromStringAndSize(const void *, ptrdiff_t), *PyDict_GetItem(Object *, Object *);
Object *PyTuple_GetItem(Object *, ptrdiff_t), *PyObject_CallFunctionObjArgs(Object *, ...);
Object *PyObject_Call(Object *, Object *, Object *);
Object *PyTuple_New(ptrdiff_t);
ptrdiff_t PyTuple_Size(Object *), PyDict_Size(Object *);
long long PyLong_AsLongLong(Object *);
int PyObject_IsTrue(Object *), PyTuple_SetItem(Object *, ptrdiff_t, Object *);
void *PyLong_AsVoidPtr(Object *), *PyCapsule_GetPointer(Object *, const char *), *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *), PyErr_SetString(Object *, const char *), PyErr_Clear(void), Py_DecRef(Object *);

typedef struct { void *data; int32_t device, id, rank, dtype; int64_t *shape, *strides; uint64_t offset; } Tensor;
/* Describes `x`, and returns 1, if it is a plain tensor of torch's and torch is not tracing. Saved models carry this. */
int tilewright_lend(Object *x, Tensor *tensor);
