/* What the runtime's files share. No client includes this. */
#ifndef INFINI_INTERNAL_H
#define INFINI_INTERNAL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "processor.h"
#include "runtime.h"

enum { MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND };

/* A helper offers its core to others between tasks, sooner than the scheduler would take it in the
   middle of one. */
enum { WORK_BEFORE_YIELD = 400 * MICROSECOND };

/* A step of a running job. Each thread's own scratch memory follows the shared part. */
typedef struct {
  const InfiniPlan *plan;
  const InfiniStep *step;
  const InfiniOperand *operands;
  char *scratch;
  int64_t entropy;
} StepContext;

/* The next unclaimed task of one thread's part of a step. */
typedef struct { _Alignas(CACHE_LINE) _Atomic int64_t next; } TaskRange;

/* A leader, which is the calling thread, and the helpers that take tasks from it. See team.c. */
typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t end;
  _Atomic int64_t first; /* The open step has the tasks [first, end). */
  _Atomic int size;      /* The threads that may take part, with the leader as number 0. */
  _Atomic int32_t status;
  StepContext context;
  _Alignas(CACHE_LINE) _Atomic int64_t helped; /* The tasks that helpers have finished. */
  _Alignas(CACHE_LINE) int64_t led; /* The tasks that the leader has finished. */
  _Alignas(CACHE_LINE) _Atomic int sleepers;
  _Atomic int wake_count; /* Idle helpers sleep on this. */
  _Atomic bool is_dismissed;
  bool may_sleep;
  int64_t yielded_at; /* When the helpers last yielded, before they joined. */
  TaskRange *ranges;
} Team;

typedef struct Pool Pool;

enum { BORROWED_ENTRIES = 256 };

/* What the runtime keeps for each thread that calls it. */
typedef struct {
  char *scratch;
  size_t scratch_bytes;
  Pool *pool;
  uint64_t plans_seen; /* `plans_made` when the thread last refetched its code. */
  int fixed_threads;
  bool is_greeted;
  bool is_first; /* Of the threads to run a threaded job. */
  int probed_threads; /* So many threads could be started, which OpenMP takes for granted. */
  int64_t stalled, stalled_at, borrow_after, yielded_at; /* See openmp.c. */
  struct Entry *borrowed[BORROWED_ENTRIES];
} Caller;

/* cache.c */
void cache_return_borrowed(Caller *caller);
void cache_before_fork(void);
void cache_after_fork(bool in_child);

/* openmp.c */
int openmp_thread_count(void);
bool openmp_places(cpu_set_t *cpus);
void openmp_set_stack(size_t bytes);
bool openmp_lead(Caller *caller, int threads, void (*lead)(Team *, void *), void *data);
void openmp_before_fork(void);
void openmp_in_child(void);

/* order.c */
extern _Atomic uint64_t edition_in_force __attribute__((visibility("hidden")));
void order_before_fork(void);
void order_after_fork(void);

static inline bool follows_order(const InfiniPlan *plan) {
  return plan->edition == atomic_load_explicit(&edition_in_force, memory_order_relaxed) ||
         !plan->edition;
}

/* plan.c */
extern _Atomic uint64_t plans_made __attribute__((visibility("hidden")));

/* pool.c */
Team *pool_team(Pool **pool, int threads);
void pool_free(Pool **pool);

/* team.c */
int32_t step_run_alone(const StepContext *context, uint64_t *mode);
int32_t team_run_step(Team *team, const StepContext *context, bool is_last, uint64_t *mode);
void team_resize(Team *team, int size);
void team_help(Team *team, int thread);
void team_dismiss(Team *team);

/* threads.c */
Caller *this_caller(void);
int threads_allowed(void);
bool threads_are_passive(void);
char *caller_scratch(Caller *caller, size_t bytes);
void caller_trim_scratch(Caller *caller);

#endif
