/* The callable behind each function of `infini.ops`. */
#include "launcher.h"

#include <stddef.h>
#include <structmember.h>

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *planner, *attributes, *weak_references;
  PyObject *call_through_torch; /* Or NULL. */
  InfiniCache *cache;
} Operator;

static PyObject *keywords_of(const Arguments *arguments) {
  return arguments->keywords ? arguments->keywords : Py_None;
}

static int summarize(const InfiniPlan *plan, PyObject *descriptions, const Arguments *arguments,
                     Py_ssize_t operand_count) {
  PlanObjects *objects = objects_of(plan);
  PyObject *summary = PyObject_CallFunction(objects->summarize, "OOni", descriptions,
                                            keywords_of(arguments), operand_count, plan->slot);
  if (!summary) return -1;
  if (objects->summary) Py_DECREF(summary); /* Another thread was quicker. */
  else objects->summary = summary;
  return 0;
}

static bool lacks_summary(const InfiniPlan *plan) {
  return !objects_of(plan)->summary && objects_of(plan)->summarize != Py_None;
}

/* Reads the call again for Python, which makes its plan or its summary, or both. */
static InfiniPlan *ask_planner(Operator *self, Call *call, const Arguments *arguments,
                               bool is_observed) {
  call_release(call);
  call_init(call, call->holds_storages);
  PyObject *descriptions = NULL;
  InfiniPlan *plan = NULL;
  int status = call_read_all(call, arguments, &descriptions);
  Py_ssize_t count = call->parts.operand_count;
  if (status == 0 && !(plan = infini_cache_find(self->cache, &call->parts))) {
    PyObject *fields =
        PyObject_CallFunction(self->planner, "OOn", descriptions, keywords_of(arguments), count);
    if ((plan = plan_from_fields(fields, count)))
      infini_cache_store(self->cache, &call->parts, plan);
    infini_plans_collect();
  }
  if (plan && is_observed && lacks_summary(plan) &&
      summarize(plan, descriptions, arguments, count)) {
    infini_plan_release(plan);
    plan = NULL;
  }
  Py_XDECREF(descriptions);
  return plan;
}

/* For a call that has been read. */
static inline InfiniPlan *find_plan(Operator *self, Call *call, const Arguments *arguments,
                                    bool is_observed) {
  InfiniPlan *plan = infini_cache_find(self->cache, &call->parts);
  if (plan && !(is_observed && lacks_summary(plan))) return plan;
  if (plan) infini_plan_release(plan);
  return ask_planner(self, call, arguments, is_observed);
}

InfiniPlan *operator_plan_to_record(PyObject *operator, Call *call, const Arguments *arguments) {
  return find_plan((Operator *)operator, call, arguments, true);
}

/* Runs the call or records it, and leaves the outputs that it has allocated in `*outputs`. */
static inline int use_plan(Operator *self, const InfiniPlan *plan, Call *call,
                           const Arguments *arguments, Recording *recording, bool is_dispatched,
                           PyObject **outputs) {
  bool allocates = PyTuple_GET_SIZE(objects_of(plan)->allocators);
  if (allocates && !(*outputs = plan_allocate_outputs(plan, call))) return -1;
  InfiniJob job = {plan, call->parts.operands, call->holders};
  if (recording) return recording_add(recording, &job, call, (PyObject *)self, arguments);
  size_t finished;
  int status = jobs_prepare(&job, 1, call->ran_python);
  if (status == DONE) status = jobs_run(&job, 1, is_dispatched, &finished);
  return status == DONE && call->has_torch ? jobs_mark_written(&job, 1) : status;
}

static int refuse_to_record(Operator *self) {
  PyObject *name = PyObject_GetAttrString((PyObject *)self, "__name__");
  if (name)
    PyErr_Format(
        PyExc_RuntimeError,
        "%S: a call that goes through torch's dispatcher cannot be recorded, as under "
        "torch.compile or a dispatch mode, or with a tensor whose data only torch can reach",
        name);
  Py_XDECREF(name);
  return -1;
}

static inline int attempt(Operator *self, Call *call, const Arguments *arguments,
                          bool is_dispatched, PyObject **outputs) {
  bool may_go_through_torch = self->call_through_torch && !is_dispatched;
  int status = call_read_all(call, arguments, NULL);
  if (status < 0 || (status = call_is_traced(call, may_go_through_torch)) < 0) return -1;
  Recording *recording = recording_in_progress();
  if (recording && (status || is_dispatched)) return refuse_to_record(self);
  if (status) return FOR_TORCH;

  Py_XINCREF((PyObject *)recording);
  InfiniPlan *plan = find_plan(self, call, arguments, recording || profiler);
  if (!plan) status = -1;
  else if (may_go_through_torch && !recording && PyTuple_GET_SIZE(objects_of(plan)->allocators) &&
           (status = call_needs_gradients(call)) > 0)
    status = FOR_TORCH;
  if (status == DONE)
    status = use_plan(self, plan, call, arguments, recording, is_dispatched, outputs);
  if (status == STALE && call->holds_storages) status = job_refuse_stale(&(InfiniJob){plan});
  if (plan) infini_plan_release(plan);
  Py_XDECREF((PyObject *)recording);
  return status;
}

/* Asking for a tensor's storage runs Python under a torch mode. If another thread gives a tensor
   new memory just then, the call starts again on the slow path. */
