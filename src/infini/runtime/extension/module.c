/* The module `_launcher`. Its stub says what each function takes. */
#include "launcher.h"

static PyMethodDef functions[] = {
    {"adapter_arguments", (PyCFunction)(void (*)(void))adapter_arguments, METH_FASTCALL},
    {"adopt_plugin", adopt_plugin, METH_VARARGS},
    {"adopt_torch", adopt_torch, METH_VARARGS},
    {"c_arguments", (PyCFunction)(void (*)(void))c_arguments, METH_FASTCALL},
    {"clear_plans", clear_plans, METH_VARARGS},
    {"configure_threads", configure_threads, METH_VARARGS},
    {"current_recording", current_recording, METH_NOARGS},
    {"find_openmp", find_openmp, METH_NOARGS},
    {"openmp_is_lost", openmp_is_lost, METH_NOARGS},
    {"order_edition", order_edition, METH_NOARGS},
    {"plan_functions", plan_functions, METH_O},
    {"publish_order", publish_order, METH_VARARGS},
    {"read_capsule", read_capsule, METH_O},
    {"run_calls", run_calls, METH_O},
    {"set_greeter", set_greeter, METH_O},
    {"set_hooks", set_hooks, METH_VARARGS},
    {"set_profiler", set_profiler, METH_O},
    {"share_plan", share_plan, METH_VARARGS},
    {"take_plan", take_plan, METH_O},
    {"thread_count", thread_count, METH_NOARGS},
    {"watch_torch", watch_torch, METH_VARARGS},
    {"watch_torch_profiler", watch_torch_profiler, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "infini.runtime._launcher", NULL, -1,
                                 functions};

PyMODINIT_FUNC PyInit__launcher(void) {
  if (arguments_init() < 0 || providers_init() < 0 || threads_init() < 0) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module && (PyModule_AddType(module, &OperatorType) < 0 ||
                 PyModule_AddType(module, &RecordingType) < 0 ||
                 PyModule_AddIntConstant(module, "BUILD", INFINI_BUILD) < 0 ||
                 PyModule_AddIntConstant(module, "CACHED_PLANS", INFINI_CACHED_PLANS) < 0 ||
                 PyModule_AddIntConstant(module, "MAX_THREADS", INFINI_MAX_THREADS) < 0))
    Py_CLEAR(module);
  return module;
}
