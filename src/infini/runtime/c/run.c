/* Takes jobs through their steps, on the calling thread and with a team from the first that wants
   one. */
#include "internal.h"

#include <sys/random.h>
#include <time.h>

enum { SHORT_JOBS_PER_LOOK_AT_THE_CLOCK = 1024 };

typedef struct {
  Caller *caller;
  const InfiniJob *jobs;
  size_t count;
  int64_t deadline;
  InfiniSpan *spans;
  int threads;
  uint64_t mode;
  InfiniOutcome outcome;
} Run;

int64_t infini_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int64_t entropy(void) {
  int64_t bits;
  return getrandom(&bits, sizeof bits, 0) == sizeof bits ? bits : infini_now();
}

static inline int32_t run_job(Run *run, const InfiniJob *job, Team *team) {
  const InfiniPlan *plan = job->plan;
  size_t threads = team && plan->is_threaded ? (size_t)run->threads : 1;
  size_t bytes = plan->shared_scratch + threads * plan->thread_scratch;
  StepContext context = {plan, NULL, job->operands, run->caller->scratch, 0};
  if (plan->needs_entropy) context.entropy = entropy();
  if (bytes > run->caller->scratch_bytes &&
      !(context.scratch = caller_scratch(run->caller, bytes))) {
    run->outcome.scratch_bytes = bytes;
    return INFINI_NO_MEMORY;
  }
  int32_t status = 0;
  for (size_t i = 0; i < plan->step_count && !status; i++) {
    context.step = &plan->steps[i];
    bool is_last = i + 1 == plan->step_count && job + 1 == run->jobs + run->count;
    status = team && context.step->flags & INFINI_THREADED
                 ? team_run_step(team, &context, is_last, &run->mode)
                 : step_run_alone(&context, &run->mode);
  }
  if (plan->is_long) drain_streaming_stores();
  return status;
}

static inline bool is_out_of_time(const Run *run, const InfiniJob *last) {
  size_t finished = run->outcome.finished;
  return (last->plan->is_long || finished % SHORT_JOBS_PER_LOOK_AT_THE_CLOCK == 0) &&
         infini_now() >= run->deadline;
}

/* Returns true if it has stopped before a job that wants the team which it lacks. */
static inline bool run_jobs(Run *run, Team *team) {
  InfiniOutcome *outcome = &run->outcome;
  while (outcome->finished < run->count) {
    const InfiniJob *job = &run->jobs[outcome->finished];
    if (job->plan->is_threaded && !run->threads) return true;
    InfiniSpan *span = run->spans ? &run->spans[outcome->finished] : NULL;
    if (span) span->start = infini_now();
    if ((outcome->status = run_job(run, job, team))) break;
    if (span) span->end = infini_now();
    if (++outcome->finished < run->count && is_out_of_time(run, job)) break;
  }
  return false;
}

static void lead(Team *team, void *run) { run_jobs(run, team); }

static void run_with_team(Run *run) {
  static _Atomic bool has_first;
  Caller *caller = run->caller;
  if ((run->threads = infini_thread_count()) == 1) {
    lead(NULL, run);
    return;
  }
  /* The first caller starts its pool even if OpenMP serves it, so that none of its later calls
     starts a thread. To do so for every caller would double a server's threads. */
  if (!has_first) caller->is_first = !atomic_exchange(&has_first, true);
  if (caller->is_first) pool_team(&caller->pool, run->threads);
  if (openmp_lead(caller, run->threads, lead, run)) return;
  Team *team = pool_team(&caller->pool, run->threads);
  run->threads = team ? team->size : 1;
  lead(team, run);
}

/* Any plan that is new to this thread may have kernels that another has just written. */
static inline void catch_up_with_code(Caller *caller) {
  if (!FETCHES_STALE_CODE) return;
  uint64_t count = atomic_load_explicit(&plans_made, memory_order_relaxed);
  if (caller->plans_seen == count) return;
  caller->plans_seen = count;
  refetch_code();
}

InfiniOutcome infini_run(const InfiniJob *jobs, size_t count, int64_t patience, InfiniSpan *spans) {
  uint64_t callers_mode = get_mode();
  Run run = {this_caller(), jobs, count, INT64_MAX, spans, 0, callers_mode, {0, 0, 0}};
  if (!run.caller) return (InfiniOutcome){0, INFINI_NO_MEMORY, sizeof(Caller)};
  catch_up_with_code(run.caller);
  if (count > 1 && __builtin_add_overflow(infini_now(), patience, &run.deadline))
    run.deadline = INT64_MAX;
  if (run_jobs(&run, NULL)) run_with_team(&run);
  if (run.mode != callers_mode) set_mode(callers_mode);
  caller_trim_scratch(run.caller);
  return (InfiniOutcome){run.outcome.finished, run.outcome.status, run.outcome.scratch_bytes};
}