static inline PyObject *run(Operator *self, const Arguments *arguments, bool is_dispatched) {
  PyObject *outputs = NULL;
  int status = STALE;
  for (bool holds_storages = false; status == STALE; holds_storages = true) {
    Call call;
    call_init(&call, holds_storages);
    status = attempt(self, &call, arguments, is_dispatched, &outputs);
    call_release(&call);
    if (status != DONE) Py_CLEAR(outputs);
  }
  if (status < 0) return NULL;
  if (status == FOR_TORCH) {
    PyObject *function = PyObject_GetAttrString((PyObject *)self, "_call_through_torch");
    if (!function) return NULL;
    outputs = PyObject_Vectorcall(function, arguments->values, arguments->positional,
                                  arguments->keywords);
    Py_DECREF(function);
    return outputs;
  }
  if (!outputs) Py_RETURN_NONE;
  if (PyTuple_GET_SIZE(outputs) == 1) Py_SETREF(outputs, Py_NewRef(PyTuple_GET_ITEM(outputs, 0)));
  return outputs;
}

/* Returns the plan that an earlier call has left for this one, if it only needs to be run.
   Otherwise NULL, with an exception only if reading the arguments raised one. */
InfiniPlan *operator_known_plan(PyObject *operator, Call *call, const Arguments *arguments) {
  if (call_read_all(call, arguments, NULL) || call_is_traced(call, true) || recording_in_progress())
    return NULL;
  InfiniPlan *plan = infini_cache_find(((Operator *)operator)->cache, &call->parts);
  if (!plan || !profiler || !lacks_summary(plan)) return plan;
  infini_plan_release(plan);
  return NULL;
}

static PyObject *operator_call(PyObject *self, PyObject *const *values, size_t flagged_count,
                               PyObject *keywords) {
  return run((Operator *)self, &(Arguments){values, PyVectorcall_NARGS(flagged_count), keywords},
             false);
}

static PyObject *run_directly(PyObject *self, PyObject *const *values, Py_ssize_t positional,
                              PyObject *keywords) {
  return run((Operator *)self, &(Arguments){values, positional, keywords}, true);
}

static PyObject *operator_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *planner;
  if (!PyArg_ParseTuple(arguments, "O", &planner)) return NULL;
  Operator *self = (Operator *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = operator_call;
  self->planner = Py_NewRef(planner);
  if ((self->cache = infini_cache_new(true))) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static int operator_traverse(Operator *self, visitproc visit, void *arg) {
  Py_VISIT(self->planner);
  Py_VISIT(self->attributes);
  Py_VISIT(self->call_through_torch);
  return 0;
}

static void operator_dealloc(Operator *self) {
  PyObject_GC_UnTrack(self);
  if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
  if (self->cache) infini_cache_free(self->cache);
  infini_plans_collect();
  Py_XDECREF(self->planner);
  Py_XDECREF(self->attributes);
  Py_XDECREF(self->call_through_torch);
  Py_TYPE(self)->tp_free(self);
}

/* Being a descriptor makes `help` and `inspect` treat an operator as a function. */
static PyObject *operator_get(PyObject *self, PyObject *instance, PyObject *owner) {
  return Py_NewRef(self);
}

static PyObject *operator_reduce(PyObject *self, PyObject *unused) {
  return PyObject_GetAttrString(self, "__name__");
}

static PyObject *operator_repr(PyObject *self) {
  PyObject *name = operator_reduce(self, NULL);
  PyObject *text = name ? PyUnicode_FromFormat("<operator %S>", name) : NULL;
  Py_XDECREF(name);
  return text;
}

PyObject *clear_plans(PyObject *module, PyObject *arguments) {
  Operator *operator;
  if (!PyArg_ParseTuple(arguments, "O!", &OperatorType, &operator)) return NULL;
  infini_cache_clear(operator->cache);
  infini_plans_collect();
  Py_RETURN_NONE;
}

PyObject *share_plan(PyObject *module, PyObject *given) {
  Operator *self;
  PyObject *values, *keywords;
  if (!PyArg_ParseTuple(given, "O!O!O!", &OperatorType, &self, &PyTuple_Type, &values,
                        &PyTuple_Type, &keywords))
    return NULL;
  Py_INCREF(self); /* The other client may use the cache until the process ends. */
  infini_cache_share(self->cache);
  Py_ssize_t named = PyTuple_GET_SIZE(keywords);
  Arguments arguments = {&PyTuple_GET_ITEM(values, 0), PyTuple_GET_SIZE(values) - named,
                         named ? keywords : NULL};
  Call call;
  call_init(&call, false);
  InfiniPlan *plan = ask_planner(self, &call, &arguments, false);
  call_release(&call);
  if (!plan) return NULL;
  if (!PyTuple_GET_SIZE(objects_of(plan)->allocators))
    return Py_BuildValue("NN", PyLong_FromVoidPtr(self->cache), PyLong_FromVoidPtr(plan));
  infini_plan_release(plan);
  Py_RETURN_NONE;
}

PyTypeObject OperatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "infini.runtime._launcher.Operator",
    .tp_basicsize = sizeof(Operator),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = operator_new,
    .tp_dealloc = (destructor)operator_dealloc,
    .tp_traverse = (traverseproc)operator_traverse,
    .tp_vectorcall_offset = offsetof(Operator, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = operator_get,
    .tp_repr = operator_repr,
    .tp_dictoffset = offsetof(Operator, attributes),
    .tp_weaklistoffset = offsetof(Operator, weak_references),
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"_call_through_torch", T_OBJECT_EX, offsetof(Operator, call_through_torch)}, {NULL}},
    .tp_methods =
        (PyMethodDef[]){{"__reduce__", operator_reduce, METH_NOARGS},
                        {"_run_directly", (PyCFunction)(void (*)(void))run_directly,
                         METH_FASTCALL | METH_KEYWORDS},
                        {NULL}},
};
