/* What the launcher knows of torch's tensors. It is not built against torch. */
#ifndef INFINI_TORCH_H
#define INFINI_TORCH_H

#include "launcher.h" /* Python.h has to come first. */

#include "../c/dlpack.h"

typedef struct {
  PyObject *tensor, *parameter; /* The types. NULL while there is no fast path. */
  PyTypeObject *storage_type;
  const DLExchangeApi *exchange;
  int plugin; /* The launcher's number for the PrivateUse1 device, or 0 if Python reads that. */
  int impl, marks, mask, storage, data, size, wrapped, counter, version; /* See torch_layout.py. */
} Torch;

extern Torch torch __attribute__((visibility("hidden")));

static inline const uint8_t *pointer_at(const void *object, int offset) {
  return *(const uint8_t *const *)((const char *)object + offset);
}

static inline bool torch_is_marked(const uint8_t *impl) {
  return (impl[torch.marks - 1] | impl[torch.marks] << 8) & torch.mask;
}

/* Whether DLPack can describe the tensor. The description holds until Python code next runs. */
static inline bool torch_borrow(PyObject *tensor, DLTensor *borrowed) {
  const uint8_t *impl = pointer_at(tensor, torch.impl);
  if (!impl || torch_is_marked(impl)) return false;
  if (torch.exchange->borrow(tensor, borrowed) == 0) return true;
  PyErr_Clear();
  return false;
}

/* All that describes a tensor of low rank lies in this part of its `TensorImpl`, after the counts
   of references. Only the marks may follow it. The end is mirrored in torch_layout.py. */
enum { IMPL_START = 16, IMPL_END = 176 };
typedef struct { bool is_taken; uint8_t bytes[IMPL_END - IMPL_START]; } Snapshot;

static inline bool torch_is_plain(PyObject *object) {
  return (PyObject *)Py_TYPE(object) == torch.tensor ||
         (PyObject *)Py_TYPE(object) == torch.parameter;
}

/* Comparing with a snapshot is several times quicker than reading the tensor again. */
static inline void torch_take_snapshot(PyObject *tensor, Snapshot *snapshot) {
  DLTensor t;
  if (!torch_is_plain(tensor) || !torch_borrow(tensor, &t)) return;
  uintptr_t start = (uintptr_t)pointer_at(tensor, torch.impl) + IMPL_START;
  uintptr_t room = sizeof snapshot->bytes - t.rank * sizeof(int64_t);
  snapshot->is_taken =
      t.rank == 0 || (room <= sizeof snapshot->bytes && (uintptr_t)t.shape - start <= room &&
                      (uintptr_t)t.strides - start <= room);
  memcpy(snapshot->bytes, (const void *)start, sizeof snapshot->bytes);
}

static inline bool torch_matches_snapshot(PyObject *tensor, const Snapshot *snapshot) {
  const uint8_t *impl = snapshot->is_taken ? pointer_at(tensor, torch.impl) : NULL;
  return impl && !torch_is_marked(impl) &&
         !memcmp(impl + IMPL_START, snapshot->bytes, sizeof snapshot->bytes);
}

/* Of a storage that the holder has. */
static inline uintptr_t torch_storage_start(const Holder *holder) {
  return (uintptr_t)pointer_at(pointer_at(holder->storage, torch.wrapped), torch.data);
}

/* A storage can be shrunk, freed or moved under its views, which keep their shapes. And until the
   holder has the storage, the tensor can be given another. */
static inline bool torch_storage_holds(const Holder *holder, const InfiniOperand *operand) {
  if (operand->low == operand->high) return true;
  const uint8_t *impl = holder->storage ? NULL : pointer_at(holder->object, torch.impl);
  const uint8_t *storage = holder->storage ? pointer_at(holder->storage, torch.wrapped)
                           : impl          ? pointer_at(impl, torch.storage)
                                           : NULL;
  if (!storage) return false;
  uintptr_t data = (uintptr_t)pointer_at(storage, torch.data);
  int64_t size = *(const int64_t *)(storage + torch.size); /* Negative if symbolic. */
  return data && size > 0 && data <= operand->low && operand->high - data <= (uintptr_t)size;
}

#endif
