/* The launcher reads a call's arguments, finds its plan and runs it. It does no arithmetic. */
#ifndef INFINI_LAUNCHER_H
#define INFINI_LAUNCHER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

/* The next three enums are mirrored in tensor.py and plan.py. */
enum Library { NUMBER = -1, TORCH, NUMPY, OTHER_LIBRARY };
enum Source { TENSOR_ADDRESS, REAL_NUMBER, WHOLE_NUMBER, SHARED_SCRATCH, ENTROPY };
enum StepFlag { THREADED = 1, FLUSH_DENORMALS = 2 };

/* A tensor or a number among the arguments: what may differ between two calls of one plan. */
typedef struct {
  PyObject *object;
  enum Library library;
  bool is_watched; /* Whether it is a torch tensor that was found to lie within its storage. */
  union {
    struct { uintptr_t address, low, high; }; /* The tensor lies within [low, high). */
    struct { double real; int64_t whole; };
  };
} Operand;

enum { INLINE_KEY_WORDS = 256, INLINE_OPERANDS = 32, MAX_STEP_WORDS = 256 };

/* A call, split into the key of its plan and its operands. */
typedef struct {
  int64_t *key;
  size_t key_length, key_capacity;
  Operand *operands;
  size_t operand_count, operand_capacity;
  PyObject *kept; /* Objects that must outlive the call, or NULL. */
  bool has_torch, has_stand_in;
  bool ran_python; /* Since it began to read its arguments. */
  int64_t inline_key[INLINE_KEY_WORDS];
  Operand inline_operands[INLINE_OPERANDS];
} Call;

typedef int32_t (*Kernel)(const int64_t *words, int64_t task, char *thread_scratch);

typedef struct { int64_t word, source, operand; } Patch; /* words[word] += the source's value */
typedef struct { Py_ssize_t operand; double low, high; int whole; } Guard;

typedef struct {
  Kernel kernel;
  int64_t tasks, flags;
  Py_ssize_t word_count, patch_count;
  int64_t *words;
  Patch *patches;
} Step;

typedef struct {
  PyObject_HEAD
  Py_ssize_t step_count, guard_count, written_count;
  Step *steps;
  Guard *guards;
  int64_t *written; /* Operand indices. */
  size_t shared_scratch, thread_scratch;
  int release_gil;
  bool is_threaded, needs_entropy;
  PyObject *name, *allocators, *function, *on_fault, *trace;
} Plan;

/* One call's use of a plan. */
typedef struct { Plan *plan; const Operand *operands; size_t operand_count; int64_t entropy; } Job;

extern PyTypeObject PlanType, OperatorType;

/* arguments.c */
int arguments_init(void);
void call_init(Call *call);
void call_release(Call *call);
int call_read(Call *call, PyObject *argument, PyObject **description);
bool call_ends_with_tensor(const Call *call, size_t key_start, bool on_host);
PyObject *set_hooks(PyObject *module, PyObject *arguments);
PyObject *read_capsule(PyObject *module, PyObject *capsule);

/* detour.c */
int call_is_traced(const Call *call, bool may_detour);
int call_needs_gradients(const Call *call);
PyObject *watch_torch(PyObject *module, PyObject *arguments);

/* operator.c */
Plan *operator_known_plan(PyObject *operator, Call *call, PyObject *const *arguments,
                          Py_ssize_t count);

/* plan.c */
Job job_of(Plan *plan, const Operand *operands, size_t operand_count);
int jobs_run(const Job *jobs, size_t count);
PyObject *plan_run(Plan *plan, Call *call);

/* sequence.c */
PyObject *run_calls(PyObject *module, PyObject *calls);

/* team.c */
int32_t team_run(const Job *jobs, size_t count, int threads, char *scratch, size_t *failed_job);

/* torch.c */
int jobs_check_storages(const Job *jobs, size_t count);
int jobs_mark_written(const Job *jobs, size_t count);
PyObject *adopt_torch(PyObject *module, PyObject *arguments);

/* threads.c */
int threads_init(void);
int threads_available(void);
char *threads_scratch(size_t bytes);
void threads_trim_scratch(void);
void threads_run(void (*work)(void *), void *data, int threads);
int threads_own_number(void);
PyObject *configure_threads(PyObject *module, PyObject *arguments);
PyObject *thread_count(PyObject *module, PyObject *unused);
extern PyObject *on_new_thread;

static inline uint64_t hash_word(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
  return hash ^ (hash >> 29);
}

#endif
