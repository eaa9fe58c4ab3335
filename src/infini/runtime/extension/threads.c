/* Passes the settings of threads.py to the runtime. */
#include "launcher.h"

#include <pthread.h>

static PyObject *greeter;
static uintptr_t greeter_number;
static pthread_key_t greeted_by; /* The number of the last greeter that this thread has called. */

int threads_init(void) {
  int error = pthread_key_create(&greeted_by, NULL);
  const char *failure = error ? strerror(error) : infini_init(INFINI_BUILD);
  if (!failure) return 0;
  PyErr_SetString(PyExc_ImportError, failure);
  return -1;
}

PyObject *set_greeter(PyObject *module, PyObject *function) {
  greeter_number++;
  Py_XSETREF(greeter, Py_NewRef(function));
  Py_RETURN_NONE;
}

/* Lets Python settle the count before this thread's first threaded work. */
int threads_greet(void) {
  uintptr_t number = greeter_number;
  if ((uintptr_t)pthread_getspecific(greeted_by) == number) return 0;
  PyObject *function = Py_NewRef(greeter);
  int status = status_of(PyObject_CallNoArgs(function));
  Py_DECREF(function);
  if (status == 0) pthread_setspecific(greeted_by, (void *)number);
  return status;
}

PyObject *configure_threads(PyObject *module, PyObject *arguments) {
  int chosen, fallback, allowed, is_passive;
  unsigned long long stack, greet;
  if (!PyArg_ParseTuple(arguments, "iiipKK", &chosen, &fallback, &allowed, &is_passive, &stack,
                        &greet))
    return NULL;
  infini_threads_configure(
      (InfiniThreadSettings){chosen, fallback, allowed, is_passive, stack, (int (*)(void))greet});
  Py_RETURN_NONE;
}

PyObject *find_openmp(PyObject *module, PyObject *unused) {
  return PyLong_FromLong(infini_find_openmp());
}

PyObject *openmp_is_lost(PyObject *module, PyObject *unused) {
  infini_openmp_is_lost();
  Py_RETURN_NONE;
}

PyObject *thread_count(PyObject *module, PyObject *unused) {
  return threads_greet() < 0 ? NULL : PyLong_FromLong(infini_thread_count());
}
