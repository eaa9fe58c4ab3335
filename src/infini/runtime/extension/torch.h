/* What the launcher knows of torch's tensors. It is not built against torch. */
#ifndef INFINI_TORCH_H
#define INFINI_TORCH_H

#include "dlpack.h"
#include "launcher.h"

typedef struct {
  PyObject *tensor, *parameter; /* The types. NULL while there is no fast path. */
  const DLExchangeApi *exchange;
  int impl, marks, mask, storage, data, size; /* See torch_layout.py. */
} Torch;

extern Torch torch __attribute__((visibility("hidden")));

static inline const uint8_t *pointer_at(const void *object, int offset) {
  return *(const uint8_t *const *)((const char *)object + offset);
}

/* Whether DLPack can describe the tensor. The description holds until Python code next runs. */
static inline bool torch_borrow(PyObject *tensor, DLTensor *borrowed) {
  const uint8_t *impl = pointer_at(tensor, torch.impl);
  if (!impl || (impl[torch.marks - 1] | impl[torch.marks] << 8) & torch.mask) return false;
  if (torch.exchange->borrow(tensor, borrowed) == 0) return true;
  PyErr_Clear();
  return false;
}

/* A storage can be shrunk, freed or moved under its views, which keep their shapes. */
static inline bool torch_storage_holds(const Operand *operand) {
  if (operand->low == operand->high) return true;
  const uint8_t *impl = pointer_at(operand->object, torch.impl);
  const uint8_t *storage = impl ? pointer_at(impl, torch.storage) : NULL;
  if (!storage) return false;
  uintptr_t data = (uintptr_t)pointer_at(storage, torch.data);
  int64_t size = *(const int64_t *)(storage + torch.size); /* Negative if symbolic. */
  return data && size > 0 && data <= operand->low && operand->high - data <= (uintptr_t)size;
}

#endif
