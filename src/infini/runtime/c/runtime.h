/* The runtime keeps plans, finds the one that serves a call, and runs its kernels on threads.

   It knows neither Python nor any operator, and does no arithmetic. A client describes each call
   (call.h), has a plan made on a miss, and words the errors. Any thread may call any function.

   A client that holds a lock of its own whenever it uses a cache, or takes or gives up a reference
   to a plan, may mark those `is_serialized`, until it shares them with another client. That spares
   a tiny call three atomic instructions. */
#ifndef INFINI_RUNTIME_H
#define INFINI_RUNTIME_H

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "call.h"

#ifndef INFINI_BUILD
#define INFINI_BUILD 0 /* setup.py gives a digest of the sources. */
#endif

#pragma GCC visibility push(default)

/* Plans. The constants and the fields are mirrored in plan.py. */

enum { INFINI_MAX_STEP_WORDS = 256, INFINI_MAX_THREADS = 1024 };
enum { INFINI_THREADED = 1, INFINI_FLUSH_DENORMALS = 2 };
enum {
  INFINI_TENSOR_ADDRESS,
  INFINI_REAL_NUMBER,
  INFINI_WHOLE_NUMBER,
  INFINI_SHARED_SCRATCH,
  INFINI_ENTROPY,
};

/* Returns 0, or a status other than INFINI_NO_MEMORY, which ends the run. */
typedef int32_t (*InfiniKernel)(const int64_t *words, int64_t task, char *thread_scratch);

/* Each call adds the value of `source`, for this operand, to a copy of `words[word]`. A word has
   at most one patch. */
typedef struct { int64_t word, source, operand; } InfiniPatch;

/* The plan serves a call only if this operand, a number, lies in the closed range. */
typedef struct { size_t operand; double low, high; bool must_be_whole; } InfiniGuard;

typedef struct {
  InfiniKernel kernel;
  int64_t tasks, flags;
  size_t word_count, patch_count;
  const int64_t *words;
  const InfiniPatch *patches;
} InfiniStep;

/* The steps that serve every call with one key. A plan holds no data and no address. */
typedef struct {
  size_t step_count, guard_count, written_count;
  const InfiniStep *steps;
  const InfiniGuard *guards;
  const int64_t *written; /* Indices of operands. */
  size_t shared_scratch, thread_scratch;
  int threads;  /* The count for which its tasks were cut, or 0 if they suit any. */
  bool is_long; /* Whether it takes microseconds or more. */
  bool needs_client; /* Whether Python runs the call or allocates for it. */
  bool is_serialized;
  int slot;
  uint64_t edition; /* Of the order that chose its slot, or 0 if the call named the slot. */
  const char *trace; /* NULL, or a line that the client writes to standard error in each call. */
  void *context;
  void (*free_context)(void *);
  /* `infini_plan_new` derives these. */
  bool is_threaded, needs_entropy;
  size_t bytes;
} InfiniPlan;

/* Returns a deep copy with one reference, which owns the context, or NULL for lack of memory. */
InfiniPlan *infini_plan_new(const InfiniPlan *draft);
/* The same for the `bytes` of another process's plan, without its context. They are changed. */
InfiniPlan *infini_plan_from_bytes(void *bytes);
void infini_plan_retain(const InfiniPlan *plan);
void infini_plan_release(const InfiniPlan *plan);
/* For a thread that may not free a context. The next `infini_plans_collect` does that instead. */
void infini_plan_release_later(const InfiniPlan *plan);
void infini_plans_collect(void);
/* Whether the plan's slot follows the order in force, and its tasks suit the number of threads
   that this thread would use now. */
bool infini_plan_is_current(const InfiniPlan *plan);

/* The order in which slots are asked. A planner reads the edition before it reads the order, and
   whoever changes the order publishes it afterwards. */

uint64_t infini_order_edition(void);
/* Keeps a text for planners in other processes. Returns false for lack of memory. */
bool infini_order_publish(const char *text, bool outdates_plans);
/* Returns a copy to free, which is empty if none was published, or NULL for lack of memory. */
char *infini_order_text(uint64_t *edition);

/* The plans of one operator. A full cache evicts one plan at a time, chosen at random. What
   it evicts or clears is released later. */

enum { INFINI_CACHED_PLANS = 8192 };
typedef struct InfiniCache InfiniCache;

InfiniCache *infini_cache_new(bool is_serialized);
void infini_cache_free(InfiniCache *cache);
/* Ends `is_serialized` for the cache and its plans. The client holds its lock. */
void infini_cache_share(InfiniCache *cache);
void infini_cache_clear(InfiniCache *cache);
/* Returns a new reference to a plan for this key, these numbers and these overlaps, or NULL. */
InfiniPlan *infini_cache_find(InfiniCache *cache, const InfiniCall *call);
/* The same for a shared cache, sooner and with no reference. The plan lives at least until this
   thread borrows another. */
const InfiniPlan *infini_cache_borrow(InfiniCache *cache, const InfiniCall *call);
/* Keeps the plan that was made for this call, unless memory is short. */
void infini_cache_store(InfiniCache *cache, const InfiniCall *call, const InfiniPlan *plan);

/* Running. */

/* One call's use of a plan. The client keeps the operands' memory alive while it runs. */
typedef struct {
  const InfiniPlan *plan;
  const InfiniOperand *operands;
  void *context;
} InfiniJob;

typedef struct { int64_t start, end; } InfiniSpan; /* As `infini_now` counts. */

enum { INFINI_NO_MEMORY = INT32_MIN };
typedef struct {
  size_t finished;      /* The jobs that ran to their end. */
  int32_t status;       /* If not 0, why the next job failed: a kernel's, or INFINI_NO_MEMORY. */
  size_t scratch_bytes; /* What could not be allocated. */
} InfiniOutcome;

/* Runs the jobs in order, and fills a span for each unless `spans` is NULL. Once `patience`
   nanoseconds have passed it returns after the running job, so that a client can attend to
   signals and then ask for the rest. */
InfiniOutcome infini_run(const InfiniJob *jobs, size_t count, int64_t patience, InfiniSpan *spans);

/* Nanoseconds on the monotonic clock. */
int64_t infini_now(void);

/* Threads. */

typedef struct {
  int chosen;      /* The count, or 0 to follow OpenMP's setting. */
  int fallback;    /* What to follow in a process without OpenMP. */
  int allowed;     /* The CPUs that the process may use, which bound a count that is followed. */
  bool is_passive; /* Whether idle threads sleep at once. */
  size_t openmp_stack; /* The bytes that OpenMP was told to give each thread, or 0. */
  int (*greet)(void);  /* NULL, or what each thread calls before it first reads that setting. */
} InfiniThreadSettings;

/* Each client calls this with INFINI_BUILD before any other function. Returns NULL, or the reason
   why it failed. */
const char *infini_init(uint64_t build);
void infini_threads_configure(InfiniThreadSettings settings);
bool infini_threads_are_configured(void);
/* The threads that a large job, run by this thread, would use. */
int infini_thread_count(void);
/* Fixes that count for this thread, which makes plans for another. 0 leaves it free. */
void infini_threads_stand_in(int count);
/* Blocks the signals that a thread of ours leaves to the program's, before one is started. */
void infini_block_signals(sigset_t *before);
/* Looks for an OpenMP library that another has loaded. Returns the number of CPUs in its places if
   it binds threads, since it has then narrowed this thread's affinity to one place, or else 0. */
int infini_find_openmp(void);
/* Tells the runtime that OpenMP's threads were lost in a fork that preceded `infini_init`. */
void infini_openmp_is_lost(void);

#pragma GCC visibility pop

#endif
