/* Shares the steps of one or more calls among threads, which stay together until the last. */
#include "launcher.h"

#include <sched.h>
#include <stdatomic.h>

enum { MAX_SHARES = 256, CACHE_LINE = 64, SPINS_BEFORE_YIELD = 2000 };

/* Every thread computes in one known floating-point mode, whatever its owner has set. */
#if defined(__x86_64__)
enum { DEFAULT_MODE = 0x1F80, FLUSH_MODE = DEFAULT_MODE | 0x8040, STATUS_BITS = 0x3F };
static inline uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static inline void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
enum { DEFAULT_MODE = 0, FLUSH_MODE = 1 << 24, STATUS_BITS = 0 };
static inline uint64_t get_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline void relax(void) { __asm__ volatile("yield"); }
#else
#error "InfiniOps runs on x86-64 and AArch64."
#endif

/* Tasks are numbered on through all steps, so no counter is ever reset. */
typedef struct { _Alignas(CACHE_LINE) _Atomic int64_t claimed; } Share;

typedef struct {
  const Job *jobs;
  size_t job_count;
  char *scratch;
  Share *shares; /* NULL for a thread that works alone. */
  int share_count;
  _Alignas(CACHE_LINE) _Atomic int64_t finished;
  _Atomic int32_t status;
  _Atomic size_t failed_job;
} Team;

/* A step as one thread runs it. */
typedef struct {
  const Step *step;
  int64_t first_task;
  char *scratch;
  int64_t words[MAX_STEP_WORDS];
} Turn;

static void fill_words(Turn *turn, const Job *job, char *shared_scratch) {
  const Step *step = turn->step;
  memcpy(turn->words, step->words, step->word_count * sizeof(int64_t));
  for (const Patch *patch = step->patches; patch < step->patches + step->patch_count; patch++) {
    int64_t value;
    switch (patch->source) {
      case TENSOR_ADDRESS: value = (int64_t)job->operands[patch->operand].address; break;
      case WHOLE_NUMBER: value = job->operands[patch->operand].whole; break;
      case REAL_NUMBER: memcpy(&value, &job->operands[patch->operand].real, 8); break;
      case SHARED_SCRATCH: value = (int64_t)(uintptr_t)shared_scratch; break;
      default: value = job->entropy;
    }
    turn->words[patch->word] += value;
  }
}

/* Until so many tasks are finished. False if a kernel has failed instead. */
static bool wait_for(Team *team, int64_t tasks) {
  for (int spins = 0; atomic_load_explicit(&team->finished, memory_order_acquire) < tasks;) {
    if (atomic_load_explicit(&team->status, memory_order_relaxed)) return false;
    if (spins == SPINS_BEFORE_YIELD) sched_yield(); /* The awaited thread may need this core. */
    else spins++, relax();
  }
  return true;
}

static int32_t run_alone(const Turn *turn, int64_t *count) {
  int32_t status = 0;
  while (!status && *count < turn->step->tasks)
    status = turn->step->kernel(turn->words, (*count)++, turn->scratch);
  return status;
}

/* A thread starts on its own run of tasks, whose data its cache may still hold, and then takes
   what is left of the others'. So all get done however few threads OpenMP really starts. */
static int32_t run_shares(const Team *team, const Turn *turn, int thread, int64_t *count) {
  int64_t tasks = turn->step->tasks, first = turn->first_task;
  for (int i = 0, shares = team->share_count; i < shares; i++) {
    int number = (thread + i) % shares;
    int64_t begin = first + tasks * number / shares, end = first + tasks * (number + 1) / shares;
    _Atomic int64_t *claimed = &team->shares[number].claimed;
    int64_t seen = atomic_load_explicit(claimed, memory_order_relaxed), task;
    while ((task = seen > begin ? seen : begin) < end) {
      if (!atomic_compare_exchange_weak(claimed, &seen, task + 1)) continue;
      int32_t status = turn->step->kernel(turn->words, task - first, turn->scratch);
      if (status) return status;
      ++*count;
      seen = task + 1;
    }
  }
  return 0;
}

static void run_jobs(Team *team, int thread, uint64_t *mode) {
  Turn turn;
  turn.first_task = 0;
  for (const Job *job = team->jobs; job < team->jobs + team->job_count; job++) {
    const Plan *plan = job->plan;
    turn.scratch = team->scratch + plan->shared_scratch + thread * plan->thread_scratch;
    for (const Step *step = plan->steps; step < plan->steps + plan->step_count;
         turn.first_task += step++->tasks) {
      bool is_shared = team->shares && step->flags & THREADED;
      if (!is_shared && thread) continue;
      turn.step = step;
      fill_words(&turn, job, team->scratch);
      uint64_t wanted = step->flags & FLUSH_DENORMALS ? FLUSH_MODE : DEFAULT_MODE;
      if ((*mode & ~(uint64_t)STATUS_BITS) != wanted) set_mode(*mode = wanted | (*mode & STATUS_BITS));
      if (team->shares && !wait_for(team, turn.first_task)) return;
      int64_t count = 0;
      int32_t status = is_shared ? run_shares(team, &turn, thread, &count) : run_alone(&turn, &count);
      if (status) {
        team->failed_job = job - team->jobs;
        team->status = status;
        return;
      }
      if (team->shares && count) team->finished += count;
    }
  }
}

static void work(Team *team, int thread) {
  uint64_t old_mode = get_mode(), mode = old_mode;
  run_jobs(team, thread, &mode);
  if (mode != old_mode) set_mode(old_mode);
}

static void work_in_team(void *team) { work(team, threads_own_number()); }

/* Returns 0, or the status of the first kernel that fails, and then its job in `failed_job`. */
int32_t team_run(const Job *jobs, size_t count, int threads, char *scratch, size_t *failed_job) {
  Team team = {.jobs = jobs, .job_count = count, .scratch = scratch};
  if (threads > 1) {
    team.share_count = threads < MAX_SHARES ? threads : MAX_SHARES;
    Share shares[team.share_count];
    for (int i = 0; i < team.share_count; i++) atomic_init(&shares[i].claimed, 0);
    team.shares = shares;
    threads_run(work_in_team, &team, threads);
  } else {
    work(&team, 0);
  }
  *failed_job = team.failed_job;
  return team.status;
}
