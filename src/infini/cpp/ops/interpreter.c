/* Enters the process's Python, which is started if there is none. */
#include <Python.h>
#include <dlfcn.h>
#include <time.h>

#include "internal.h"

/* These are the same in every version of Python, so a process may run another than ours. */
#define FUNCTIONS(X)                                                                       \
  X(Py_AtExit) X(Py_DecRef) X(Py_IsInitialized) X(PyBytes_AsStringAndSize)                 \
  X(PyBytes_FromStringAndSize) X(PyErr_Clear) X(PyErr_Fetch) X(PyErr_GivenExceptionMatches) \
  X(PyErr_Restore) X(PyErr_SetInterrupt) X(PyExc_KeyboardInterrupt) X(PyGC_Disable)        \
  X(PyGC_Enable) X(PyGILState_Check) X(PyGILState_Ensure) X(PyGILState_Release)            \
  X(PyImport_ImportModule) X(PyObject_CallFunctionObjArgs) X(PyObject_GetAttrString)       \
  X(PyGILState_GetThisThreadState) X(PyObject_Str) X(PyUnicode_AsUTF8AndSize)

#define DECLARE(name) __typeof__(&name) name;
typedef struct { FUNCTIONS(DECLARE) bool is_complete; int (*is_finalizing)(void); } Api;

enum { MILLISECOND = 1000 * 1000, LONGEST_WAIT_AT_EXIT = 5000 };

static Api functions;
static const Api *_Atomic python; /* NULL until `functions` is filled. */
static _Atomic bool is_ours, was_forked, has_ended;
static _Atomic int entries;
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

/* The GIL guards these. */
static PyObject *answer;
static int holds_on_collector;
static bool collector_was_on;

static Api look_up(void) {
  Api api = {.is_complete = true};
#define LOOK_UP(name) api.is_complete = api.is_complete && (api.name = dlsym(RTLD_DEFAULT, #name));
  FUNCTIONS(LOOK_UP)
  api.is_finalizing =
      dlsym(RTLD_DEFAULT, "Py_IsFinalizing") ?: dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
  return api;
}

/* `space` is for a process that we have not yet entered. */
static const Api *current_api(Api *space) {
  if (python) return python;
  *space = look_up();
  return space->is_complete ? space : NULL;
}

bool interpreter_has_ended(void) {
  Api space;
  const Api *api = current_api(&space);
  return has_ended || (api && !is_ours && api->is_finalizing && api->is_finalizing());
}

bool interpreter_is_held(void) {
  Api space;
  const Api *api = is_ours && !python ? NULL : current_api(&space);
  return api && api->Py_IsInitialized() && api->PyGILState_Check();
}

/* If so, no thread but ours runs Python. */
bool interpreter_is_ours(void) { return is_ours && !was_forked; }

/* `exit` goes on to destroy the static objects of LLVM and torch. Python itself is never finalised,
   since the program's other threads may be running kernels that it owns. */
static void at_exit(void) {
  if (atomic_exchange(&has_ended, true)) return;
  for (int waited = 0; entries && waited < LONGEST_WAIT_AT_EXIT; waited++)
    nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
}

/* The program may start Python again, but none of our objects would be in that. */
static void end(void) { has_ended = true; }

/* A Python that forks repairs itself. Ours does not know, so it is lost if a thread was inside. */
static void in_child(void) {
  if (is_ours && entries) has_ended = true;
  was_forked = true;
  pthread_mutex_init(&starting, NULL);
  if (holds_on_collector && !is_ours && interpreter_is_held()) {
    if (collector_was_on) python->PyGC_Enable();
    holds_on_collector = 0;
  }
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

static const char *name_of(const Request *request) {
  const InfiniOperand *operands = (const void *)(request->words + request->key_length);
  return (const char *)(operands + request->operand_count);
}

/* Returns NULL, or why there is no Python. A start that has failed cannot be repeated. */
static const char *attach(void) {
  static const char *failure;
  if (python) return NULL;
  pthread_mutex_lock(&starting);
  if (!python && !failure) {
    Api api = look_up();
    if (!api.is_complete || !api.Py_IsInitialized()) {
      is_ours = true;
      failure = python_start();
      if (!failure && !(api = look_up()).is_complete)
        failure = "Python lacks a function of its API";
    }
    functions = api;
    if (!failure) python = &functions;
  }
  pthread_mutex_unlock(&starting);
  return failure;
}

/* Consumes the exception. Ctrl-C is handed back to the program's own Python code. */
static Reply *reply_exception(const Request *request) {
  PyObject *type, *value, *traceback;
  python->PyErr_Fetch(&type, &value, &traceback);
  bool is_interrupt = python->PyErr_GivenExceptionMatches(type, *python->PyExc_KeyboardInterrupt);
  PyObject *text = python->PyObject_Str(value && !is_interrupt ? value : type);
  const char *cause = text ? python->PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
  Reply *reply =
      is_interrupt ? reply_failure(INFINI_OPS_RUNTIME_ERROR, "%s: interrupted", name_of(request))
      : answer ? reply_failure(INFINI_OPS_RUNTIME_ERROR, "%s: %s", name_of(request), cause ?: "")
               : reply_failure(INFINI_OPS_NO_PYTHON, "%s: Python cannot import `infini`: %s",
                               name_of(request), cause ?: "");
  PyObject *objects[] = {text, type, value, traceback};
  for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) python->Py_DecRef(objects[i]);
  python->PyErr_Clear();
  if (is_interrupt) python->PyErr_SetInterrupt();
  return reply;
}

