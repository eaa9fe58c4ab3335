/* `infini.run_calls`: queues the calls that have a plan of kernels, and runs them in one go. */
#include "launcher.h"

enum { QUEUED_JOBS = 128, QUEUED_OPERANDS = 1024 };

typedef struct {
  size_t job_count, operand_count;
  bool has_torch;
  InfiniJob jobs[QUEUED_JOBS];
  PyObject *calls[QUEUED_JOBS], *kept[QUEUED_JOBS];
  InfiniOperand operands[QUEUED_OPERANDS];
  Holder holders[QUEUED_OPERANDS];
} Queue;

static Arguments arguments_of(PyObject *call) {
  return (Arguments){&PyTuple_GET_ITEM(call, 0) + 1, PyTuple_GET_SIZE(call) - 1, NULL};
}

static int call_now(PyObject *call) {
  Arguments arguments = arguments_of(call);
  return status_of(
      PyObject_Vectorcall(PyTuple_GET_ITEM(call, 0), arguments.values, arguments.positional, NULL));
}

static int run_queued(const Queue *queue) {
  int status = jobs_prepare(queue->jobs, queue->job_count, queue->has_torch);
  if (status == STALE) {
    for (size_t i = 0; i < queue->job_count; i++)
      if (call_now(queue->calls[i]) < 0) return -1;
    return 0;
  }
  size_t finished = 0;
  if (status == DONE) jobs_run(queue->jobs, queue->job_count, false, &finished);
  SavedError error = error_save();
  return error_restore(error, queue->has_torch ? jobs_mark_written(queue->jobs, finished) : 0);
}

static int flush(Queue *queue) {
  int status = queue->job_count ? run_queued(queue) : 0;
  if (queue->has_torch) holders_release(queue->holders, queue->operand_count);
  for (size_t i = 0; i < queue->job_count; i++) {
    infini_plan_release(queue->jobs[i].plan);
    Py_XDECREF(queue->kept[i]);
  }
  queue->job_count = queue->operand_count = queue->has_torch = 0;
  return status < 0 ? -1 : PyErr_CheckSignals();
}

/* Another library may hand over a copy of its data, which would predate the queued calls. */
static bool can_wait(const InfiniPlan *plan, const Call *call) {
  for (size_t i = 0; i < call->parts.operand_count; i++)
    if (call->holders[i].library == OTHER_LIBRARY) return false;
  return !plan->needs_client && call->operand_capacity == INLINE_OPERANDS;
}

/* The call was read into the queue, which now takes over the plan and the storages. */
static void append(Queue *queue, PyObject *tuple, const InfiniPlan *plan, Call *call) {
  queue->operand_count += call->parts.operand_count;
  queue->has_torch |= call->has_torch;
  call->parts.operand_count = 0;
  queue->calls[queue->job_count] = tuple;
  queue->kept[queue->job_count] = Py_XNewRef(call->kept);
  queue->jobs[queue->job_count++] = (InfiniJob){plan, call->parts.operands, call->holders};
}

/* Returns 1 if the call was queued, and 0 if it has to be made as usual. */
static int enqueue(Queue *queue, PyObject *tuple) {
  PyObject *function = PyTuple_GET_ITEM(tuple, 0);
  if (!Py_IS_TYPE(function, &OperatorType)) return 0;
  Call call;
  call_init(&call, false);
  call.parts.operands = &queue->operands[queue->operand_count];
  call.holders = &queue->holders[queue->operand_count];
  call.queued = queue->holders;
  call.queued_count = queue->has_torch ? queue->operand_count : 0;
  Arguments arguments = arguments_of(tuple);
  InfiniPlan *plan = operator_known_plan(function, &call, &arguments);
  int status = plan ? can_wait(plan, &call) : PyErr_Occurred() ? -1 : 0;
  if (status > 0) append(queue, tuple, plan, &call);
  else if (plan) infini_plan_release(plan);
  call_release(&call);
  return status;
}

static int run_call(Queue *queue, PyObject *call) {
  int status = enqueue(queue, call);
  if (status > 0) {
    bool is_full = queue->job_count == QUEUED_JOBS ||
                   queue->operand_count + INLINE_OPERANDS > QUEUED_OPERANDS;
    return is_full ? flush(queue) : 0;
  }
  /* The calls before this one still run, and an error of theirs comes first. */
  SavedError error = error_save();
  return error_restore(error, flush(queue)) < 0 ? -1 : call_now(call);
}

static int check_calls(PyObject *calls) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(calls); i++) {
    PyObject *call = PyTuple_GET_ITEM(calls, i);
    if (!PyTuple_Check(call) || !PyTuple_GET_SIZE(call) ||
        !PyCallable_Check(PyTuple_GET_ITEM(call, 0))) {
      PyErr_Format(PyExc_TypeError,
                   "run_calls: `calls[%zd]` needs to be a tuple that starts with a function, "
                   "got %.80R", i, call);
      return -1;
    }
  }
  return 0;
}

PyObject *run_calls(PyObject *module, PyObject *given) {
  if (!PyList_Check(given) && !PyTuple_Check(given))
    return PyErr_Format(PyExc_TypeError, "run_calls: `calls` needs to be a list or a tuple, got %s",
                        Py_TYPE(given)->tp_name);
  PyObject *calls = PySequence_Tuple(given); /* This keeps every queued argument alive. */
  if (!calls) return NULL;
  Queue *queue = PyMem_Malloc(sizeof(Queue));
  int status = queue ? check_calls(calls) : (PyErr_NoMemory(), -1);
  if (queue) queue->job_count = queue->operand_count = queue->has_torch = 0;
  for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(calls); i++)
    status = run_call(queue, PyTuple_GET_ITEM(calls, i));
  if (status == 0) status = flush(queue);
  PyMem_Free(queue);
  Py_DECREF(calls);
  return status < 0 ? NULL : Py_NewRef(Py_None);
}
