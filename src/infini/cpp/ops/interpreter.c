/* Enters the process's Python, which is started if there is none. */
#include <Python.h>
#include <dlfcn.h>
#include <sys/syscall.h>
#include <time.h>

#include "internal.h"

/* These are the same in every version of Python, so a process may run another than ours. */
#define FUNCTIONS(X)                                                                          \
  X(Py_AddPendingCall) X(Py_AtExit) X(Py_DecRef) X(Py_IsInitialized)                          \
  X(PyBytes_AsStringAndSize) X(PyBytes_FromStringAndSize) X(PyErr_Clear) X(PyErr_Fetch)       \
  X(PyErr_GivenExceptionMatches) X(PyErr_NormalizeException) X(PyErr_Restore)                 \
  X(PyErr_SetObject) X(PyExc_Exception) X(PyGC_Disable) X(PyGC_Enable) X(PyGILState_Ensure)   \
  X(PyGILState_GetThisThreadState) X(PyGILState_Release) X(PyImport_ImportModule)             \
  X(PyObject_CallFunctionObjArgs) X(PyObject_GetAttrString) X(PyObject_Str) X(PyObject_Type)  \
  X(PyUnicode_AsUTF8AndSize)

#define DECLARE(name) __typeof__(&name) name;
typedef struct {
  FUNCTIONS(DECLARE)
  int (*is_finalizing)(void); /* These two got new names in Python 3.13. */
  PyThreadState *(*running_state)(void);
  bool is_complete;
} Api;

enum { MILLISECOND = 1000 * 1000, LONGEST_WAIT_AT_EXIT = 10000 };

/* glibc's handlers for the end of a thread. They run while Python still knows the thread, and
   `exit` runs those of its own thread before anything else. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));

static Api functions;
static const Api *_Atomic python; /* NULL until `functions` is filled. */
static _Atomic bool is_ours, has_ended;
static _Atomic int entries;
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

/* The GIL guards these. */
static PyObject *answer;
static int holds_on_collector;
static bool collector_was_on;

static void *either(const char *name, const char *old_name) {
  return dlsym(RTLD_DEFAULT, name) ?: dlsym(RTLD_DEFAULT, old_name);
}

static Api look_up(void) {
  Api api = {.is_finalizing = either("Py_IsFinalizing", "_Py_IsFinalizing"),
             .running_state = either("PyThreadState_GetUnchecked", "_PyThreadState_UncheckedGet")};
  api.is_complete = api.is_finalizing && api.running_state;
#define LOOK_UP(name) api.is_complete = api.is_complete && (api.name = dlsym(RTLD_DEFAULT, #name));
  FUNCTIONS(LOOK_UP)
  return api;
}

enum InterpreterState interpreter_state(void) {
  if (has_ended) return ENDED;
  Api found;
  const Api *api = python;
  if (!api && (!(found = look_up()).is_complete || is_ours)) return AVAILABLE;
  if (!api) api = &found;
  if (api->is_finalizing()) return ENDED;
  if (!api->Py_IsInitialized()) return UNSTARTED;
  PyThreadState *own = api->PyGILState_GetThisThreadState();
  return own && own == api->running_state() ? HELD : AVAILABLE;
}

bool interpreter_is_foreign(void) { return python && !is_ours; }

/* `exit` goes on to destroy the static objects of LLVM and torch. Python itself is never finalised,
   since the program's other threads may be running kernels that it owns. */
static void at_exit(void) {
  if (!is_ours || atomic_exchange(&has_ended, true)) return;
  for (int waited = 0; entries && waited < LONGEST_WAIT_AT_EXIT; waited++)
    nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
}

static void at_end_of_main_thread(void *unused) { at_exit(); }

/* The program may start Python again, but none of our objects would be in that. */
static void end(void) { has_ended = true; }

/* A Python that forks repairs itself. Ours does not know, so it is lost if a thread was inside. */
static void in_child(void) {
  if (is_ours && entries) has_ended = true;
  pthread_mutex_init(&starting, NULL);
  if (holds_on_collector && interpreter_state() == HELD) {
    if (collector_was_on) python->PyGC_Enable();
    holds_on_collector = 0;
  }
}

