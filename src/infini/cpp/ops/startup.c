/* Starts Python in a process that has none, and leaves the program's own settings alone. */
#include <Python.h>
#include <dlfcn.h>
#include <errno.h>
#include <sys/wait.h>

#include "internal.h"

#define VERSION Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION)
#define FUNCTIONS(X)                                                                             \
  X(Py_DecRef) X(Py_GetVersion) X(Py_InitializeFromConfig) X(Py_IsInitialized)                   \
  X(Py_PreInitialize) X(PyConfig_Clear) X(PyConfig_InitIsolatedConfig)                           \
  X(PyConfig_SetBytesString) X(PyEval_SaveThread) X(PyPreConfig_InitIsolatedConfig)              \
  X(PyRun_SimpleStringFlags) X(PyStatus_Exception) X(PySys_SetObject) X(PyUnicode_DecodeFSDefault)

#define DECLARE(name) __typeof__(&name) name;
typedef struct { FUNCTIONS(DECLARE) } Api;

/* Only the interpreter knows its library: one of the same name may belong to another build. conda
   has a library that its configuration does not mention. */
static const char LOCATE[] =
    "import os, sys, sysconfig\n"
    "version = '%d.%d' % sys.version_info[:2]\n"
    "name = f'libpython{version}{sys.abiflags}.so.1.0'\n"
    "folders = sysconfig.get_config_var('LIBDIR'), f'{sys.base_prefix}/lib'\n"
    "paths = [path for folder in folders if os.path.exists(path := f'{folder}/{name}')]\n"
    "os.write(3, os.fsencode('\\0'.join([version, sys.executable, *paths[:1]])))\n";

/* The first import of `signal` takes SIGINT, unless the program has a handler for it. A folder that
   was installed with `--target` goes where PYTHONPATH would put it. */
static const char SETTLE[] =
    "import _signal, sys\n"
    "if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:\n"
    "    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)\n"
    "if sys._infini_parent and sys._infini_parent not in sys.path:\n"
    "    sys.path.insert(0, sys._infini_parent)\n";

/* LeakSanitizer does not look into the memory that Python maps for its objects, and would report
   all that they point to. */
extern void __lsan_disable(void) __attribute__((weak));

static char failure[4 * PATH_MAX];
#define FAILURE(...) (snprintf(failure, sizeof failure, __VA_ARGS__), failure)
#define ADVICE "; INFINI_OPS_PYTHON names the Python to use"

static const char *initialize(const Api *api, const char *executable) {
  PyPreConfig first;
  api->PyPreConfig_InitIsolatedConfig(&first);
  first.utf8_mode = 1;
  if (__lsan_disable) first.allocator = PYMEM_ALLOCATOR_MALLOC;
  PyConfig config;
  api->PyConfig_InitIsolatedConfig(&config);
  /* Packages are found as that Python would find them. */
  config.isolated = config.buffered_stdio = 0;
  config.use_environment = config.user_site_directory = 1;
  PyStatus status = api->Py_PreInitialize(&first);
  if (!api->PyStatus_Exception(status))
    status = api->PyConfig_SetBytesString(&config, &config.program_name, executable);
  if (!api->PyStatus_Exception(status)) status = api->Py_InitializeFromConfig(&config);
  api->PyConfig_Clear(&config);
  if (api->PyStatus_Exception(status))
    return FAILURE("%s failed to start: %s", executable, status.err_msg ?: "it has exited");
  PyObject *parent = api->PyUnicode_DecodeFSDefault(package_parent());
  bool is_settled = parent && !api->PySys_SetObject("_infini_parent", parent) &&
                    !api->PyRun_SimpleStringFlags(SETTLE, NULL);
  api->Py_DecRef(parent);
  api->PyEval_SaveThread();
  return is_settled ? NULL : FAILURE("%s failed to start", executable);
}

/* Returns NULL, or why it failed. No other thread is in here, and the GIL is left free. */
const char *python_start(_Atomic bool *is_ours) {
  char asked[PATH_MAX], told[3 * PATH_MAX] = "";
  python_executable(asked);
  pid_t child;
  int channel = python_spawn(asked, "-IS", LOCATE, NULL, -1, &child);
  if (channel < 0) return FAILURE("cannot run %s: %s" ADVICE, asked, strerror(errno));
  read_fully(channel, told, sizeof told - 3);
  close(channel);
  TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
  const char *executable = told + strlen(told) + 1, *library = executable + strlen(executable) + 1;
  if (strcmp(told, VERSION))
    return FAILURE("%s is not Python " VERSION ", for which InfiniOps was built" ADVICE, asked);
  if (!*library)
    return FAILURE(
        "%s has no shared library, libpython" VERSION ".so.1.0, which a program needs to start it. "
        "Install that (apt's package is libpython" VERSION ", and conda-forge's libpython=" VERSION
        "), or install InfiniOps in a Python that was built with --enable-shared", executable);

  /* Extension modules look for Python's functions among the global ones. */
  if (!dlopen(library, RTLD_NOW | RTLD_GLOBAL)) return FAILURE("cannot load %s", dlerror());
  Api api;
#define LOOK_UP(name) \
  if (!(api.name = dlsym(RTLD_DEFAULT, #name))) return FAILURE("%s lacks " #name, library);
  FUNCTIONS(LOOK_UP)
  if (strncmp(api.Py_GetVersion(), VERSION ".", sizeof VERSION))
    return FAILURE("the program is linked with Python %.7s, and InfiniOps was built for " VERSION,
                   api.Py_GetVersion());
  if (api.Py_IsInitialized()) return NULL; /* The program had loaded it with RTLD_LOCAL. */
  *is_ours = true;
  return initialize(&api, executable);
}
