/* A plan: the steps that serve every call with one geometry. See plan.py for each field. */
#include "launcher.h"

#include <sys/random.h>

/* Copies a tuple of integers into new memory. */
static int64_t *to_words(PyObject *tuple, Py_ssize_t *count) {
  *count = PyTuple_GET_SIZE(tuple);
  int64_t *words = PyMem_Malloc(*count * sizeof(int64_t));
  if (!words) return (int64_t *)PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < *count; i++)
    words[i] = (int64_t)PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(tuple, i));
  if (!PyErr_Occurred()) return words;
  PyMem_Free(words);
  return NULL;
}

static int parse_step(PyObject *fields, Step *step) {
  unsigned long long address;
  long long tasks, flags;
  PyObject *words, *patches;
  if (!PyArg_ParseTuple(fields, "KLLO!O!", &address, &tasks, &flags, &PyTuple_Type, &words,
                        &PyTuple_Type, &patches))
    return -1;
  if (PyTuple_GET_SIZE(words) > MAX_STEP_WORDS) {
    PyErr_SetString(PyExc_SystemError, "a kernel has too many arguments");
    return -1;
  }
  *step = (Step){.kernel = (Kernel)(uintptr_t)address, .tasks = tasks, .flags = flags};
  if (!(step->words = to_words(words, &step->word_count))) return -1;
  if (!(step->patches = (Patch *)to_words(patches, &step->patch_count))) return -1;
  step->patch_count /= sizeof(Patch) / sizeof(int64_t);
  return 0;
}

/* An int just beyond a large bound would round to it, so that double is left to the planner. */
static double inward(double bound, double direction) {
  return isfinite(bound) && fabs(bound) >= 0x1p53 ? nextafter(bound, direction) : bound;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *name, *written, *guards, *allocators, *trace, *steps, *function, *on_fault;
  Py_ssize_t shared_scratch, thread_scratch;
  int release_gil;
  if (!PyArg_ParseTuple(arguments, "UO!O!O!OO!nnpOO", &name, &PyTuple_Type, &written,
                        &PyTuple_Type, &guards, &PyTuple_Type, &allocators, &trace, &PyTuple_Type,
                        &steps, &shared_scratch, &thread_scratch, &release_gil, &function,
                        &on_fault))
    return NULL;
  Plan *plan = (Plan *)type->tp_alloc(type, 0);
  if (!plan) return NULL;
  plan->shared_scratch = shared_scratch;
  plan->thread_scratch = thread_scratch;
  plan->release_gil = release_gil;
  plan->name = Py_NewRef(name);
  plan->allocators = Py_NewRef(allocators);
  plan->trace = Py_NewRef(trace);
  plan->function = Py_NewRef(function);
  plan->on_fault = Py_NewRef(on_fault);
  plan->steps = PyMem_Calloc(PyTuple_GET_SIZE(steps), sizeof(Step));
  plan->guards = PyMem_Calloc(PyTuple_GET_SIZE(guards), sizeof(Guard));
  if (!plan->steps || !plan->guards) {
    PyErr_NoMemory();
    goto fail;
  }
  plan->step_count = PyTuple_GET_SIZE(steps);
  plan->guard_count = PyTuple_GET_SIZE(guards);
  if (!(plan->written = to_words(written, &plan->written_count))) goto fail;
  for (Py_ssize_t i = 0; i < plan->step_count; i++) {
    Step *step = &plan->steps[i];
    if (parse_step(PyTuple_GET_ITEM(steps, i), step) < 0) goto fail;
    plan->is_threaded |= step->flags & THREADED;
    for (Py_ssize_t j = 0; j < step->patch_count; j++)
      plan->needs_entropy |= step->patches[j].source == ENTROPY;
  }
  for (Py_ssize_t i = 0; i < plan->guard_count; i++) {
    Guard *guard = &plan->guards[i];
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(guards, i), "nddp", &guard->operand, &guard->low,
                          &guard->high, &guard->whole))
      goto fail;
    guard->low = inward(guard->low, INFINITY);
    guard->high = inward(guard->high, -INFINITY);
  }
  return (PyObject *)plan;
fail:
  Py_DECREF(plan);
  return NULL;
}

static void plan_dealloc(Plan *plan) {
  for (Py_ssize_t i = 0; i < plan->step_count; i++) {
    PyMem_Free(plan->steps[i].words);
    PyMem_Free(plan->steps[i].patches);
  }
  PyMem_Free(plan->steps);
  PyMem_Free(plan->guards);
  PyMem_Free(plan->written);
  Py_XDECREF(plan->name);
  Py_XDECREF(plan->allocators);
  Py_XDECREF(plan->trace);
  Py_XDECREF(plan->function);
  Py_XDECREF(plan->on_fault);
  Py_TYPE(plan)->tp_free(plan);
}

