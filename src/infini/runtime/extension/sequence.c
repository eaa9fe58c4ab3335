/* `infini.run_calls`: queues the calls that have a plan of kernels, and runs them in one go. */
#include "launcher.h"

enum { QUEUED_JOBS = 128, QUEUED_OPERANDS = 1024 };

typedef struct {
  size_t job_count, operand_count;
  Job jobs[QUEUED_JOBS];
  PyObject *kept[QUEUED_JOBS];
  Operand operands[QUEUED_OPERANDS];
} Queue;

static int flush(Queue *queue) {
  int status = jobs_check_storages(queue->jobs, queue->job_count);
  if (status == 0 && queue->job_count) status = jobs_run(queue->jobs, queue->job_count);
  for (size_t i = 0; i < queue->job_count; i++) {
    Py_DECREF(queue->jobs[i].plan);
    Py_XDECREF(queue->kept[i]);
  }
  queue->job_count = queue->operand_count = 0;
  return status < 0 ? -1 : PyErr_CheckSignals();
}

/* Another library may hand over a copy of its data, which would predate the queued calls. */
static bool can_wait(const Plan *plan, const Call *call) {
  for (size_t i = 0; i < call->operand_count; i++)
    if (call->operands[i].library == OTHER_LIBRARY) return false;
  return plan->function == Py_None && plan->trace == Py_None &&
         !PyTuple_GET_SIZE(plan->allocators) && call->operand_count <= INLINE_OPERANDS;
}

/* 1 if the call was queued, 0 if it has to be made as usual, and -1 for an error. */
static int enqueue(Queue *queue, PyObject *function, PyObject *const *arguments, Py_ssize_t count) {
  if (!Py_IS_TYPE(function, &OperatorType)) return 0;
  Call call;
  call_init(&call);
  Plan *plan = operator_known_plan(function, &call, arguments, count);
  int status = plan ? can_wait(plan, &call) : PyErr_Occurred() ? -1 : 0;
  if (status > 0) {
    Operand *operands = &queue->operands[queue->operand_count];
    memcpy(operands, call.operands, call.operand_count * sizeof(Operand));
    queue->operand_count += call.operand_count;
    queue->kept[queue->job_count] = Py_XNewRef(call.kept);
    queue->jobs[queue->job_count++] = job_of(plan, operands, call.operand_count);
  } else {
    Py_XDECREF(plan);
  }
  call_release(&call);
  return status;
}

static int run_call(Queue *queue, PyObject *call) {
  PyObject *function = PyTuple_GET_ITEM(call, 0), **arguments = &PyTuple_GET_ITEM(call, 0) + 1;
  Py_ssize_t count = PyTuple_GET_SIZE(call) - 1;
  int status = enqueue(queue, function, arguments, count);
  if (status > 0) {
    bool is_full = queue->job_count == QUEUED_JOBS ||
                   queue->operand_count + INLINE_OPERANDS > QUEUED_OPERANDS;
    return is_full ? flush(queue) : 0;
  }
  if (status < 0) { /* The calls before this one still run, and an error of theirs comes first. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (flush(queue) == 0) PyErr_Restore(type, value, traceback);
    else Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
    return -1;
  }
  PyObject *result = flush(queue) < 0 ? NULL : PyObject_Vectorcall(function, arguments, count, NULL);
  Py_XDECREF(result);
  return result ? 0 : -1;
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
  if (queue) queue->job_count = queue->operand_count = 0;
  for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(calls); i++)
    status = run_call(queue, PyTuple_GET_ITEM(calls, i));
  if (status == 0) status = flush(queue);
  PyMem_Free(queue);
  Py_DECREF(calls);
  return status < 0 ? NULL : Py_NewRef(Py_None);
}
