/* A client of the runtime with no Python in it. `client SCENARIO` exits with 0 if all is well. */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime.h"

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { MOST_TASKS = 50 };
static _Atomic int live_plans;

/* Words: two arrays, and their length. Each task needs what another wrote in the step before. */
static int32_t shift(const int64_t *words, int64_t task, char *scratch) {
  int64_t *from = (int64_t *)words[0], *to = (int64_t *)words[1], *own = (int64_t *)scratch;
  if (from[task] < 0) return 7;
  *own = from[(task + 1) % words[2]];
  to[task] = *own + 1;
  return 0;
}

/* Words: a counter, one unused, and how many threads have to be in a task at once. */
static int32_t meet(const int64_t *words, int64_t task, char *scratch) {
  _Atomic int64_t *arrived = (_Atomic int64_t *)words[0];
  for (++*arrived; *arrived < words[2];) usleep(100);
  return 0;
}

static void forget(void *context) { live_plans--; }

/* It goes from the operand to shared scratch memory, and back. */
static InfiniPlan *make_plan(InfiniKernel kernel, int64_t tasks) {
  int64_t words[] = {0, 0, tasks};
  InfiniPatch there[] = {{0, INFINI_TENSOR_ADDRESS, 0}, {1, INFINI_SHARED_SCRATCH, 0}};
  InfiniPatch back[] = {{1, INFINI_TENSOR_ADDRESS, 0}, {0, INFINI_SHARED_SCRATCH, 0}};
  InfiniStep steps[] = {{kernel, tasks, INFINI_THREADED, 3, 2, words, there},
                        {kernel, tasks, tasks % 3 ? INFINI_THREADED : 0, 3, 2, words, back}};
  live_plans++;
  return infini_plan_new(&(InfiniPlan){.step_count = kernel == shift ? 2 : 1, .steps = steps,
                                       .shared_scratch = 4096, .thread_scratch = 64,
                                       .is_long = true, .free_context = forget});
}

static void use_threads(int count) {
  infini_threads_configure((InfiniThreadSettings){count, 1, 64, false, 0});
}

static void check_shifts(const InfiniPlan *plan, size_t count) {
  int64_t values[MOST_TASKS] = {0};
  InfiniOperand operand = {.address = (uintptr_t)values};
  InfiniJob jobs[count];
  for (size_t i = 0; i < count; i++) jobs[i] = (InfiniJob){plan, &operand};
  InfiniOutcome outcome = infini_run(jobs, count, INT64_MAX, NULL);
  CHECK(outcome.finished == count && !outcome.status);
  for (int64_t i = 0; i < plan->steps->tasks; i++) CHECK(values[i] == 2 * (int64_t)count);
}

static void check_threads_meet(int count) {
  _Atomic int64_t arrived = 0;
  InfiniPlan *plan = make_plan(meet, count);
  infini_run(&(InfiniJob){plan, &(InfiniOperand){.address = (uintptr_t)&arrived}}, 1, 0, NULL);
  CHECK(arrived == count);
  infini_plan_release(plan);
}

static void teams(void) {
  for (int round = 0; round < 400; round++) {
    int threads = 1 + round * 5 % 7;
    use_threads(threads);
    InfiniPlan *plan = make_plan(shift, 1 + round % MOST_TASKS);
    check_shifts(plan, 1 + round % 9);
    if (round % 20 == 0) usleep(3000), check_threads_meet(threads);
    infini_plan_release(plan);
  }
}

static void stopping(void) {
  use_threads(4);
  InfiniPlan *plan = make_plan(shift, 20);
  int64_t good[20] = {0}, bad[20] = {[13] = -1};
  InfiniOperand first = {.address = (uintptr_t)good}, second = {.address = (uintptr_t)bad};
  InfiniJob jobs[] = {{plan, &first}, {plan, &second}, {plan, &first}};
  InfiniSpan spans[3] = {{0}};
  InfiniOutcome outcome = infini_run(jobs, 3, INT64_MAX, spans);
  CHECK(outcome.finished == 1 && outcome.status == 7 && good[0] == 2 && bad[0] == 0);
  CHECK(0 < spans[0].start && spans[0].start <= spans[0].end && !spans[2].start);
  outcome = infini_run(jobs, 3, 0, NULL);
  CHECK(outcome.finished == 1 && outcome.status == 0 && good[0] == 4);
  infini_plan_release(plan);
}

static sem_t frozen, thawed;

static void freeze(int signal) {
  sem_post(&frozen);
  sem_wait(&thawed);
}

/* Every helper is held in a signal handler, as if it had lost its core. */
static void absent_helpers(void) {
  use_threads(4);
  check_threads_meet(4);
  sem_init(&frozen, 0, 0), sem_init(&thawed, 0, 0);
  signal(SIGTRAP, freeze);
  DIR *tasks = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent *entry; (entry = readdir(tasks));) {
    int thread = atoi(entry->d_name);
    if (thread && thread != getpid()) count++, syscall(SYS_tgkill, getpid(), thread, SIGTRAP);
  }
  closedir(tasks);
  CHECK(count == 3);
  for (int i = 0; i < count; i++) sem_wait(&frozen);
  InfiniPlan *plan = make_plan(shift, MOST_TASKS);
  check_shifts(plan, 100);
  for (int i = 0; i < count; i++) sem_post(&thawed);
  check_shifts(plan, 100);
  check_threads_meet(4);
  infini_plan_release(plan);
}

