/* Runs planned calls: in the runtime if they are kernels, and else by their Python function. */
#include "launcher.h"

enum { NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 50 * 1000 * 1000, LONGEST_BATCH = 4096 };

/* Makes the jobs safe to run while other threads run Python, which could give a torch tensor new
   memory and free its old. Returns STALE if that has happened since the tensor was read. */
int jobs_prepare(const InfiniJob *jobs, size_t count, bool ran_python) {
  bool is_threaded = false, lets_python_run = torch_is_profiling();
  for (const InfiniJob *job = jobs; job < jobs + count; job++) {
    is_threaded |= job->plan->is_threaded;
    lets_python_run |= job->plan->is_long;
  }
  if (lets_python_run && jobs_hold_storages(jobs, count) < 0) return -1;
  if (is_threaded && threads_greet() < 0) return -1;
  return (ran_python || lets_python_run) && jobs_find_stale(jobs, count) ? STALE : DONE;
}

int job_refuse_stale(const InfiniJob *job) {
  PyErr_Format(PyExc_RuntimeError, "%U: a tensor's storage was resized during the call",
               objects_of(job->plan)->name);
  return -1;
}

PyObject *job_operands(const InfiniJob *job) {
  size_t count = objects_of(job->plan)->operand_count;
  PyObject *operands = PyTuple_New(count);
  for (size_t i = 0; operands && i < count; i++)
    PyTuple_SET_ITEM(operands, i, Py_NewRef(holders_of(job)[i].object));
  return operands;
}

static int raise_failure(const InfiniJob *job, InfiniOutcome outcome) {
  const PlanObjects *objects = objects_of(job->plan);
  if (outcome.status == INFINI_NO_MEMORY) {
    PyErr_Format(PyExc_MemoryError, "%U: cannot allocate %zu bytes of scratch memory",
                 objects->name, outcome.scratch_bytes);
    return -1;
  }
  PyObject *operands = job_operands(job);
  if (!operands) return -1;
  if (status_of(PyObject_CallFunction(objects->on_fault, "Ni", operands, (int)outcome.status)) == 0)
    PyErr_Format(PyExc_SystemError, "%U: a kernel failed for no known reason", objects->name);
  return -1;
}

static int run_function(const InfiniJob *job, InfiniSpan *span) {
  PyObject *operands = job_operands(job);
  if (!operands) return -1;
  if (span) span->start = infini_now();
  int status = status_of(PyObject_CallOneArg(objects_of(job->plan)->function, operands));
  if (span) span->end = infini_now();
  Py_DECREF(operands);
  return status;
}

static inline bool runs_alone(const InfiniJob *job) {
  return objects_of(job->plan)->function != Py_None || job->plan->trace;
}

/* Runs as many of the jobs as can go together, and adds those that finish to `*finished`. */
static inline int run_batch(const InfiniJob *jobs, size_t most, InfiniSpan *spans,
                            size_t *finished) {
  const PlanObjects *objects = objects_of(jobs->plan);
  if (jobs->plan->trace) fputs(jobs->plan->trace, stderr);
  if (objects->function != Py_None) return run_function(jobs, spans) < 0 ? -1 : (++*finished, 0);
  bool is_long = jobs->plan->is_long;
  size_t count = 1;
  while (count < most && !runs_alone(&jobs[count])) is_long |= jobs[count++].plan->is_long;
  PyThreadState *state = is_long ? PyEval_SaveThread() : NULL;
  InfiniOutcome outcome = infini_run(jobs, count, NANOSECONDS_BETWEEN_SIGNAL_CHECKS, spans);
  if (state) PyEval_RestoreThread(state);
  *finished += outcome.finished;
  return outcome.status ? raise_failure(&jobs[outcome.finished], outcome) : 0;
}

static int run_batch_profiled(const InfiniJob *jobs, size_t most, size_t *finished) {
  InfiniSpan *spans = PyMem_Malloc(most * sizeof(InfiniSpan));
  if (!spans) return PyErr_NoMemory(), -1;
  size_t before = *finished;
  int status = run_batch(jobs, most, spans, finished);
  SavedError error = error_save();
  status = error_restore(error, profiler_report(jobs, *finished - before, spans));
  PyMem_Free(spans);
  return status;
}

/* Runs prepared jobs in turn, up to the first that fails. torch's profiler has already seen a call
   that `is_dispatched` by torch. */
int jobs_run(const InfiniJob *jobs, size_t count, bool is_dispatched, size_t *finished) {
  for (*finished = 0; *finished < count;) {
    const InfiniJob *next = &jobs[*finished];
    size_t most = count - *finished < LONGEST_BATCH ? count - *finished : LONGEST_BATCH;
    if (*finished && PyErr_CheckSignals() < 0) return -1;
    PyObject *range = NULL;
    if (!is_dispatched && torch_is_profiling()) {
      if (!(range = torch_range_open(next))) return -1;
      most = 1;
    }
    if (objects_of(next->plan)->function != Py_None) most = 1;
    const InfiniJob *stale = *finished || range ? jobs_find_stale(next, most) : NULL;
    if (stale) most = stale - next;
    int status = !most      ? job_refuse_stale(next)
                 : profiler ? run_batch_profiled(next, most, finished)
                            : run_batch(next, most, NULL, finished);
    if ((range ? torch_range_close(range) : status) < 0) return -1;
  }
  return 0;
}
