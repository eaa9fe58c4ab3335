/* A call, split into the key of its plan and its operands: the tensors' addresses and the numbers,
   which may differ between two calls of one plan. What the key's words mean is up to the client. */
#ifndef INFINI_CALL_H
#define INFINI_CALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  union { uintptr_t address; double real; };
  int64_t whole;
  uintptr_t low, high; /* A tensor lies within [low, high). For a number both are 0. */
} InfiniOperand;

typedef struct {
  int64_t *key;
  InfiniOperand *operands;
  size_t key_length, operand_count;
} InfiniCall;

static inline void infini_set_number(InfiniOperand *operand, double real, int64_t whole) {
  operand->real = real;
  operand->whole = whole;
  operand->low = operand->high = 0;
}

/* Also writes each axis's size and stride, which is in elements, to `2 * rank` words of `key`. */
static inline void infini_set_tensor(InfiniOperand *operand, uintptr_t address, uintptr_t item_size,
                                     int rank, const int64_t *shape, const int64_t *strides,
                                     int64_t *key) {
  uintptr_t low = address, high = address + item_size;
  bool is_empty = false;
  for (int axis = 0; axis < rank; axis++) {
    int64_t size = key[2 * axis] = shape[axis];
    int64_t stride = key[2 * axis + 1] = strides[axis];
    uintptr_t span = ((uintptr_t)size - 1) * (uintptr_t)stride * item_size;
    if (stride < 0) low += span;
    else high += span;
    is_empty |= size == 0;
  }
  operand->address = address;
  operand->low = is_empty ? 0 : low;
  operand->high = is_empty ? 0 : high;
}

#endif
