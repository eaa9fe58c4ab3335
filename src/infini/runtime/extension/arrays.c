/* NumPy arrays for providers. From Python, a view or an address costs a microsecond or more. */
#include "torch.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

int arrays_init(void) { return _import_array(); }

PyObject *address_of(PyObject *module, PyObject *array) {
  if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "address_of needs an array");
  return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}

typedef struct { int64_t dtype, is_written, axes[]; } Form;

static bool has_form(const Call *call, const Form *form, int rank) {
  const int64_t *key = call->parts.key;
  if ((key[0] & 0xFF) != INFINI_TAG_TENSOR || call->parts.key_length != infini_tensor_words(rank))
    return false;
  const InfiniOperand *operand = call->parts.operands;
  return key[0] >> 32 == form->dtype && key[1] >> 32 == DL_CPU &&
         (key[0] >> 12 & 1) >= form->is_written && operand->address &&
         operand->address % (form->dtype >> 11) == 0 &&
         !memcmp(key + 2, form->axes, 2 * rank * sizeof(int64_t)) &&
         (call->holders->library == NUMPY ||
          (call->holders->storage && torch_storage_holds(call->holders, operand)));
}

static PyObject *new_view(const Call *call, PyObject *dtype, const Form *form, int rank) {
  npy_intp shape[INFINI_MAX_RANK], strides[INFINI_MAX_RANK];
  for (int axis = 0; axis < rank; axis++) {
    shape[axis] = form->axes[2 * axis];
    strides[axis] = form->axes[2 * axis + 1] * (form->dtype >> 11);
  }
  PyObject *view = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank,
                                        shape, strides, (void *)call->parts.operands->address,
                                        form->is_written ? NPY_ARRAY_WRITEABLE : 0, NULL);
  PyObject *owner = call->holders->storage ?: call->holders->source;
  if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(owner)) < 0) Py_CLEAR(view);
  return view;
}

/* Returns None if the tensor is misaligned, or another thread has changed it since it was read. */
static PyObject *view_of(PyObject *tensor, PyObject *described) {
  PyObject *dtype = PyTuple_GET_ITEM(described, 0), *words = PyTuple_GET_ITEM(described, 1);
  const Form *form = (const Form *)PyBytes_AS_STRING(words);
  int rank = (PyBytes_GET_SIZE(words) - sizeof(Form)) / (2 * sizeof(int64_t));
  Call call;
  call_init(&call, false);
  PyObject *view = NULL;
  if (call_read(&call, tensor) == 0 && call_let_python_run(&call) == 0)
    view = has_form(&call, form, rank) ? new_view(&call, dtype, form, rank) : Py_NewRef(Py_None);
  call_release(&call);
  return view;
}

PyObject *as_arrays(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
  if (given != 2 || !PyTuple_Check(arguments[0]) || !PyTuple_Check(arguments[1]) ||
      PyTuple_GET_SIZE(arguments[0]) != PyTuple_GET_SIZE(arguments[1]))
    return PyErr_Format(PyExc_TypeError, "as_arrays needs two tuples of one length");
  PyObject *results = PyTuple_New(PyTuple_GET_SIZE(arguments[0]));
  for (Py_ssize_t i = 0; results && i < PyTuple_GET_SIZE(results); i++) {
    PyObject *value = PyTuple_GET_ITEM(arguments[0], i), *form = PyTuple_GET_ITEM(arguments[1], i);
    PyObject *result = form == Py_None ? Py_NewRef(value) : view_of(value, form);
    if (form != Py_None && (!result || result == Py_None)) {
      Py_DECREF(results);
      return result;
    }
    PyTuple_SET_ITEM(results, i, result);
  }
  return results;
}
