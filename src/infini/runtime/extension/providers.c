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
  uintptr_t address = call->parts.operands->address;
  return key[0] >> 32 == form->dtype && key[1] >> 32 == DL_CPU &&
         (key[0] >> 12 & 1) >= form->is_written && address &&
         !(address & ((form->dtype >> 11) - 1)) &&
         !memcmp(key + 2, form->axes, 2 * rank * sizeof(int64_t)) &&
         (call->holders->library == NUMPY ||
          (call->holders->storage && torch_storage_holds(call->holders, call->parts.operands)));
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
enum { CONVERT, CELL, LOW, HIGH, DTYPES };

/* Returns 1 if the value is a tensor of one of the dtypes, and 0 if it is not. */
static int read_address(PyObject *value, PyObject *dtypes, int64_t *address) {
  if (PyArray_CheckExact(value)) {
    *address = (intptr_t)PyArray_DATA((PyArrayObject *)value);
    return PySet_Contains(dtypes, (PyObject *)PyArray_DESCR((PyArrayObject *)value));
  }
  if (!torch_is_plain(value)) return 0;
  PyObject *dtype = PyObject_GetAttr(value, dtype_name), *number = NULL;
  int status = dtype ? PySet_Contains(dtypes, dtype) : -1;
  if (status > 0 && (number = PyObject_CallMethodNoArgs(value, data_ptr_name)))
    *address = (intptr_t)PyLong_AsVoidPtr(number);
  Py_XDECREF(dtype);
  Py_XDECREF(number);
  return PyErr_Occurred() ? -1 : status;
}

/* Making a ctypes object costs more than the rest of a conversion. So the parameter's own is used
   again, unless a call that is under way has it. */
static PyObject *boxed(PyObject *cell, const void *word, float narrow) {
  PyObject *box = Py_REFCNT(cell) == 1 ? Py_NewRef(cell)
                                       : PyObject_CallNoArgs((PyObject *)Py_TYPE(cell));
  Py_buffer buffer;
  if (!box || PyObject_GetBuffer(box, &buffer, PyBUF_WRITABLE) < 0) return Py_XDECREF(box), NULL;
  if (buffer.len == sizeof narrow) memcpy(buffer.buf, &narrow, sizeof narrow);
  else memcpy(buffer.buf, word, 8);
  PyBuffer_Release(&buffer);
  return box;
}

static PyObject *c_argument(PyObject *value, PyObject **fields) {
  int64_t whole = 0;
  int is_usual = 0;
  if (fields[LOW] == Py_None) {
    double real = PyFloat_CheckExact(value) ? PyFloat_AS_DOUBLE(value) : 0;
    if (PyFloat_CheckExact(value)) return boxed(fields[CELL], &real, (float)real);
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    whole = PyLong_AsLongLongAndOverflow(value, &overflow);
    is_usual =
        !overflow && PyLong_AsLong(fields[LOW]) <= whole && whole <= PyLong_AsLong(fields[HIGH]);
  } else if (fields[DTYPES] != Py_None) {
    if ((is_usual = read_address(value, fields[DTYPES], &whole)) < 0) return NULL;
  }
  if (!is_usual) return PyObject_CallOneArg(fields[CONVERT], value);
  return fields[CELL] == Py_None ? Py_NewRef(value) : boxed(fields[CELL], &whole, 0);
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
