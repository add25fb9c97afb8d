/* Compares words of memory with the values that they had earlier. graph/weights/snapshots.py chooses the words. */
#include "driver.h"

char *PyByteArray_AsString(Object *);
ptrdiff_t PyByteArray_Size(Object *);

#define AHEAD 256 /* nearly every object misses the caches, so words are fetched this far ahead */

typedef struct { const volatile uint64_t *address; uint64_t value; } Word;

/* first_changed_word(words, start) takes a bytearray of `Word`s. It returns the index of the first one from `start` on
 * that has another value now, or -1. It reads no word after that one, whose memory may have been freed. */
Object *first_changed_word(Object *module, Object *const *arguments, ptrdiff_t argument_count) {
  const Word *words = (const Word *)PyByteArray_AsString(arguments[0]);
  int64_t count = PyByteArray_Size(arguments[0]) / sizeof(Word), index = PyLong_AsLongLong(arguments[1]);
  for (; index < count; index++) {
    if (index + AHEAD < count) __builtin_prefetch((const void *)words[index + AHEAD].address); /* this never faults */
    if (*words[index].address != words[index].value) return PyLong_FromLongLong(index);
  }
  return PyLong_FromLongLong(-1);
}
