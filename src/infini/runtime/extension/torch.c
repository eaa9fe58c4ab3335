/* Connects to torch, and does for a call what torch's own operators would. */
#include "torch.h"

#include <stdatomic.h>

Torch torch;
static PyObject *bump_versions, *get_storage;

/* Assigning to a tensor's `data` frees its old storage unless another holds that. */
int holders_hold_storages(Holder *holders, size_t count) {
  for (Holder *each = holders; each < holders + count; each++) {
    if (!each->is_watched || each->storage) continue;
    PyObject *storage = PyObject_CallOneArg(get_storage, each->object);
    if (!storage) return -1;
    if (PyObject_TypeCheck(storage, torch.storage_type)) each->storage = storage;
    else Py_DECREF(storage); /* A torch mode can return anything. */
  }
  return 0;
}

int jobs_hold_storages(const InfiniJob *jobs, size_t count) {
  for (const InfiniJob *job = jobs; job < jobs + count; job++)
    if (holders_hold_storages(holders_of(job), objects_of(job->plan)->operand_count) < 0) return -1;
  return 0;
}

/* Returns the first job with a tensor whose memory has gone, or NULL. Reading a later argument,
   planning and allocating all run Python code, and let other threads. */
const InfiniJob *jobs_find_stale(const InfiniJob *jobs, size_t count) {
  for (const InfiniJob *job = jobs; job < jobs + count; job++)
    for (size_t i = 0; i < objects_of(job->plan)->operand_count; i++) {
      const Holder *holder = &holders_of(job)[i];
      if (holder->is_watched && !torch_storage_holds(holder, &job->operands[i])) return job;
    }
  return NULL;
}

/* Tells autograd that the tensor was written. An inference tensor has no counter. */
int torch_mark_written(PyObject *tensor) {
  if (!torch_is_plain(tensor))
    return status_of(PyObject_CallFunction(bump_versions, "[O]", tensor));
  const uint8_t *impl = pointer_at(tensor, torch.impl);
  const uint8_t *counter = impl ? pointer_at(impl, torch.counter) : NULL;
  if (counter) atomic_fetch_add((_Atomic uint32_t *)(counter + torch.version), 1);
  return 0;
}

int jobs_mark_written(const InfiniJob *jobs, size_t count) {
  for (const InfiniJob *job = jobs; job < jobs + count; job++)
    for (size_t i = 0; i < job->plan->written_count; i++) {
      const Holder *holder = &holders_of(job)[job->plan->written[i]];
      if (holder->library == TORCH && torch_mark_written(holder->object) < 0) return -1;
    }
  return 0;
}

PyObject *adopt_plugin(PyObject *module, PyObject *arguments) {
  PyObject *tensor;
  unsigned long long address;
  int code;
  DLTensor t;
  if (!PyArg_ParseTuple(arguments, "OKi", &tensor, &address, &code)) return NULL;
  if (torch_is_plain(tensor) && torch_borrow(tensor, &t) && t.device_type == DL_EXTENSION &&
      (uintptr_t)t.data + t.byte_offset == address)
    torch.plugin = code;
  Py_RETURN_NONE;
}

PyObject *adopt_torch(PyObject *module, PyObject *arguments) {
  PyObject *tensor, *parameter, *capsule;
  if (!PyArg_ParseTuple(arguments, "O!O!O!OOO(iiiiiiiii)", &PyType_Type, &tensor, &PyType_Type,
                        &parameter, &PyType_Type, &torch.storage_type, &capsule, &bump_versions,
                        &get_storage, &torch.impl, &torch.marks, &torch.mask, &torch.storage,
                        &torch.data, &torch.size, &torch.wrapped, &torch.counter, &torch.version))
    return NULL;
  Py_INCREF(arguments);
  torch.tensor = torch.parameter = NULL;
  if (torch.mask && PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
    torch.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (torch.exchange->major == 1 && torch.exchange->borrow) {
      torch.tensor = tensor;
      torch.parameter = parameter;
    }
  }
  Py_RETURN_NONE;
}
