/* Turns a planner's answer into the runtime's plan. See plan.py for each field. */
#include "launcher.h"

/* Copies a tuple of integers into new memory. */
static int64_t *to_words(PyObject *tuple, size_t *count) {
  *count = PyTuple_GET_SIZE(tuple);
  int64_t *words = PyMem_Malloc(*count * sizeof(int64_t));
  if (!words) return (int64_t *)PyErr_NoMemory();
  for (size_t i = 0; i < *count; i++)
    words[i] = (int64_t)PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(tuple, i));
  if (!PyErr_Occurred()) return words;
  PyMem_Free(words);
  return NULL;
}

static int parse_step(PyObject *fields, InfiniStep *step) {
  unsigned long long address;
  long long tasks, flags;
  PyObject *words, *patches;
  if (!PyArg_ParseTuple(fields, "KLLO!O!", &address, &tasks, &flags, &PyTuple_Type, &words,
                        &PyTuple_Type, &patches))
    return -1;
  if (PyTuple_GET_SIZE(words) > INFINI_MAX_STEP_WORDS) {
    PyErr_SetString(PyExc_SystemError, "a kernel has too many arguments");
    return -1;
  }
  *step = (InfiniStep){.kernel = (InfiniKernel)(uintptr_t)address, .tasks = tasks, .flags = flags};
  if (!(step->words = to_words(words, &step->word_count))) return -1;
  if (!(step->patches = (InfiniPatch *)to_words(patches, &step->patch_count))) return -1;
  step->patch_count /= sizeof(InfiniPatch) / sizeof(int64_t);
  return 0;
}

/* An int just beyond a large bound would round to it, so that double is left to the planner. */
static double inward(double bound, double direction) {
  return isfinite(bound) && fabs(bound) >= 0x1p53 ? nextafter(bound, direction) : bound;
}

static int parse_guard(PyObject *fields, InfiniGuard *guard) {
  Py_ssize_t operand;
  double low, high;
  int must_be_whole;
  if (!PyArg_ParseTuple(fields, "nddp", &operand, &low, &high, &must_be_whole)) return -1;
  *guard = (InfiniGuard){operand, inward(low, INFINITY), inward(high, -INFINITY), must_be_whole};
  return 0;
}

/* What it has allocated is left in `draft`, even after an error. */
static int parse_plan(PyObject *fields, InfiniPlan *draft, PlanObjects *objects) {
  PyObject *steps, *written, *guards;
  Py_ssize_t shared_scratch, thread_scratch;
  int is_long;
  unsigned long long edition;
  if (!PyArg_ParseTuple(fields, "U(O!nnpiOO)O!O!O!ziOK", &objects->name, &PyTuple_Type, &steps,
                        &shared_scratch, &thread_scratch, &is_long, &draft->threads,
                        &objects->function, &objects->on_fault, &PyTuple_Type, &written,
                        &PyTuple_Type, &guards, &PyTuple_Type, &objects->allocators,
                        &draft->trace, &draft->slot, &objects->summarize, &edition))
    return -1;
  draft->edition = edition;
  draft->shared_scratch = shared_scratch;
  draft->thread_scratch = thread_scratch;
  draft->is_long = is_long;
  draft->needs_client = objects->function != Py_None || PyTuple_GET_SIZE(objects->allocators);
  InfiniStep *new_steps = PyMem_Calloc(PyTuple_GET_SIZE(steps), sizeof(InfiniStep));
  InfiniGuard *new_guards = PyMem_Calloc(PyTuple_GET_SIZE(guards), sizeof(InfiniGuard));
  draft->steps = new_steps;
  draft->guards = new_guards;
  if (!new_steps || !new_guards) return PyErr_NoMemory(), -1;
  draft->step_count = PyTuple_GET_SIZE(steps);
  draft->guard_count = PyTuple_GET_SIZE(guards);
  for (size_t i = 0; i < draft->step_count; i++)
    if (parse_step(PyTuple_GET_ITEM(steps, i), &new_steps[i]) < 0) return -1;
  for (size_t i = 0; i < draft->guard_count; i++)
    if (parse_guard(PyTuple_GET_ITEM(guards, i), &new_guards[i]) < 0) return -1;
  return (draft->written = to_words(written, &draft->written_count)) ? 0 : -1;
}

