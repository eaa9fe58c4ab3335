/* The runtime's own threads. Each calling thread has a pool, which inherits its affinity. */
#include "internal.h"

enum { STACK_BYTES = 512 << 10 }; /* Kernels keep their arrays in scratch memory. */

typedef struct {
  pthread_t thread;
  Team *team;
  int number;
} Helper;

struct Pool {
  Team team;
  int helper_count;
  Helper helpers[INFINI_MAX_THREADS - 1];
  TaskRange ranges[INFINI_MAX_THREADS];
};

static void *help(void *argument) {
  Helper *helper = argument;
  team_help(helper->team, helper->number);
  return NULL;
}

/* Those that an instruction raises stay open. */
void infini_block_signals(sigset_t *before) {
  sigset_t blocked;
  sigfillset(&blocked);
  const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, before);
}

/* Stops at the first that the system refuses. */
static void start_helpers(Pool *pool, int count) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  cpu_set_t cpus;
  bool is_bound = openmp_places(&cpus);
  sigset_t signals;
  infini_block_signals(&signals);
  for (; pool->helper_count < count; pool->helper_count++) {
    Helper *helper = &pool->helpers[pool->helper_count];
    *helper = (Helper){.team = &pool->team, .number = pool->helper_count + 1};
    atomic_init(&pool->ranges[helper->number].next, 0);
    if (pthread_create(&helper->thread, &attributes, help, helper)) break;
    pthread_setname_np(helper->thread, "infini");
    if (is_bound) pthread_setaffinity_np(helper->thread, sizeof cpus, &cpus);
  }
  pthread_sigmask(SIG_SETMASK, &signals, NULL);
  pthread_attr_destroy(&attributes);
}

/* Returns a team of `threads`, or of as many as can be had, or NULL if that is only one. */
Team *pool_team(Pool **place, int threads) {
  Pool *pool = *place;
  if (!pool) {
    if (!(pool = *place = aligned_alloc(CACHE_LINE, sizeof(Pool)))) return NULL;
    pool->team = (Team){.size = 1, .may_sleep = true, .ranges = pool->ranges};
    pool->helper_count = 0;
    atomic_init(&pool->ranges[0].next, 0);
  }
  if (pool->helper_count < threads - 1) start_helpers(pool, threads - 1);
  if (pool->helper_count < threads - 1) threads = pool->helper_count + 1;
  if (pool->team.size != threads) team_resize(&pool->team, threads);
  return threads > 1 ? &pool->team : NULL;
}

void pool_free(Pool **place) {
  Pool *pool = *place;
  if (!pool) return;
  team_dismiss(&pool->team);
  for (int i = 0; i < pool->helper_count; i++) pthread_join(pool->helpers[i].thread, NULL);
  free(pool);
  *place = NULL;
}
