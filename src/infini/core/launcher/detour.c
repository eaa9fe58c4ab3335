/* Finds the calls that torch has to see. They go to their operator's `detour`, not to a plan. */
#include "launcher.h"

static PyObject *count_modes, *is_grad_enabled, *forward_ad, *requires_grad, *current_level;

/* Consumes `value`. -1 is an error. */
static int truth(PyObject *value) {
  int result = value ? PyObject_IsTrue(value) : -1;
  Py_XDECREF(value);
  return result;
}

/* Whether a tensor stands for data that is elsewhere, or a dispatch mode is watching. */
int call_is_traced(const Call *call) {
  if (call->has_stand_in) return 1;
  return call->has_torch && count_modes ? truth(PyObject_CallNoArgs(count_modes)) : 0;
}

int call_needs_gradients(const Call *call) {
  if (!call->has_torch || !is_grad_enabled) return 0;
  PyObject *level = PyObject_GetAttr(forward_ad, current_level);
  if (!level) return -1;
  long depth = PyLong_AsLong(level);
  Py_DECREF(level);
  if (depth >= 0) return 1;
  int result = PyErr_Occurred() ? -1 : truth(PyObject_CallNoArgs(is_grad_enabled));
  if (result <= 0) return result;
  for (const Operand *each = call->operands; each < call->operands + call->operand_count; each++)
    if (each->library == TORCH && (result = truth(PyObject_GetAttr(each->object, requires_grad))))
      return result;
  return 0;
}

PyObject *watch_torch(PyObject *module, PyObject *arguments) {
  if (!(requires_grad = PyUnicode_InternFromString("requires_grad")) ||
      !(current_level = PyUnicode_InternFromString("_current_level")) ||
      !PyArg_ParseTuple(arguments, "OOO", &count_modes, &is_grad_enabled, &forward_ad))
    return NULL;
  Py_INCREF(arguments);
  Py_RETURN_NONE;
}
