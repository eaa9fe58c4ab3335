/* Borrows the threads of the OpenMP library that another, such as torch, has loaded.

   They spin for milliseconds after each of torch's operators, so a second pool would have to
   fight them for the cores. But a parallel region cannot end until every thread has turned up.
   Where that wait costs too much, as beside a busy process, the runtime's own pool takes over. */
#include "internal.h"

#include <dlfcn.h>

enum { OMP_PAUSE_SOFT = 1 };

/* Time lost at the ends of regions is forgiven at a rate of one part in FORGIVENESS. When what is
   left passes MOST_STALLED, the own pool serves for PENALTY times as long. */
enum { FORGIVENESS = 8, MOST_STALLED = 8 * MILLISECOND, PENALTY = 32 };
enum { SHORTEST_STALL = 50 * MICROSECOND, LONGEST_STALL = 100 * MILLISECOND };

typedef struct {
  void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
  int (*max_threads)(void), (*thread_number)(void), (*in_parallel)(void), (*pause)(int);
  int (*binding)(void), (*place_count)(void), (*place_size)(int);
  void (*place_cpus)(int, int *);
} OpenMp;

static OpenMp functions;
static const OpenMp *_Atomic openmp; /* NULL until `functions` is filled. */
static atomic_flag is_filling = ATOMIC_FLAG_INIT;
static _Atomic bool is_lost;
static _Atomic size_t stack_bytes;
static bool was_paused;

/* torch puts its library's symbols in the global scope, whatever the file is called. */
static void find(void) {
  void *library = RTLD_DEFAULT;
  if (!dlsym(library, "GOMP_parallel") &&
      !(library = dlopen("libgomp.so.1", RTLD_NOW | RTLD_NOLOAD)))
    return;
  OpenMp found = {
      dlsym(library, "GOMP_parallel"),          dlsym(library, "omp_get_max_threads"),
      dlsym(library, "omp_get_thread_num"),     dlsym(library, "omp_in_parallel"),
      dlsym(library, "omp_pause_resource_all"), dlsym(library, "omp_get_proc_bind"),
      dlsym(library, "omp_get_num_places"),     dlsym(library, "omp_get_place_num_procs"),
      dlsym(library, "omp_get_place_proc_ids"),
  };
  if (!found.parallel || !found.max_threads || !found.thread_number || !found.in_parallel) return;
  if (atomic_flag_test_and_set(&is_filling)) return;
  functions = found;
  openmp = &functions;
}

/* Returns false unless OpenMP binds its threads. */
bool openmp_places(cpu_set_t *cpus) {
  const OpenMp *omp = openmp;
  if (!omp || !omp->place_cpus || !omp->binding()) return false;
  CPU_ZERO(cpus);
  for (int place = 0; place < omp->place_count(); place++) {
    int size = omp->place_size(place), numbers[size > 0 ? size : 1];
    omp->place_cpus(place, numbers);
    for (int i = 0; i < size; i++) CPU_SET(numbers[i], cpus);
  }
  return CPU_COUNT(cpus) > 0;
}

int infini_find_openmp(void) {
  if (!openmp) find();
  cpu_set_t cpus;
  return openmp_places(&cpus) ? CPU_COUNT(&cpus) : 0;
}

/* Returns 0 without OpenMP. In a parallel region the program's own threads fill the cores. */
int openmp_thread_count(void) {
  const OpenMp *omp = openmp;
  return !omp ? 0 : omp->in_parallel() ? 1 : omp->max_threads();
}

void openmp_set_stack(size_t bytes) { stack_bytes = bytes; }

void infini_openmp_is_lost(void) { is_lost = true; }

/* A child would wait for ever on its parent's threads, in torch's operators as in ours, so they are
   released before a fork. */
void openmp_before_fork(void) {
  if (!openmp) find();
  const OpenMp *omp = openmp;
  was_paused = !is_lost && (!omp || (omp->pause && omp->pause(OMP_PAUSE_SOFT) == 0));
}

void openmp_in_child(void) { is_lost = !was_paused; }

static void *do_nothing(void *unused) { return unused; }

/* libgomp ends the process if it cannot start a thread. */
static bool can_start(int count) {
  pthread_t threads[count];
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return false;
  if (stack_bytes) pthread_attr_setstacksize(&attributes, stack_bytes);
  int started = 0;
  while (started < count && !pthread_create(&threads[started], &attributes, do_nothing, NULL))
    started++;
  pthread_attr_destroy(&attributes);
  for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
  return started == count;
}

typedef struct {
  Team team;
  void (*lead)(Team *, void *);
  void *data;
  int64_t led; /* Nanoseconds. */
} Region;

static void take_part(void *argument) {
  Region *region = argument;
  int thread = functions.thread_number();
  if (thread) {
    team_help(&region->team, thread);
    return;
  }
  int64_t start = infini_now();
  region->lead(&region->team, region->data);
  team_dismiss(&region->team);
  region->led = infini_now() - start;
}

static void count_stall(Caller *caller, int64_t stall, int64_t now) {
  if (stall < SHORTEST_STALL) return;
  int64_t left = caller->stalled - (now - stall - caller->stalled_at) / FORGIVENESS;
  caller->stalled = (left > 0 ? left : 0) + (stall < LONGEST_STALL ? stall : LONGEST_STALL);
  caller->stalled_at = now;
  if (caller->stalled <= MOST_STALLED) return;
  caller->borrow_after = caller->stalled_at = now + PENALTY * caller->stalled;
  caller->stalled = MOST_STALLED / 2;
}

/* Calls `lead(team, data)` with a team of OpenMP's threads, or returns false. The team has to be
   the whole pool, since libgomp ends the threads that a smaller one leaves out. */
bool openmp_lead(Caller *caller, int threads, void (*lead)(Team *, void *), void *data) {
  const OpenMp *omp = openmp;
  if (!omp || is_lost || threads_are_passive() || threads != omp->max_threads() ||
      threads > threads_allowed() || omp->in_parallel())
    return false;
  int64_t start = infini_now();
  if (start < caller->borrow_after) return false;
  if (caller->probed_threads != threads && !can_start(threads - 1)) {
    count_stall(caller, LONGEST_STALL, start);
    return false;
  }
  caller->probed_threads = threads;
  TaskRange ranges[threads];
  for (int i = 0; i < threads; i++) atomic_init(&ranges[i].next, 0);
  Region region = {
      {.size = threads, .yielded_at = caller->yielded_at, .ranges = ranges}, lead, data, 0};
  if (start - caller->yielded_at > WORK_BEFORE_YIELD) caller->yielded_at = start;
  omp->parallel(take_part, &region, threads, 0);
  int64_t now = infini_now();
  count_stall(caller, now - start - region.led, now);
  return true;
}
