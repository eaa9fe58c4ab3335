/* Takes a request to Python.

   Python is started, and plans, on a thread of ours. That has a large stack and the default
   floating-point mode, whatever the caller's has. It also leaves the caller free to stop waiting:
   the GIL may never come, if its holder waits for a lock that the caller holds. Then the standby
   planner answers. */
#include "internal.h"

#include <errno.h>
#include <fenv.h>
#include <semaphore.h>
#include <time.h>

enum { STACK_BYTES = 8 << 20 };
/* In milliseconds. The first outlasts an import and a compile. The second holds once the standby
   planner has proved to be needed. */
enum { FIRST_PATIENCE = 2000, LATER_PATIENCE = 10 };

static _Atomic bool has_stalled;
static _Atomic int abandoned_errands; /* Of those whose threads have yet to end. */

typedef struct {
  _Atomic int references;
  _Atomic bool is_abandoned;
  sem_t done;
  Reply *reply;
  int64_t request[]; /* A copy, since the errand may outlast the call. */
} Errand;

static void in_child(void) { abandoned_errands = 0; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

static Request *request_new(const Call *call, enum Command command, const InfiniPlan *plan,
                            int32_t fault) {
  size_t key_bytes = call->parts.key_length * sizeof(int64_t);
  size_t operand_bytes = call->parts.operand_count * sizeof(InfiniOperand);
  size_t bytes = sizeof(Request) + key_bytes + operand_bytes + strlen(call->name) + 1;
  Request *request = malloc(bytes);
  if (!request) return NULL;
  int threads = infini_threads_are_configured() ? infini_thread_count() : 0;
  *request = (Request){bytes, INFINI_BUILD, command, threads,
                       (intptr_t)plan, fault, call->parts.key_length, call->parts.operand_count};
  char *end = mempcpy(request->words, call->parts.key, key_bytes);
  strcpy(mempcpy(end, call->parts.operands, operand_bytes), call->name);
  return request;
}

static void discard_plan(Reply *reply) {
  if (reply && !reply->status) infini_plan_release_later((InfiniPlan *)reply->words[1]);
  free(reply);
}

/* Only a request for a plan is ever abandoned. */
static void errand_release(Errand *errand) {
  if (--errand->references) return;
  if (errand->is_abandoned) {
    discard_plan(errand->reply);
    abandoned_errands--;
  }
  sem_destroy(&errand->done);
  free(errand);
}

static void *run_errand(void *argument) {
  Errand *errand = argument;
  const Request *request = (const Request *)errand->request;
  hide_from_sanitizer(true);
  fesetenv(FE_DFL_ENV);
  infini_threads_stand_in(request->threads);
  errand->reply = interpreter_ask(request, &errand->is_abandoned);
  sem_post(&errand->done);
  errand_release(errand);
  hide_from_sanitizer(false);
  return NULL;
}

/* Returns NULL if no thread can be had. */
static Errand *errand_start(const Request *request) {
  pthread_attr_t attributes;
  Errand *errand = calloc(1, sizeof(Errand) + request->bytes);
  if (!errand || pthread_attr_init(&attributes)) return free(errand), NULL;
  errand->references = 2;
  memcpy(errand->request, request, request->bytes);
  sem_init(&errand->done, 0, 0);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  sigset_t signals;
  infini_block_signals(&signals);
  pthread_t thread;
  int error = pthread_create(&thread, &attributes, run_errand, errand);
  pthread_sigmask(SIG_SETMASK, &signals, NULL);
  pthread_attr_destroy(&attributes);
  return error ? (free(errand), NULL) : errand;
}

static bool ends_within(Errand *errand, int64_t milliseconds) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  int64_t nanoseconds = now.tv_nsec + milliseconds * 1000000;
  struct timespec deadline = {now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
  while (sem_timedwait(&errand->done, &deadline))
    if (errno != EINTR) return false;
  return true;
}

/* Waits for the errand's reply, or for the standby planner's if that comes first. */
static Reply *errand_finish(Errand *errand, bool suits_standby) {
  bool is_done =
      suits_standby && ends_within(errand, has_stalled ? LATER_PATIENCE : FIRST_PATIENCE);
  Reply *reply = suits_standby && !is_done ? standby_plan((Request *)errand->request) : NULL;
  if (reply && !(is_done = !sem_trywait(&errand->done))) {
    abandoned_errands++;
    errand->is_abandoned = has_stalled = true;
  } else {
    while (!is_done) is_done = !sem_wait(&errand->done);
    discard_plan(reply);
    reply = errand->reply;
  }
  errand_release(errand);
  return reply;
}

static Reply *deliver(const Request *request, bool is_on_host) {
  bool suits_standby = request->command == PLAN && is_on_host;
  enum InterpreterState state = interpreter_state();
  Reply *reply;
  if (suits_standby && (state == UNSTARTED || (state == AVAILABLE && abandoned_errands))) {
    if ((reply = standby_plan(request))) return reply;
    suits_standby = false;
  }
  /* Another slot's work belongs on the caller's thread, with its device and its OpenMP team. */
  bool stays = request->command == RUN || state == HELD || state == ENDED;
  Errand *errand = stays ? NULL : errand_start(request);
  reply = errand ? errand_finish(errand, suits_standby)
                 : interpreter_ask(request, &(_Atomic bool){false});
  /* The program's own Python may lack the package. */
  bool is_lacking = reply && reply->status == INFINI_OPS_NO_PYTHON &&
                    (interpreter_is_foreign() || interpreter_state() == ENDED);
  Reply *other = suits_standby && is_lacking ? standby_plan(request) : NULL;
  return other ? (free(reply), other) : reply;
}

/* On success the caller frees `*result`, unless it has passed NULL for that. */
InfiniOpsStatus ask_python(const Call *call, enum Command command, const InfiniPlan *plan,
                           int32_t fault, Reply **result) {
  hide_from_sanitizer(true);
  remember_variables();
  Request *request = request_new(call, command, plan, fault);
  Reply *reply = request ? deliver(request, call->is_on_host) : NULL;
  free(request);
  hide_from_sanitizer(false);
  if (!reply) return fail(INFINI_OPS_OUT_OF_MEMORY, "%s: out of memory", call->name);
  InfiniOpsStatus status = reply->status;
  if (status) fail(status, "%.*s", (int)(reply->bytes - sizeof(Reply)), (char *)reply->words);
  if (status || !result) free(reply);
  else *result = reply;
  return status;
}
