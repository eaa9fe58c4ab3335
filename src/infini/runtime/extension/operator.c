/* The callable behind each function of `infini.ops`, its plan cache, and the module. */
#include "launcher.h"

#include <stddef.h>
#include <structmember.h>

enum { BUCKETS = 512, MAX_PLANS = 1024 };

typedef struct Entry {
  struct Entry *next;
  uint64_t hash, overlaps;
  Plan *plan;
  size_t key_length;
  int64_t key[];
} Entry;

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *planner, *attributes, *weak_references;
  PyObject *detour; /* Or NULL. */
  Entry **buckets; /* NULL while there is no plan. */
  size_t plan_count;
} Operator;

static uint64_t hash_key(const Call *call) {
  uint64_t hash = 0;
  for (size_t i = 0; i < call->key_length; i++) hash = hash * 1000003 + (uint64_t)call->key[i];
  return hash_word(0, hash);
}

/* Digests how each written tensor lies relative to the tensors whose range of bytes it meets.
   The planner judged the overlap for these distances, so the plan holds for them only. */
static uint64_t hash_overlaps(const Plan *plan, const Call *call) {
  uint64_t hash = 0;
  for (Py_ssize_t i = 0; i < plan->written_count; i++) {
    const Operand *written = &call->operands[plan->written[i]];
    for (size_t j = 0; j < call->operand_count; j++) {
      const Operand *other = &call->operands[j];
      if (other != written && other->library != NUMBER && other->low < written->high &&
          written->low < other->high)
        hash = hash_word(hash_word(hash, (uint64_t)i << 32 | (j + 1)),
                         other->address - written->address);
    }
  }
  return hash;
}

static bool guards_hold(const Plan *plan, const Call *call) {
  for (const Guard *guard = plan->guards; guard < plan->guards + plan->guard_count; guard++) {
    double value = call->operands[guard->operand].real;
    if (!(guard->low <= value && value <= guard->high) || (guard->whole && value != floor(value)))
      return false;
  }
  return true;
}

static Plan *find_plan(const Operator *self, const Call *call) {
  if (!self->buckets) return NULL;
  uint64_t hash = hash_key(call);
  for (const Entry *entry = self->buckets[hash % BUCKETS]; entry; entry = entry->next)
    if (entry->hash == hash && entry->key_length == call->key_length &&
        !memcmp(entry->key, call->key, call->key_length * sizeof(int64_t)) &&
        guards_hold(entry->plan, call) && entry->overlaps == hash_overlaps(entry->plan, call))
      return (Plan *)Py_NewRef(entry->plan);
  return NULL;
}

static void drop_plans(Operator *self) {
  Entry **buckets = self->buckets; /* Detached first, as freeing a plan can run Python code. */
  self->buckets = NULL;
  self->plan_count = 0;
  for (size_t i = 0; buckets && i < BUCKETS; i++)
    for (Entry *entry = buckets[i], *next; entry; entry = next) {
      next = entry->next;
      Py_DECREF(entry->plan);
      PyMem_Free(entry);
    }
  PyMem_Free(buckets);
}

/* Without memory the plan is simply not kept. */
static void store_plan(Operator *self, const Call *call, Plan *plan) {
  if (self->plan_count >= MAX_PLANS) drop_plans(self);
  if (!self->buckets && !(self->buckets = PyMem_Calloc(BUCKETS, sizeof(Entry *)))) return;
  Entry *entry = PyMem_Malloc(sizeof(Entry) + call->key_length * sizeof(int64_t));
  if (!entry) return;
  uint64_t hash = hash_key(call);
  *entry = (Entry){self->buckets[hash % BUCKETS], hash, hash_overlaps(plan, call),
                   (Plan *)Py_NewRef(plan), call->key_length};
  memcpy(entry->key, call->key, call->key_length * sizeof(int64_t));
  self->buckets[hash % BUCKETS] = entry;
  self->plan_count++;
}

static int read_call(Call *call, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords,
                     PyObject *descriptions) {
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *description = NULL;
    if (call_read(call, arguments[i], descriptions ? &description : NULL) < 0) return -1;
    if (descriptions) PyTuple_SET_ITEM(descriptions, i, description);
  }
  /* The keywords follow as one more argument; None stands in, so that keys stay unambiguous. */
  return call_read(call, keywords ? keywords : Py_None, NULL);
}

