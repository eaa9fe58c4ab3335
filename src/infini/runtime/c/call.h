/* A call, split into the key of its plan and its operands: the tensors' addresses and the numbers,
   which may differ between two calls of one plan.

   The runtime only compares keys. Clients write them as is shown here, so that they can share
   plans: the arguments in order, and then a list of the keywords' names, or None. */
#ifndef INFINI_CALL_H
#define INFINI_CALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
  union { uintptr_t address; double real; };
  int64_t whole;
  uintptr_t low, high; /* A tensor lies within [low, high). For a number both are 0. */
} InfiniOperand;

typedef struct {
  int64_t *key;
  InfiniOperand *operands;
  size_t key_length, operand_count;
  uint64_t origins; /* A digest of the tensors' libraries, for a plan that `needs_client`. */
} InfiniCall;

/* An argument's first word has its tag in the low byte. The rest of that word is a bool's value, a
   list's length, a dtype's code, or whatever tells apart what is opaque. A number in a list has two
   more words, as an integer and as a double, and any other is an operand. cpp/requests.py reads
   these. */
enum InfiniTag {
  INFINI_TAG_NONE,
  INFINI_TAG_BOOL,
  INFINI_TAG_INT,
  INFINI_TAG_FLOAT,
  INFINI_TAG_STR,
  INFINI_TAG_LIST,
  INFINI_TAG_TENSOR,
  INFINI_TAG_OPAQUE,
  INFINI_TAG_DTYPE,
};
enum { INFINI_MAX_RANK = 64, INFINI_MAX_NESTING = 2 };

static inline int64_t infini_tagged(enum InfiniTag tag, uint64_t payload) {
  return (int64_t)(tag | payload << 8);
}

static inline size_t infini_string_words(size_t bytes) { return 2 + bytes / 8; }

/* `width` is the bytes of one character. */
static inline void infini_set_string(int64_t *key, const void *text, size_t bytes, int width) {
  key[0] = infini_tagged(INFINI_TAG_STR, bytes << 3 | width);
  key[1 + bytes / 8] = 0;
  memcpy(key + 1, text, bytes);
}

static inline int64_t infini_whole_part(double real) {
  return __builtin_fabs(real) < 0x1p63 ? (int64_t)real : 0;
}

static inline void infini_set_number(InfiniOperand *operand, double real, int64_t whole) {
  operand->real = real;
  operand->whole = whole;
  operand->low = operand->high = 0;
}

typedef struct {
  int dtype; /* DLPack's code | bits << 8. */
  int device_type, device_index, is_writable, rank;
  uintptr_t address;
  const int64_t *shape, *strides; /* In elements. */
} InfiniGeometry;

static inline size_t infini_tensor_words(int rank) { return 2 + 2 * (size_t)rank; }

__attribute__((always_inline)) static inline void infini_set_tensor(InfiniOperand *operand,
                                                                    int64_t *key,
                                                                    const InfiniGeometry *g) {
  key[0] = INFINI_TAG_TENSOR | g->is_writable << 12 | (g->address == 0) << 13 | g->rank << 16 |
           (int64_t)g->dtype << 32;
  key[1] = (int64_t)((uint64_t)g->device_type << 32 | (uint32_t)g->device_index);
  uintptr_t item_size = (uintptr_t)g->dtype >> 11, low = g->address, high = low + item_size;
  bool is_empty = false;
  for (int axis = 0; axis < g->rank; axis++) {
    int64_t size = key[2 + 2 * axis] = g->shape[axis];
    int64_t stride = key[3 + 2 * axis] = g->strides[axis];
    uintptr_t span = ((uintptr_t)size - 1) * (uintptr_t)stride * item_size;
    if (stride < 0) low += span;
    else high += span;
    is_empty |= size == 0;
  }
  operand->address = g->address;
  operand->low = is_empty ? 0 : low;
  operand->high = is_empty ? 0 : high;
}

#endif
