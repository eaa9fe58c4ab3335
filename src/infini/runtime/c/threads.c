/* The number of threads, what each calling thread owns, and what becomes of that in a fork. */
#include "internal.h"

#include <sys/mman.h>

enum { SMALLEST_SCRATCH = 1 << 20, LARGEST_KEPT_SCRATCH = 64 << 20 };

static _Atomic int chosen, fallback = 1, allowed = 1;
static _Atomic bool is_passive, is_configured;
static int (*_Atomic greet)(void);

/* A key, since glibc ends the process if it has no memory for a library's thread-local variable. */
static pthread_key_t caller_key;

void infini_threads_configure(InfiniThreadSettings settings) {
  chosen = settings.chosen;
  fallback = settings.fallback;
  allowed = settings.allowed;
  is_passive = settings.is_passive;
  openmp_set_stack(settings.openmp_stack);
  greet = settings.greet;
  is_configured = true;
}

bool infini_threads_are_configured(void) { return is_configured; }

int threads_allowed(void) { return allowed; }

bool threads_are_passive(void) { return is_passive; }

int infini_thread_count(void) {
  Caller *caller = this_caller();
  int (*greeting)(void) = greet;
  if (greeting && caller && !caller->is_greeted) {
    caller->is_greeted = true;
    greeting();
  }
  int threads = caller && caller->fixed_threads ? caller->fixed_threads : chosen;
  if (!threads) {
    if (!(threads = openmp_thread_count())) threads = fallback;
    if (threads > allowed) threads = allowed;
  }
  return threads < INFINI_MAX_THREADS ? threads : INFINI_MAX_THREADS;
}

void infini_threads_stand_in(int count) {
  Caller *caller = this_caller();
  if (caller) caller->fixed_threads = count;
}

/* Returns NULL for lack of memory. */
Caller *this_caller(void) {
  Caller *caller = pthread_getspecific(caller_key);
  if (caller || !(caller = calloc(1, sizeof(Caller)))) return caller;
  if (pthread_setspecific(caller_key, caller) == 0) return caller;
  free(caller);
  return NULL;
}

static void free_scratch(Caller *caller) {
  if (caller->scratch) munmap(caller->scratch, caller->scratch_bytes);
  caller->scratch = NULL;
  caller->scratch_bytes = 0;
}

/* Replaces the scratch memory by at least so many page-aligned bytes, or returns NULL. */
char *caller_scratch(Caller *caller, size_t bytes) {
  free_scratch(caller);
  if (bytes < SMALLEST_SCRATCH) bytes = SMALLEST_SCRATCH;
  char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  caller->scratch_bytes = bytes;
  return caller->scratch = memory;
}

void caller_trim_scratch(Caller *caller) {
  if (caller->scratch_bytes > LARGEST_KEPT_SCRATCH) free_scratch(caller);
}

static void free_caller(void *argument) {
  Caller *caller = argument;
  cache_return_borrowed(caller);
  pool_free(&caller->pool);
  free_scratch(caller);
  free(caller);
}

/* Parent and child each start new helpers when they next need them. */
static void before_fork(void) {
  Caller *caller = pthread_getspecific(caller_key);
  if (caller) {
    pool_free(&caller->pool);
    caller->probed_threads = 0;
  }
  cache_before_fork();
  openmp_before_fork();
}

static void in_parent(void) { cache_after_fork(false); }

static void in_child(void) {
  cache_after_fork(true);
  openmp_in_child();
}

static int init_error;

static void init(void) {
  init_error = pthread_key_create(&caller_key, free_caller);
  if (!init_error) init_error = pthread_atfork(before_fork, in_parent, in_child);
}

const char *infini_init(uint64_t build) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (build != INFINI_BUILD)
    return "this process has loaded parts of two versions of InfiniOps; have it link the prefix "
           "that `infini config --prefix` prints for the Python in use";
  pthread_once(&once, init);
  return init_error ? strerror(init_error) : NULL;
}
