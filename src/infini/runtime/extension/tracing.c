/* Finds the calls that torch has to see. They go through its dispatcher, not to a plan. */
#include "launcher.h"

static PyObject *count_modes, *is_jit_tracing, *is_grad_enabled, *forward_ad;
static PyObject *requires_grad, *current_level;
static bool (*thread_has_key)(uint16_t dispatch_key); /* torch's own, or NULL. */
static uint16_t tracer_key;

/* Consumes `value`. -1 is an error. */
static int truth(PyObject *value) {
  int result = value ? PyObject_IsTrue(value) : -1;
  Py_XDECREF(value);
  return result;
}

static int jit_is_tracing(void) {
  return thread_has_key ? thread_has_key(tracer_key) : truth(PyObject_CallNoArgs(is_jit_tracing));
}

/* Whether a dispatch mode or `torch.jit.trace` is watching. */
int torch_is_tracing(void) {
  if (!count_modes) return 0;
  int result = jit_is_tracing();
  return result ? result : truth(PyObject_CallNoArgs(count_modes));
}

/* Whether torch is tracing, or a tensor stands for data that is elsewhere. With no way through
   torch, a call fails rather than go missing from the trace. */
int call_is_traced(const Call *call, bool may_go_through_torch) {
  if (call->has_stand_in) return may_go_through_torch;
  if (!call->has_torch || !count_modes) return 0;
  if (may_go_through_torch) return torch_is_tracing();
  int result = jit_is_tracing();
  if (result > 0)
    PyErr_SetString(PyExc_RuntimeError,
                    "torch.jit.trace cannot record an operator's instance; call its function");
  return result ? -1 : 0;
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
  for (const Holder *each = call->holders; each < call->holders + call->parts.operand_count; each++)
    if (each->library == TORCH && (result = truth(PyObject_GetAttr(each->object, requires_grad))))
      return result;
  return 0;
}

PyObject *watch_torch(PyObject *module, PyObject *arguments) {
  unsigned long long address;
  if (!(requires_grad = PyUnicode_InternFromString("requires_grad")) ||
      !(current_level = PyUnicode_InternFromString("_current_level")) ||
      !PyArg_ParseTuple(arguments, "OOOOKH", &count_modes, &is_jit_tracing, &is_grad_enabled,
                        &forward_ad, &address, &tracer_key))
    return NULL;
  thread_has_key = (bool (*)(uint16_t))(uintptr_t)address;
  Py_INCREF(arguments);
  Py_RETURN_NONE;
}
