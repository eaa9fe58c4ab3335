/* Shows calls to our profiler and to torch's. */
#include "launcher.h"

PyObject *profiler; /* NULL, or the function that profiler.py has set. */
static PyObject *torch_flags, *flag_name, *open_range;

PyObject *set_profiler(PyObject *module, PyObject *function) {
  Py_XSETREF(profiler, function == Py_None ? NULL : Py_NewRef(function));
  Py_RETURN_NONE;
}

int profiler_report(const InfiniJob *jobs, size_t count, const InfiniSpan *spans) {
  PyObject *function = Py_XNewRef(profiler); /* Another thread may end the profile. */
  int status = 0;
  for (size_t i = 0; function && status == 0 && i < count; i++) {
    PyObject *summary = objects_of(jobs[i].plan)->summary;
    if (summary)
      status = status_of(PyObject_CallFunction(function, "ONLL", summary, job_operands(&jobs[i]),
                                               (long long)spans[i].start, (long long)spans[i].end));
  }
  Py_XDECREF(function);
  return status;
}

PyObject *watch_torch_profiler(PyObject *module, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "O!UO", &PyDict_Type, &torch_flags, &flag_name, &open_range))
    return NULL;
  Py_INCREF(arguments);
  Py_INCREF(flag_name);
  PyUnicode_InternInPlace(&flag_name);
  Py_RETURN_NONE;
}

/* Every call asks this. Going back to the flag's place takes a third of the time of a lookup. */
bool torch_is_profiling(void) {
  static Py_ssize_t place;
  if (!open_range) return false;
  PyObject *name, *value;
  Py_ssize_t next = place;
  if (PyDict_Next(torch_flags, &next, &name, &value) && name == flag_name) return value == Py_True;
  for (place = next = 0; PyDict_Next(torch_flags, &next, &name, &value); place = next)
    if (name == flag_name) return value == Py_True;
  open_range = NULL; /* This torch has no such flag. */
  return false;
}

/* Returns a context manager that has been entered. */
PyObject *torch_range_open(const InfiniJob *job) {
  return PyObject_CallFunction(open_range, "ON", objects_of(job->plan)->name, job_operands(job));
}

/* Consumes `range`. An exception that the call has raised stays raised. */
int torch_range_close(PyObject *range) {
  SavedError error = error_save();
  int status = status_of(PyObject_CallMethod(range, "__exit__", "OOO", Py_None, Py_None, Py_None));
  Py_DECREF(range);
  return error_restore(error, status);
}
