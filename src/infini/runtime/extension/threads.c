/* The process's OpenMP pool, and each calling thread's scratch memory. */
#include "launcher.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

enum { OMP_PAUSE_SOFT = 1 };
enum { SMALLEST_SCRATCH = 1 << 20, LARGEST_KEPT_SCRATCH = 64 << 20 };

/* libgomp is opened by name, not linked: torch's wheels carry a libgomp.so.1 too, and whichever
   is loaded first serves both. A second pool would spin on the cores that the first one needs. */
static void (*omp_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*omp_max_threads)(void), (*omp_thread_number)(void), (*omp_pause)(int);

static int chosen_threads;    /* 0: follow OpenMP's setting, which is also torch's. */
static int allowed_threads = 1;
static bool pool_released, pool_lost;

PyObject *on_new_thread;

typedef struct { char *memory; size_t bytes; bool greeted; } ThreadState;
static _Thread_local ThreadState this_thread;
static pthread_key_t thread_exit;

static void free_scratch(void *state) {
  ThreadState *thread = state;
  if (thread->memory) munmap(thread->memory, thread->bytes);
  thread->memory = NULL;
  thread->bytes = 0;
}

/* Page-aligned memory that belongs to the calling thread until its next call, or NULL. */
char *threads_scratch(size_t bytes) {
  ThreadState *thread = &this_thread;
  if (bytes < SMALLEST_SCRATCH) bytes = SMALLEST_SCRATCH;
  if (bytes > thread->bytes) {
    free_scratch(thread);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    thread->memory = memory;
    thread->bytes = bytes;
    pthread_setspecific(thread_exit, thread);
  }
  return thread->memory;
}

void threads_trim_scratch(void) {
  if (this_thread.bytes > LARGEST_KEPT_SCRATCH) free_scratch(&this_thread);
}

/* A child would wait for ever on the parent's pool, so the pool is released before a fork. torch
   may have started it before our first call. */
static void before_fork(void) {
  void *library = omp_pause ? NULL : dlopen("libgomp.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (library) omp_pause = dlsym(library, "omp_pause_resource_all");
  pool_released = !pool_lost && (omp_pause ? !omp_pause(OMP_PAUSE_SOFT) : !library);
}

static void in_child(void) {
  pool_lost = !pool_released;
  this_thread.greeted = false;
}

int threads_init(void) {
  if ((errno = pthread_key_create(&thread_exit, free_scratch)) ||
      (errno = pthread_atfork(before_fork, NULL, in_child))) {
    PyErr_SetFromErrno(PyExc_OSError);
    return -1;
  }
  return 0;
}

/* configure_threads(chosen, allowed, pool_lost) -> whether OpenMP was found */
PyObject *configure_threads(PyObject *module, PyObject *arguments) {
  int lost;
  if (!PyArg_ParseTuple(arguments, "iip", &chosen_threads, &allowed_threads, &lost)) return NULL;
  pool_lost |= lost;
  void *library = omp_parallel ? NULL : dlopen("libgomp.so.1", RTLD_NOW);
  if (library) {
    omp_max_threads = dlsym(library, "omp_get_max_threads");
    omp_thread_number = dlsym(library, "omp_get_thread_num");
    omp_pause = dlsym(library, "omp_pause_resource_all");
    omp_parallel = dlsym(library, "GOMP_parallel");
  }
  return PyBool_FromLong(omp_parallel != NULL);
}

/* Needs the GIL. Returns -1 with an exception set. */
int threads_available(void) {
  if (!this_thread.greeted) {
    PyObject *result = PyObject_CallNoArgs(on_new_thread);
    if (!result) return -1;
    Py_DECREF(result);
    this_thread.greeted = true;
  }
  if (!omp_parallel || pool_lost) return 1;
  if (chosen_threads) return chosen_threads;
  int threads = omp_max_threads();
  return threads < allowed_threads ? threads : allowed_threads;
}

PyObject *thread_count(PyObject *module, PyObject *unused) {
  int threads = threads_available();
  return threads < 0 ? NULL : PyLong_FromLong(threads);
}

/* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
void threads_run(void (*work)(void *), void *data, int threads) {
  omp_parallel(work, data, threads, 0);
}

int threads_own_number(void) { return omp_thread_number(); }