static void free_draft(InfiniPlan *draft) {
  for (size_t i = 0; i < draft->step_count; i++) {
    PyMem_Free((void *)draft->steps[i].words);
    PyMem_Free((void *)draft->steps[i].patches);
  }
  PyMem_Free((void *)draft->steps);
  PyMem_Free((void *)draft->guards);
  PyMem_Free((void *)draft->written);
}

/* Only the launcher releases or collects plans, and it has the GIL. */
static void free_objects(void *context) {
  PlanObjects *objects = context;
  Py_XDECREF(objects->fields);
  Py_XDECREF(objects->summary);
  PyMem_Free(objects);
}

/* Consumes `fields`, which is NULL after an error. `operand_count` leaves out the new outputs. */
InfiniPlan *plan_from_fields(PyObject *fields, size_t operand_count) {
  if (!fields) return NULL;
  PlanObjects *objects = PyMem_Calloc(1, sizeof(PlanObjects));
  InfiniPlan draft = {.is_serialized = true, .context = objects, .free_context = free_objects};
  InfiniPlan *plan = NULL;
  /* A tuple of their own keeps the objects alive, and lets the steps' words go. */
  if (objects && parse_plan(fields, &draft, objects) == 0 &&
      (objects->fields = PyTuple_Pack(5, objects->name, objects->allocators, objects->summarize,
                                      objects->function, objects->on_fault))) {
    objects->operand_count = operand_count + PyTuple_GET_SIZE(objects->allocators);
    plan = infini_plan_new(&draft);
  }
  if (!plan && !PyErr_Occurred()) PyErr_NoMemory();
  if (!plan && objects) free_objects(objects);
  free_draft(&draft);
  Py_DECREF(fields);
  return plan;
}

/* Each allocator is (function, bytes). The new tensors become the call's last operands. */
PyObject *plan_allocate_outputs(const InfiniPlan *plan, Call *call) {
  const PlanObjects *objects = objects_of(plan);
  Py_ssize_t count = PyTuple_GET_SIZE(objects->allocators);
  PyObject *outputs = call_let_python_run(call) < 0 ? NULL : PyTuple_New(count);
  for (Py_ssize_t i = 0; outputs && i < count; i++) {
    PyObject *allocator = PyTuple_GET_ITEM(objects->allocators, i);
    PyObject *output = PyObject_CallNoArgs(PyTuple_GET_ITEM(allocator, 0));
    size_t key_start = call->parts.key_length;
    if (output) PyTuple_SET_ITEM(outputs, i, output);
    if (!output || call_read(call, output) < 0) {
      Py_CLEAR(outputs);
      break;
    }
    /* A torch mode can make `torch.empty` return something else. */
    size_t bytes = PyLong_AsSize_t(PyTuple_GET_ITEM(allocator, 1));
    const InfiniOperand *operand = &call->parts.operands[call->parts.operand_count - 1];
    if (!call_ends_with_tensor(call, key_start, objects->function == Py_None) ||
        operand->high - operand->low != bytes || (bytes && !operand->address)) {
      PyErr_Format(PyExc_RuntimeError, "%U: the allocated output is not a plain tensor",
                   objects->name);
      Py_CLEAR(outputs);
    }
  }
  return outputs;
}

PyObject *plan_functions(PyObject *module, PyObject *address) {
  const InfiniPlan *plan = PyLong_AsVoidPtr(address);
  return plan ? PyTuple_Pack(2, objects_of(plan)->function, objects_of(plan)->on_fault) : NULL;
}

PyObject *take_plan(PyObject *module, PyObject *address) {
  const InfiniPlan *plan = PyLong_AsVoidPtr(address);
  if (!plan) return NULL;
  PyObject *bytes = plan->needs_client ? Py_NewRef(Py_None)
                                       : PyBytes_FromStringAndSize((const char *)plan, plan->bytes);
  infini_plan_release(plan);
  return bytes;
}

PyObject *order_edition(PyObject *module, PyObject *unused) {
  return PyLong_FromUnsignedLongLong(infini_order_edition());
}

PyObject *publish_order(PyObject *module, PyObject *arguments) {
  const char *text;
  int outdates_plans;
  if (!PyArg_ParseTuple(arguments, "sp", &text, &outdates_plans)) return NULL;
  return infini_order_publish(text, outdates_plans) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}
