/* Connects to torch, and does for a call what torch's own operators would. */
#include "torch.h"

Torch torch;
static PyObject *bump_versions;

/* Reading a later argument, planning and allocating all run Python code, and let other threads. */
int jobs_check_storages(const Job *jobs, size_t count) {
  for (const Job *job = jobs; job < jobs + count; job++)
    for (const Operand *each = job->operands; each < job->operands + job->operand_count; each++)
      if (each->is_watched && !torch_storage_holds(each)) {
        PyErr_Format(PyExc_RuntimeError, "%U: a tensor's storage was resized during the call",
                     job->plan->name);
        return -1;
      }
  return 0;
}

/* Tells autograd which torch tensors were written. */
int jobs_mark_written(const Job *jobs, size_t job_count) {
  Py_ssize_t count = 0;
  for (const Job *job = jobs; job < jobs + job_count; job++)
    for (Py_ssize_t i = 0; i < job->plan->written_count; i++)
      count += job->operands[job->plan->written[i]].library == TORCH;
  if (count == 0) return 0;
  PyObject *tensors = PyTuple_New(count);
  if (!tensors) return -1;
  for (const Job *job = jobs; job < jobs + job_count; job++)
    for (Py_ssize_t i = 0; i < job->plan->written_count; i++) {
      const Operand *operand = &job->operands[job->plan->written[i]];
      if (operand->library == TORCH) PyTuple_SET_ITEM(tensors, --count, Py_NewRef(operand->object));
    }
  PyObject *result = PyObject_CallOneArg(bump_versions, tensors);
  Py_DECREF(tensors);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

PyObject *adopt_torch(PyObject *module, PyObject *arguments) {
  PyObject *tensor, *parameter, *capsule;
  if (!PyArg_ParseTuple(arguments, "O!O!OO(iiiiii)", &PyType_Type, &tensor, &PyType_Type,
                        &parameter, &capsule, &bump_versions, &torch.impl, &torch.marks,
                        &torch.mask, &torch.storage, &torch.data, &torch.size))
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