__attribute__((constructor)) static void watch_process(void) {
  pthread_atfork(NULL, NULL, in_child);
  if (__cxa_thread_atexit_impl && syscall(SYS_gettid) == getpid())
    __cxa_thread_atexit_impl(at_end_of_main_thread, NULL, &functions);
}

static const char *name_of(const Request *request) {
  const InfiniOperand *operands = (const void *)(request->words + request->key_length);
  return (const char *)(operands + request->operand_count);
}

static Reply *no_python(const Request *request, const char *cause) {
  return reply_failure(INFINI_OPS_NO_PYTHON, "%s: %s", name_of(request), cause);
}

/* Sets `python`, or else returns why not. */
static Reply *attach(const Request *request) {
  static const char *failure;
  pthread_mutex_lock(&starting);
  if (!python && !is_ours) { /* A Python that has failed as it started cannot start again. */
    functions = look_up();
    failure = functions.is_complete && functions.Py_IsInitialized() ? NULL : python_start(&is_ours);
    if (!failure && !(functions = look_up()).is_complete) failure = "Python lacks part of its API";
    if (!failure) python = &functions;
  }
  Reply *reply = failure ? no_python(request, failure) : NULL;
  pthread_mutex_unlock(&starting);
  return reply;
}

static int raise_again(void *exception) {
  PyObject *type = python->PyObject_Type(exception);
  python->PyErr_SetObject(type, exception);
  python->Py_DecRef(type);
  python->Py_DecRef(exception);
  return -1;
}

/* Consumes the exception. What a signal handler raises to end the program, as for Ctrl-C, is handed
   back to the program's own Python code. */
static Reply *reply_exception(const Request *request) {
  PyObject *type, *value, *traceback;
  python->PyErr_Fetch(&type, &value, &traceback);
  python->PyErr_NormalizeException(&type, &value, &traceback);
  bool is_interrupt = !python->PyErr_GivenExceptionMatches(type, *python->PyExc_Exception);
  PyObject *text = python->PyObject_Str(value);
  const char *cause = (text ? python->PyUnicode_AsUTF8AndSize(text, NULL) : NULL) ?: "";
  Reply *reply = is_interrupt || answer
                     ? reply_failure(INFINI_OPS_RUNTIME_ERROR, "%s: %s", name_of(request),
                                     is_interrupt ? "interrupted" : cause)
                     : reply_failure(INFINI_OPS_NO_PYTHON, "%s: Python cannot import `infini`: %s",
                                     name_of(request), cause);
  python->PyErr_Clear();
  python->Py_DecRef(text);
  python->Py_DecRef(type);
  python->Py_DecRef(traceback);
  if (!is_interrupt || python->Py_AddPendingCall(raise_again, value)) python->Py_DecRef(value);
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
static Reply *call_without_collector(const Request *request) {
  bool holds_collector = !is_ours || !answer;
  if (holds_collector && !holds_on_collector++) collector_was_on = python->PyGC_Disable();
  /* The caller may be a destructor that an exception has run. */
  PyObject *type, *value, *traceback;
  python->PyErr_Fetch(&type, &value, &traceback);
  Reply *reply = call_answer(request);
  python->PyErr_Restore(type, value, traceback);
  if (holds_collector && holds_on_collector && !--holds_on_collector && collector_was_on)
    python->PyGC_Enable();
  return reply;
}

/* Also returns NULL if the caller has stopped waiting by the time that the GIL comes. */
Reply *interpreter_ask(const Request *request, const _Atomic bool *is_abandoned) {
  entries++;
  int64_t start = infini_now();
  bool is_gone = interpreter_state() == ENDED;
  Reply *reply = NULL;
  if (is_gone) reply = no_python(request, "it needs Python, which has ended or was lost in a fork");
  else if (!python) reply = attach(request);
  if (!is_gone && !reply && python) {
    PyGILState_STATE state = take_gil(request);
    if (!*is_abandoned) reply = call_without_collector(request);
    python->PyGILState_Release(state);
    /* Another thread than the main one may call `exit`. Handlers run in reverse order, so ours is
       added again after a request that was slow enough to have loaded a library. */
    if (is_ours && request->command != RUN && infini_now() - start > 2 * MILLISECOND)
      atexit(at_exit);
  }
  entries--;
  return reply;
}
