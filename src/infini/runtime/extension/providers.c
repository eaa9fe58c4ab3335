/* The arguments of providers' adapters and C functions. In Python each would cost up to 1 µs. */
#include "torch.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

static PyObject *dtype_name, *data_ptr_name;

int providers_init(void) {
  if (!(dtype_name = PyUnicode_InternFromString("dtype"))) return -1;
  return (data_ptr_name = PyUnicode_InternFromString("data_ptr")) ? _import_array() : -1;
}

/* Both are mirrored in as_numpy.py. */
enum { SOURCE_OPERAND, SOURCE_VALUE, SOURCE_FORM };
typedef struct { int64_t dtype, is_written, axes[]; } Form;

static bool has_form(const Call *call, const Form *form, int rank) {
  const int64_t *key = call->parts.key;
  if ((key[0] & 0xFF) != INFINI_TAG_TENSOR || call->parts.key_length != infini_tensor_words(rank))
    return false;
  const InfiniOperand *operand = call->parts.operands;
  return key[0] >> 32 == form->dtype && key[1] >> 32 == DL_CPU &&
         (key[0] >> 12 & 1) >= form->is_written && operand->address &&
         !(operand->address & ((form->dtype >> 11) - 1)) &&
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
static PyObject *view_of(PyObject *tensor, PyObject *dtype, PyObject *words) {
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

PyObject *adapter_arguments(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
  PyObject *operands = arguments[0], *sources = arguments[1];
  PyObject *results = PyTuple_New(PyTuple_GET_SIZE(sources));
  for (Py_ssize_t i = 0; results && i < PyTuple_GET_SIZE(results); i++) {
    PyObject **source = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(sources, i), 0);
    PyObject *value = source[SOURCE_OPERAND] == Py_None
                          ? source[SOURCE_VALUE]
                          : PyTuple_GET_ITEM(operands, PyLong_AsSsize_t(source[SOURCE_OPERAND]));
    if (source[SOURCE_FORM] == Py_None) {
      Py_INCREF(value);
    } else if (!(value = view_of(value, source[SOURCE_VALUE], source[SOURCE_FORM])) ||
               value == Py_None) {
      Py_DECREF(results);
      return value;
    }
    PyTuple_SET_ITEM(results, i, value);
  }
  return results;
}

/* The fields of a `Conversion` in c_arguments.py. */
enum { CONVERT, BOX, LOW, HIGH, DTYPES };

/* Returns NULL with no exception if the value is not a tensor of one of the dtypes. */
static PyObject *address_of(PyObject *value, PyObject *dtypes) {
  if (PyArray_CheckExact(value)) {
    PyArrayObject *array = (PyArrayObject *)value;
    return PySet_Contains(dtypes, (PyObject *)PyArray_DESCR(array)) > 0
               ? PyLong_FromVoidPtr(PyArray_DATA(array))
               : NULL;
  }
  PyObject *dtype = torch_is_plain(value) ? PyObject_GetAttr(value, dtype_name) : NULL;
  bool is_accepted = dtype && PySet_Contains(dtypes, dtype) > 0;
  Py_XDECREF(dtype);
  return is_accepted ? PyObject_CallMethodNoArgs(value, data_ptr_name) : NULL;
}

static PyObject *c_argument(PyObject *value, PyObject **fields) {
  PyObject *plain = NULL;
  if (fields[LOW] == Py_None) {
    if (PyFloat_CheckExact(value)) plain = Py_NewRef(value);
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    long long whole = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (!overflow && PyLong_AsLong(fields[LOW]) <= whole && whole <= PyLong_AsLong(fields[HIGH]))
      plain = Py_NewRef(value);
  } else if (fields[DTYPES] != Py_None) {
    plain = address_of(value, fields[DTYPES]);
  }
  if (!plain) return PyErr_Occurred() ? NULL : PyObject_CallOneArg(fields[CONVERT], value);
  if (fields[BOX] != Py_None) Py_SETREF(plain, PyObject_CallOneArg(fields[BOX], plain));
  return plain;
}

PyObject *c_arguments(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
  PyObject *values = arguments[0], *conversions = arguments[1];
  if (PyTuple_GET_SIZE(values) != PyTuple_GET_SIZE(conversions)) Py_RETURN_NONE;
  PyObject *results = PyTuple_New(PyTuple_GET_SIZE(values));
  for (Py_ssize_t i = 0; results && i < PyTuple_GET_SIZE(results); i++) {
    PyObject **fields = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(conversions, i), 0);
    PyObject *result = c_argument(PyTuple_GET_ITEM(values, i), fields);
    if (result) PyTuple_SET_ITEM(results, i, result);
    else Py_CLEAR(results);
  }
  return results;
}
