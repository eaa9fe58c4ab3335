/* Runs a step's tasks on the process's OpenMP pool, and owns scratch memory. */
#include "launcher.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { MAX_SHARES = 256, CACHE_LINE = 64, OMP_PAUSE_SOFT = 1 };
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

/* A child would wait for ever on the parent's pool, so the pool is released before a fork. */
static void before_fork(void) { pool_released = !pool_lost && omp_pause && !omp_pause(OMP_PAUSE_SOFT); }
static void in_child(void) { pool_lost = !pool_released; }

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

/* Every thread computes in one known floating-point mode, whatever its owner has set. */
#if defined(__x86_64__)
enum { DEFAULT_MODE = 0x1F80, FLUSH_MODE = DEFAULT_MODE | 0x8040, STATUS_BITS = 0x3F };
static inline uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { DEFAULT_MODE = 0, FLUSH_MODE = 1 << 24, STATUS_BITS = 0 };
static inline uint64_t get_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "InfiniOps runs on x86-64 and AArch64."
#endif

typedef struct { _Alignas(CACHE_LINE) _Atomic int64_t next; int64_t end; } Share;

typedef struct {
  const Step *step;
  const int64_t *words;
  char *scratch;
  size_t scratch_stride;
  Share *shares;
  int share_count;
  _Atomic int32_t status;
} Job;

/* A thread starts on its own run of tasks, whose data its cache may still hold, and then takes
   what is left of the others'. So all get done however few threads OpenMP really starts. */
static void work(Job *job, int thread) {
  uint64_t old_mode = get_mode();
  uint64_t mode = job->step->flags & FLUSH_DENORMALS ? FLUSH_MODE : DEFAULT_MODE;
  bool switched = (old_mode & ~(uint64_t)STATUS_BITS) != mode;
  if (switched) set_mode(mode | (old_mode & STATUS_BITS));
  Kernel kernel = job->step->kernel;
  char *scratch = job->scratch + thread * job->scratch_stride;
  int32_t status = 0;
  if (!job->shares)
    for (int64_t task = 0; !status && task < job->step->tasks; task++)
      status = kernel(job->words, task, scratch);
  for (int i = 0; i < job->share_count; i++) {
    Share *share = &job->shares[(thread + i) % job->share_count];
    while (!status && atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
      int64_t task = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
      if (task < share->end) status = kernel(job->words, task, scratch);
    }
  }
  if (status) atomic_store(&job->status, status);
  if (switched) set_mode(old_mode);
}

static void work_in_team(void *job) { work(job, omp_thread_number()); }

static void run_in_team(Job *job, int threads) {
  int count = job->share_count = threads < MAX_SHARES ? threads : MAX_SHARES;
  Share shares[count];
  for (int i = 0; i < count; i++) {
    atomic_init(&shares[i].next, job->step->tasks * i / count);
    shares[i].end = job->step->tasks * (i + 1) / count;
  }
  job->shares = shares;
  /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
  omp_parallel(work_in_team, job, threads, 0);
}

int32_t threads_run(const Step *step, const int64_t *words, int threads, char *scratch,
                    size_t scratch_stride) {
  Job job = {step, words, scratch, scratch_stride, NULL, 0, 0};
  if (threads > 1) run_in_team(&job, threads);
  else work(&job, 0);
  return atomic_load_explicit(&job.status, memory_order_relaxed);
}