static Plan *make_plan(Operator *self, Call *call, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
  call_release(call);
  call_init(call);
  call->ran_python = true;
  PyObject *descriptions = PyTuple_New(count), *plan = NULL;
  if (descriptions && read_call(call, arguments, count, keywords, descriptions) == 0)
    plan = PyObject_CallFunction(self->planner, "OOn", descriptions, keywords ? keywords : Py_None,
                                 (Py_ssize_t)call->operand_count);
  Py_XDECREF(descriptions);
  if (plan && !Py_IS_TYPE(plan, &PlanType)) {
    PyErr_SetString(PyExc_SystemError, "the planner returned no plan");
    Py_CLEAR(plan);
  }
  if (plan) store_plan(self, call, (Plan *)plan);
  return (Plan *)plan;
}

static inline PyObject *run(Operator *self, PyObject *const *arguments, Py_ssize_t positional,
                            PyObject *keywords, bool may_detour) {
  Py_ssize_t count = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  PyObject *result = NULL;
  Call call;
  call_init(&call);
  int status = read_call(&call, arguments, count, keywords, NULL); /* 1 is for the detour. */
  if (status == 0) status = call_is_traced(&call, may_detour);
  if (status == 0) {
    Plan *plan = find_plan(self, &call);
    if (plan || (plan = make_plan(self, &call, arguments, count, keywords))) {
      if (may_detour && PyTuple_GET_SIZE(plan->allocators)) status = call_needs_gradients(&call);
      if (status == 0) result = plan_run(plan, &call);
      Py_DECREF(plan);
    }
  }
  call_release(&call);
  if (status <= 0) return result;
  PyObject *detour = PyObject_GetAttrString((PyObject *)self, "_detour");
  result = detour ? PyObject_Vectorcall(detour, arguments, positional, keywords) : NULL;
  Py_XDECREF(detour);
  return result;
}

/* The plan that an earlier call has left for this one, if torch need not see it. Otherwise NULL,
   with an exception only if reading the arguments raised one. */
Plan *operator_known_plan(PyObject *operator, Call *call, PyObject *const *arguments,
                          Py_ssize_t count) {
  Operator *self = (Operator *)operator;
  if (read_call(call, arguments, count, NULL, NULL) || call_is_traced(call, true)) return NULL;
  return find_plan(self, call);
}

static PyObject *operator_call(PyObject *callable, PyObject *const *arguments, size_t flagged_count,
                               PyObject *keywords) {
  Operator *self = (Operator *)callable;
  return run(self, arguments, PyVectorcall_NARGS(flagged_count), keywords, self->detour != NULL);
}

static PyObject *run_directly(PyObject *self, PyObject *const *arguments, Py_ssize_t positional,
                              PyObject *keywords) {
  return run((Operator *)self, arguments, positional, keywords, false);
}

static PyObject *operator_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *planner;
  if (!PyArg_ParseTuple(arguments, "O", &planner)) return NULL;
  Operator *self = (Operator *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = operator_call;
  self->planner = Py_NewRef(planner);
  return (PyObject *)self;
}

static int operator_traverse(Operator *self, visitproc visit, void *arg) {
  Py_VISIT(self->planner);
  Py_VISIT(self->attributes);
  Py_VISIT(self->detour);
  return 0;
}

static void operator_dealloc(Operator *self) {
  PyObject_GC_UnTrack(self);
  if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
  drop_plans(self);
  Py_XDECREF(self->planner);
  Py_XDECREF(self->attributes);
  Py_XDECREF(self->detour);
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

static PyObject *clear_plans(PyObject *module, PyObject *arguments) {
  Operator *operator;
  if (!PyArg_ParseTuple(arguments, "O!", &OperatorType, &operator)) return NULL;
  drop_plans(operator);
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
    .tp_members = (PyMemberDef[]){{"_detour", T_OBJECT_EX, offsetof(Operator, detour)}, {NULL}},
    .tp_methods =
        (PyMethodDef[]){{"__reduce__", operator_reduce, METH_NOARGS},
                        {"_run_directly", (PyCFunction)(void (*)(void))run_directly,
                         METH_FASTCALL | METH_KEYWORDS},
                        {NULL}},
};

static PyMethodDef functions[] = {
    {"set_hooks", set_hooks, METH_VARARGS},
    {"adopt_torch", adopt_torch, METH_VARARGS},
    {"watch_torch", watch_torch, METH_VARARGS},
    {"read_capsule", read_capsule, METH_O},
    {"run_calls", run_calls, METH_O},
    {"clear_plans", clear_plans, METH_VARARGS},
    {"configure_threads", configure_threads, METH_VARARGS},
    {"thread_count", thread_count, METH_NOARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "infini.runtime._launcher", NULL, -1,
                                 functions};

PyMODINIT_FUNC PyInit__launcher(void) {
  if (arguments_init() < 0 || threads_init() < 0) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module &&
      (PyModule_AddType(module, &PlanType) < 0 || PyModule_AddType(module, &OperatorType) < 0))
    Py_CLEAR(module);
  return module;
}