static InfiniCache *cache;

static void *call_many_shapes(void *seed) {
  unsigned state = (unsigned)(uintptr_t)seed;
  for (int turn = 0; turn < 12000; turn++) {
    int64_t key = rand_r(&state) % (turn % 2 ? 10 : 3 * INFINI_CACHED_PLANS);
    InfiniCall call = {&key, NULL, 1, 0};
    InfiniPlan *plan = infini_cache_find(cache, &call);
    if (!plan) infini_cache_store(cache, &call, plan = make_plan(shift, 1 + key % MOST_TASKS));
    if (turn == 500) infini_cache_clear(cache); /* The plan has to outlive this. */
    CHECK(plan->steps->tasks == 1 + key % MOST_TASKS);
    if (turn % 100 == 0) check_shifts(plan, 2);
    const InfiniPlan *borrowed = infini_cache_borrow(cache, &call);
    if (turn % 3) infini_plan_release_later(plan);
    else infini_plan_release(plan), infini_plans_collect();
    if (turn == 700) infini_cache_clear(cache);
    CHECK(!borrowed || borrowed->steps->tasks == 1 + key % MOST_TASKS);
  }
  return NULL;
}

static void shared_cache(bool forks) {
  use_threads(2);
  cache = infini_cache_new(false);
  pthread_t threads[4];
  for (uintptr_t i = 0; i < 4; i++) pthread_create(&threads[i], NULL, call_many_shapes, (void *)i);
  for (int status = 0, i = 0; forks && i < 30; i++) {
    if (!fork()) infini_cache_find(cache, &(InfiniCall){&(int64_t){3}, NULL, 1, 0}), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
  }
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  infini_plans_collect();
  CHECK(0 < live_plans && live_plans <= INFINI_CACHED_PLANS);
  infini_cache_free(cache);
  infini_plans_collect();
}

/* A stand-in for OpenMP. Like LLVM's, it has nothing to pause. */
static int regions, barrier_microseconds;
static _Thread_local int thread_number;
typedef struct { void (*work)(void *); void *data; int number; } Part;

static void *take_part(void *argument) {
  Part *part = argument;
  thread_number = part->number;
  part->work(part->data);
  return NULL;
}

int omp_get_max_threads(void) { return 3; }
int omp_get_thread_num(void) { return thread_number; }
int omp_in_parallel(void) { return 0; }
int omp_pause_resource_all(int kind) { return 1; }
void GOMP_parallel(void (*work)(void *), void *data, unsigned count, unsigned flags) {
  CHECK(count == 3);
  regions++;
  pthread_t threads[2];
  Part parts[] = {{work, data, 1}, {work, data, 2}};
  for (int i = 0; i < 2; i++) CHECK(!pthread_create(&threads[i], NULL, take_part, &parts[i]));
  work(data);
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  if (barrier_microseconds) usleep(barrier_microseconds);
}

/* Each new caller borrows at least once, however busy the machine is. */
static void *borrow_once(void *plan) {
  if (plan) check_shifts(plan, 20);
  else check_threads_meet(3);
  return NULL;
}

static void borrowing(void) {
  infini_find_openmp();
  InfiniPlan *plan = make_plan(shift, MOST_TASKS);
  use_threads(2);
  check_shifts(plan, 3);
  CHECK(regions == 0);
  use_threads(0);
  for (int i = 0; i < 40; i++) {
    pthread_t thread;
    pthread_create(&thread, NULL, borrow_once, i % 4 ? plan : NULL);
    pthread_join(thread, NULL);
  }
  CHECK(regions == 40);
  barrier_microseconds = 50000;
  for (int i = 0; i < 100; i++) check_shifts(plan, 1);
  CHECK(40 < regions && regions < 50);
  infini_plan_release(plan);
}

static void children(void) {
  infini_find_openmp();
  use_threads(0);
  for (int status, i = 0; i < 4; i++) {
    if (!fork()) check_threads_meet(3), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
  }
}

int main(int count, char **arguments) {
  const char *name = arguments[1];
  CHECK(!infini_init(INFINI_BUILD));
  if (!strcmp(name, "teams")) teams();
  else if (!strcmp(name, "stopping")) stopping();
  else if (!strcmp(name, "absent_helpers")) absent_helpers();
  else if (!strcmp(name, "shared_cache")) shared_cache(false);
  else if (!strcmp(name, "cache_in_a_fork")) shared_cache(true);
  else if (!strcmp(name, "borrowing")) borrowing();
  else if (!strcmp(name, "children")) children();
  else CHECK(!"a known scenario");
  CHECK(live_plans == 0);
  return 0;
}