static Reply *call_answer(const Request *request) {
  if (!answer) {
    PyObject *module = python->PyImport_ImportModule("infini.cpp.answers");
    PyObject *function = module ? python->PyObject_GetAttrString(module, "answer") : NULL;
    python->Py_DecRef(module);
    if (!function) return reply_exception(request);
    if (!answer) python->Py_AtExit(end);
    answer = function;
  }
  PyObject *given = python->PyBytes_FromStringAndSize((const char *)request, request->bytes);
  PyObject *result = given ? python->PyObject_CallFunctionObjArgs(answer, given, NULL) : NULL;
  char *bytes;
  Py_ssize_t count;
  Reply *reply;
  if (!result || python->PyBytes_AsStringAndSize(result, &bytes, &count))
    reply = reply_exception(request);
  else if ((reply = malloc(count)))
    memcpy(reply, bytes, count);
  python->Py_DecRef(given);
  python->Py_DecRef(result);
  return reply;
}

/* glibc's handlers for the end of a thread, which run while Python still knows the thread. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));

static void drop_thread_state(void *unused) {
  entries++;
  if (!has_ended) {
    PyGILState_STATE state = python->PyGILState_Ensure();
    python->PyGILState_Release(PyGILState_LOCKED);
    python->PyGILState_Release(state);
  }
  entries--;
}

/* To make a thread's state in each call of another slot would add 30 µs. In a Python that is not
   ours it is not kept, since whoever joins the thread may hold the GIL that dropping it needs. */
static PyGILState_STATE take_gil(const Request *request) {
  bool keeps = request->command == RUN && is_ours && __cxa_thread_atexit_impl &&
               !python->PyGILState_GetThisThreadState();
  PyGILState_STATE state = python->PyGILState_Ensure();
  if (keeps && !__cxa_thread_atexit_impl(drop_thread_state, NULL, &functions))
    python->PyGILState_Ensure();
  return state;
}

/* A collection could free one of the caller's tensors, which may take a lock that the caller holds.
   Our own Python has none of those, and would never collect if it could not do so here. */
static Reply *enter(const Request *request) {
  PyGILState_STATE state = take_gil(request);
  bool holds_collector = !is_ours || !answer;
  if (holds_collector && !holds_on_collector++) collector_was_on = python->PyGC_Disable();
  PyObject *type, *value,
      *traceback; /* The caller may be a destructor that an exception has run. */
  python->PyErr_Fetch(&type, &value, &traceback);
  Reply *reply = call_answer(request);
  python->PyErr_Restore(type, value, traceback);
  if (holds_collector && holds_on_collector && !--holds_on_collector && collector_was_on)
    python->PyGC_Enable();
  python->PyGILState_Release(state);
  return reply;
}

Reply *interpreter_ask(const Request *request) {
  entries++;
  int64_t start = infini_now();
  const char *failure = interpreter_has_ended()
                            ? "this call needs Python, which has ended or was lost in a fork"
                            : attach();
  Reply *reply = failure ? reply_failure(INFINI_OPS_NO_PYTHON, "%s: %s", name_of(request), failure)
                         : enter(request);
  /* Exit handlers run in reverse order, and ours has to precede those of any library that Python
     has just loaded or first used. That takes long, and planning alone does not. */
  if (!failure && is_ours && request->command != RUN && infini_now() - start > 2 * MILLISECOND)
    atexit(at_exit);
  entries--;
  return reply;
}