Job job_of(Plan *plan, const Operand *operands, size_t operand_count) {
  Job job = {plan, operands, operand_count, 0};
  if (plan->needs_entropy && getrandom(&job.entropy, 8, 0) != 8) job.entropy = (int64_t)clock();
  return job;
}

/* Calls function(operands), or function(operands, status) for a failed kernel. */
static int call_with_operands(PyObject *function, const Job *job, int32_t status) {
  PyObject *operands = PyTuple_New(job->operand_count);
  if (!operands) return -1;
  for (size_t i = 0; i < job->operand_count; i++)
    PyTuple_SET_ITEM(operands, i, Py_NewRef(job->operands[i].object));
  PyObject *result = status ? PyObject_CallFunction(function, "Oi", operands, (int)status)
                            : PyObject_CallOneArg(function, operands);
  Py_DECREF(operands);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

/* Runs the kernels of each job in turn, up to the first that fails. */
int jobs_run(const Job *jobs, size_t count) {
  bool release_gil = false, is_threaded = false;
  for (const Job *job = jobs; job < jobs + count; job++) {
    release_gil |= job->plan->release_gil;
    is_threaded |= job->plan->is_threaded;
  }
  int threads = is_threaded ? threads_available() : 1;
  if (threads < 0) return -1;
  size_t bytes = 0, failed;
  for (const Job *job = jobs; job < jobs + count; job++) {
    const Plan *plan = job->plan;
    size_t needed = plan->shared_scratch + (plan->is_threaded ? threads : 1) * plan->thread_scratch;
    if (needed > bytes) bytes = needed;
  }
  char *scratch = threads_scratch(bytes);
  if (!scratch && count > 1) { /* The jobs before the one that lacks memory still run. */
    for (const Job *job = jobs; job < jobs + count; job++)
      if (jobs_run(job, 1) < 0) return -1;
    return 0;
  }
  if (!scratch) {
    PyErr_Format(PyExc_MemoryError, "%U: cannot allocate %zu bytes of scratch memory",
                 jobs->plan->name, bytes);
    return -1;
  }
  PyThreadState *state = release_gil ? PyEval_SaveThread() : NULL;
  int32_t status = team_run(jobs, count, threads, scratch, &failed);
  threads_trim_scratch();
  if (state) PyEval_RestoreThread(state);
  if (jobs_mark_written(jobs, status ? failed : count) < 0) return -1;
  return status ? call_with_operands(jobs[failed].plan->on_fault, &jobs[failed], status) : 0;
}

/* Each allocator is (function, bytes). The new tensors become the call's last operands. */
static PyObject *allocate_outputs(const Plan *plan, Call *call) {
  Py_ssize_t count = PyTuple_GET_SIZE(plan->allocators);
  PyObject *outputs = PyTuple_New(count);
  for (Py_ssize_t i = 0; outputs && i < count; i++) {
    PyObject *allocator = PyTuple_GET_ITEM(plan->allocators, i);
    PyObject *output = PyObject_CallNoArgs(PyTuple_GET_ITEM(allocator, 0));
    size_t key_start = call->key_length;
    if (output) PyTuple_SET_ITEM(outputs, i, output);
    if (!output || call_read(call, output, NULL) < 0) {
      Py_CLEAR(outputs);
      break;
    }
    /* A torch mode can make `torch.empty` return something else. */
    size_t bytes = PyLong_AsSize_t(PyTuple_GET_ITEM(allocator, 1));
    const Operand *operand = &call->operands[call->operand_count - 1];
    if (!call_ends_with_tensor(call, key_start, plan->function == Py_None) ||
        operand->high - operand->low != bytes || (bytes && !operand->address)) {
      PyErr_Format(PyExc_RuntimeError, "%U: the allocated output is not a plain tensor",
                   plan->name);
      Py_CLEAR(outputs);
    }
  }
  return outputs;
}

PyObject *plan_run(Plan *plan, Call *call) {
  if (plan->trace != Py_None) fputs(PyBytes_AS_STRING(plan->trace), stderr);
  PyObject *outputs = NULL;
  if (PyTuple_GET_SIZE(plan->allocators) && !(outputs = allocate_outputs(plan, call))) return NULL;
  Job job = job_of(plan, call->operands, call->operand_count);
  bool failed = (outputs || call->ran_python) && jobs_check_storages(&job, 1) < 0;
  if (!failed && plan->function == Py_None) failed = jobs_run(&job, 1) < 0;
  else if (!failed)
    failed = call_with_operands(plan->function, &job, 0) < 0 || jobs_mark_written(&job, 1) < 0;
  if (failed) {
    Py_XDECREF(outputs);
    return NULL;
  }
  if (!outputs) Py_RETURN_NONE;
  if (PyTuple_GET_SIZE(outputs) == 1) Py_SETREF(outputs, Py_NewRef(PyTuple_GET_ITEM(outputs, 0)));
  return outputs;
}

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "infini.runtime._launcher.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
};
