/* Shares a step's tasks among a leader and whichever of its helpers turn up.

   The leader waits for tasks, never for threads: a helper that is asleep or has lost its core
   holds nothing up unless it holds a task. Tasks are numbered on through all the steps of a team's
   life, so no counter is reset, and a helper that returns late fails to claim one of an old step.
   A helper reads the step's context only while it holds a task, which keeps the step open.

   Two edges order all plain memory, the tensors included. The leader releases `end`, which a helper
   acquires before it claims a task. A helper releases `helped`, which the leader acquires before it
   opens another step or returns. An access that names no order is sequentially consistent. */
#include "internal.h"

#include <limits.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 }; /* musl has no header for these. */

enum {
  SPINS_PER_LOOK_AT_THE_CLOCK = 32,
  TASKS_PER_LOOK_AT_THE_CLOCK = 4,
  IDLE_BEFORE_YIELD = 20 * MICROSECOND,
  /* Waking a thread takes tens of microseconds, so one stays awake between the calls of a model. */
  IDLE_BEFORE_SLEEP = 2 * MILLISECOND,
  WAIT_BEFORE_YIELD = 100 * MICROSECOND,
};

/* The tasks of a step, as one thread saw them. */
typedef struct { int64_t first, end; int size; } Tasks;

typedef struct {
  int number;
  uint64_t *mode;
  int64_t yielded_at; /* Unused by the leader. */
} Member;

/* A step with the words of one call, ready for one thread to run. */
typedef struct {
  InfiniKernel kernel;
  char *scratch;
  int64_t words[INFINI_MAX_STEP_WORDS];
} Launch;

static inline void prepare(Launch *launch, const StepContext *context, int thread, uint64_t *mode) {
  const InfiniStep *step = context->step;
  const InfiniPlan *plan = context->plan;
  const InfiniOperand *operands = context->operands;
  launch->kernel = step->kernel;
  launch->scratch = (char *)((uintptr_t)context->scratch + plan->shared_scratch +
                             thread * plan->thread_scratch);
  memcpy(launch->words, step->words, step->word_count * sizeof(int64_t));
  for (const InfiniPatch *patch = step->patches; patch < step->patches + step->patch_count;
       patch++) {
    uint64_t value;
    switch (patch->source) {
      case INFINI_TENSOR_ADDRESS: value = operands[patch->operand].address; break;
      case INFINI_WHOLE_NUMBER: value = operands[patch->operand].whole; break;
      case INFINI_REAL_NUMBER: memcpy(&value, &operands[patch->operand].real, 8); break;
      case INFINI_SHARED_SCRATCH: value = (uintptr_t)context->scratch; break;
      default: value = context->entropy;
    }
    launch->words[patch->word] = step->words[patch->word] + value;
  }
  uint64_t wanted = step->flags & INFINI_FLUSH_DENORMALS ? FLUSH_MODE : DEFAULT_MODE;
  if ((*mode & ~(uint64_t)STATUS_BITS) != wanted) set_mode(*mode = wanted | (*mode & STATUS_BITS));
}

int32_t step_run_alone(const StepContext *context, uint64_t *mode) {
  Launch launch;
  prepare(&launch, context, 0, mode);
  int32_t status = 0;
  for (int64_t task = 0, tasks = context->step->tasks; task < tasks && !status; task++)
    status = launch.kernel(launch.words, task, launch.scratch);
  return status;
}

static void futex(_Atomic int *word, int operation, int value) {
  syscall(SYS_futex, word, operation, value, NULL, NULL, 0);
}

static void yield(Member *helper) {
  sched_yield();
  helper->yielded_at = infini_now();
}

static void report(Team *team, const Member *member, int64_t *count) {
  if (!member->number) team->led += *count;
  else if (*count) atomic_fetch_add_explicit(&team->helped, *count, memory_order_release);
  *count = 0;
}

static bool is_due_to_yield(const Member *helper) {
  return infini_now() - helper->yielded_at > WORK_BEFORE_YIELD;
}

/* A thread starts on its own range of tasks, whose data its cache may still hold, and then takes
   what is left of the others'. After a failure the tasks are still counted, but not run. */
