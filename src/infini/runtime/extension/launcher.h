/* The launcher is the runtime's client in CPython. It reads a call's arguments, has Python plan the
   call on a miss, and turns what the runtime reports into exceptions.

   Its functions need the GIL. Those that return an int return -1 with an exception set. */
#ifndef INFINI_LAUNCHER_H
#define INFINI_LAUNCHER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../c/runtime.h"

enum Library { NUMBER = -1, TORCH, NUMPY, OTHER_LIBRARY }; /* Mirrored in tensor.py. */

/* The Python side of an operand. */
typedef struct {
  PyObject *object; /* What a plan's Python functions are given. */
  PyObject *source; /* What the caller passed. */
  PyObject *storage; /* NULL, or an owned reference to a torch tensor's storage. */
  size_t key_start;
  enum Library library;
  bool is_watched; /* Whether it is a torch tensor that was found to lie within its storage. */
} Holder;

typedef struct {
  PyObject *const *values;
  Py_ssize_t positional;
  PyObject *keywords; /* The names of the values after those, or NULL. */
} Arguments;

enum { INLINE_KEY_WORDS = 256, INLINE_OPERANDS = 32 };

typedef struct {
  InfiniCall parts;
  Holder *holders;
  size_t held_count; /* So many of those have had their storages held. */
  Holder *queued;    /* Of the calls that wait to run with this one. */
  size_t queued_count;
  size_t key_capacity, operand_capacity;
  const Arguments *arguments; /* Those being read, or NULL. */
  PyObject *kept; /* Objects that must outlive the call, or NULL. */
  bool holds_storages; /* Whether to take the slow path, which holds each storage as it reads. */
  bool has_torch, has_stand_in;
  bool ran_python; /* Since it began to read its arguments. */
  int64_t inline_key[INLINE_KEY_WORDS];
  InfiniOperand inline_operands[INLINE_OPERANDS];
  Holder inline_holders[INLINE_OPERANDS];
} Call;

/* The Python side of a plan. See plan.py for the objects, which `fields` owns. */
typedef struct {
  PyObject *fields, *name, *allocators, *summarize, *function, *on_fault;
  PyObject *summary; /* NULL until the plan is first recorded or profiled. */
  size_t operand_count;
} PlanObjects;

static inline PlanObjects *objects_of(const InfiniPlan *plan) { return plan->context; }
static inline Holder *holders_of(const InfiniJob *job) { return job->context; }

static inline void holders_release(Holder *holders, size_t count) {
  for (size_t i = 0; i < count; i++) Py_CLEAR(holders[i].storage);
}

/* What becomes of a call, apart from an error. */
enum { DONE, STALE, FOR_TORCH };

typedef struct Recording Recording;
extern PyTypeObject OperatorType, RecordingType;

/* arguments.c */
int arguments_init(void);
PyObject *arguments_stream(const Arguments *arguments);
void call_init(Call *call, bool holds_storages);
void call_release(Call *call);
int call_let_python_run(Call *call);
int call_read(Call *call, PyObject *argument);
int call_read_all(Call *call, const Arguments *arguments, PyObject **descriptions);
bool call_ends_with_tensor(const Call *call, size_t key_start, bool on_host);
size_t tensor_key_length(const int64_t *key);
PyObject *set_hooks(PyObject *module, PyObject *arguments);
PyObject *read_capsule(PyObject *module, PyObject *capsule);

/* jobs.c */
int jobs_prepare(const InfiniJob *jobs, size_t count, bool ran_python);
int jobs_run(const InfiniJob *jobs, size_t count, bool is_dispatched, size_t *finished);
int job_refuse_stale(const InfiniJob *job);
PyObject *job_operands(const InfiniJob *job);

/* operator.c */
InfiniPlan *operator_known_plan(PyObject *operator, Call *call, const Arguments *arguments);
InfiniPlan *operator_plan_to_record(PyObject *operator, Call *call, const Arguments *arguments);
PyObject *clear_plans(PyObject *module, PyObject *arguments);
PyObject *share_plan(PyObject *module, PyObject *arguments);

/* plans.c */
InfiniPlan *plan_from_fields(PyObject *fields, size_t operand_count);
PyObject *plan_allocate_outputs(const InfiniPlan *plan, Call *call);
PyObject *plan_functions(PyObject *module, PyObject *address);
PyObject *take_plan(PyObject *module, PyObject *address);
PyObject *order_edition(PyObject *module, PyObject *unused);
PyObject *publish_order(PyObject *module, PyObject *arguments);

/* profiling.c */
extern PyObject *profiler __attribute__((visibility("hidden")));
int profiler_report(const InfiniJob *jobs, size_t count, const InfiniSpan *spans);
bool torch_is_profiling(void);
PyObject *torch_range_open(const InfiniJob *job);
int torch_range_close(PyObject *range);
PyObject *set_profiler(PyObject *module, PyObject *function);
PyObject *watch_torch_profiler(PyObject *module, PyObject *arguments);

/* providers.c */
int providers_init(void);
PyObject *adapter_arguments(PyObject *module, PyObject *const *arguments, Py_ssize_t given);
PyObject *c_arguments(PyObject *module, PyObject *const *arguments, Py_ssize_t given);

/* recording.c */
Recording *recording_in_progress(void);
int recording_add(Recording *recording, const InfiniJob *job, const Call *call, PyObject *operator,
                  const Arguments *arguments);
PyObject *current_recording(PyObject *module, PyObject *unused);

/* sequence.c */
PyObject *run_calls(PyObject *module, PyObject *calls);

/* threads.c */
int threads_init(void);
int threads_greet(void);
PyObject *set_greeter(PyObject *module, PyObject *function);
PyObject *configure_threads(PyObject *module, PyObject *arguments);
PyObject *find_openmp(PyObject *module, PyObject *unused);
PyObject *openmp_is_lost(PyObject *module, PyObject *unused);
PyObject *thread_count(PyObject *module, PyObject *unused);

/* torch.c */
int holders_hold_storages(Holder *holders, size_t count);
int jobs_hold_storages(const InfiniJob *jobs, size_t count);
const InfiniJob *jobs_find_stale(const InfiniJob *jobs, size_t count);
int jobs_mark_written(const InfiniJob *jobs, size_t count);
int torch_mark_written(PyObject *tensor);
PyObject *adopt_plugin(PyObject *module, PyObject *arguments);
PyObject *adopt_torch(PyObject *module, PyObject *arguments);

/* tracing.c */
int torch_is_tracing(void);
int call_is_traced(const Call *call, bool may_go_through_torch);
int call_needs_gradients(const Call *call);
PyObject *watch_torch(PyObject *module, PyObject *arguments);

/* An exception, put aside while work that has to follow it runs Python code. */
typedef struct { PyObject *type, *value, *traceback; } SavedError;

static inline SavedError error_save(void) {
  SavedError error;
  PyErr_Fetch(&error.type, &error.value, &error.traceback);
  return error;
}

/* Raises the saved error, if any, unless `status` says that the work has raised its own. */
static inline int error_restore(SavedError error, int status) {
  if (status < 0) {
    Py_XDECREF(error.type), Py_XDECREF(error.value), Py_XDECREF(error.traceback);
    return -1;
  }
  PyErr_Restore(error.type, error.value, error.traceback);
  return error.type ? -1 : 0;
}

/* Consumes the result of a Python call. */
static inline int status_of(PyObject *result) {
  Py_XDECREF(result);
  return result ? 0 : -1;
}

#endif