static void take_tasks(Team *team, Tasks tasks, Member *member) {
  Launch launch;
  launch.kernel = NULL;
  int64_t total = tasks.end - tasks.first, count = 0;
  for (int i = 0, owner = member->number; i < tasks.size; i++) {
    int64_t begin = tasks.first + total * owner / tasks.size;
    int64_t end = tasks.first + total * (owner + 1) / tasks.size;
    _Atomic int64_t *next = &team->ranges[owner].next;
    int64_t seen = begin < end ? atomic_load_explicit(next, memory_order_relaxed) : end, task;
    while ((task = seen > begin ? seen : begin) < end) {
      if (!atomic_compare_exchange_weak(next, &seen, task + 1)) continue;
      seen = task + 1;
      if (!launch.kernel) prepare(&launch, &team->context, member->number, member->mode);
      if (!atomic_load_explicit(&team->status, memory_order_relaxed)) {
        int32_t status = launch.kernel(launch.words, task - tasks.first, launch.scratch);
        if (status) team->status = status;
      }
      if (count++ % TASKS_PER_LOOK_AT_THE_CLOCK == 0 && member->number && is_due_to_yield(member)) {
        report(team, member, &count);
        yield(member);
      }
    }
    report(team, member, &count);
    if (++owner == tasks.size) owner = 0;
  }
}

static void wake(Team *team) {
  team->wake_count++;
  futex(&team->wake_count, FUTEX_WAKE_PRIVATE, INT_MAX);
}

/* The thread that holds the last task may need this core. */
static void wait_for_tasks(Team *team, int64_t count) {
  int64_t since = 0;
  for (unsigned spins = 1; atomic_load_explicit(&team->helped, memory_order_acquire) < count;
       spins++) {
    relax();
    if (spins % SPINS_PER_LOOK_AT_THE_CLOCK) continue;
    int64_t now = infini_now();
    if (!since) since = now;
    if (now - since > WAIT_BEFORE_YIELD) sched_yield();
  }
}

/* Borrowed threads are sent off with the last step, so that they need not wait for its end. */
int32_t team_run_step(Team *team, const StepContext *context, bool is_last, uint64_t *mode) {
  int64_t first = team->end;
  Tasks tasks = {first, first + context->step->tasks, team->size};
  team->context = *context;
  drain_streaming_stores();
  atomic_store_explicit(&team->status, 0, memory_order_relaxed);
  atomic_store_explicit(&team->first, first, memory_order_relaxed);
  if (team->may_sleep) {
    /* A helper sets `sleepers` and then reads `end`. Release and acquire would let both miss. */
    team->end = tasks.end;
    if (team->sleepers && atomic_exchange(&team->sleepers, 0)) wake(team);
  } else {
    atomic_store_explicit(&team->end, tasks.end, memory_order_release);
    if (is_last) atomic_store_explicit(&team->is_dismissed, true, memory_order_release);
  }
  take_tasks(team, tasks, &(Member){0, mode, 0});
  wait_for_tasks(team, tasks.end - team->led);
  return team->status;
}

void team_resize(Team *team, int size) {
  team->first = team->end;
  if (atomic_exchange(&team->size, size) < size) futex(&team->size, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void team_dismiss(Team *team) {
  if (!team->is_dismissed) team->is_dismissed = true;
  if (!team->may_sleep) return;
  team_resize(team, INT_MAX);
  wake(team);
}

/* Returns false once the team is dismissed. */
static bool wait_for_step(Team *team, int64_t last_end, Member *helper) {
  int64_t since = 0, now;
  for (unsigned spins = 1; atomic_load_explicit(&team->end, memory_order_relaxed) == last_end;
       spins++) {
    if (team->is_dismissed) return team->end != last_end;
    relax();
    if (spins % SPINS_PER_LOOK_AT_THE_CLOCK) continue;
    now = infini_now();
    if (!since) since = now;
    if (team->may_sleep && (now - since > IDLE_BEFORE_SLEEP || threads_are_passive())) {
      int wake_count = team->wake_count;
      team->sleepers = 1;
      if (team->end == last_end && !team->is_dismissed)
        futex(&team->wake_count, FUTEX_WAIT_PRIVATE, wake_count);
      since = 0;
      helper->yielded_at = infini_now();
    } else if (now - since > IDLE_BEFORE_YIELD && now - helper->yielded_at > IDLE_BEFORE_YIELD) {
      yield(helper);
    }
  }
  return true;
}

/* Takes tasks until the team is dismissed. */
void team_help(Team *team, int thread) {
  uint64_t owners_mode = get_mode(), mode = owners_mode;
  Member helper = {thread, &mode, team->yielded_at};
  for (Tasks tasks = {0, 0, 0}; wait_for_step(team, tasks.end, &helper);) {
    /* The leader raises `first` before it changes the other two. So with this order of reading,
       the three belong together if they leave any tasks. */
    tasks.end = team->end;
    tasks.size = team->size;
    tasks.first = team->first;
    if (thread >= tasks.size) {
      futex(&team->size, FUTEX_WAIT_PRIVATE, tasks.size);
    } else if (tasks.first < tasks.end) {
      refetch_code();
      take_tasks(team, tasks, &helper);
    }
  }
  if (mode != owners_mode) set_mode(owners_mode);
}
