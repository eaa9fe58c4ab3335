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

static _Atomic bool is_configured, has_stalled;

typedef struct {
  _Atomic int references;
  sem_t done;
  Request *request;
  Reply *reply;
} Errand;

static Request *request_new(const Call *call, enum Command command, const InfiniPlan *plan,
                            int32_t fault) {
  size_t key_bytes = call->parts.key_length * sizeof(int64_t);
  size_t operand_bytes = call->parts.operand_count * sizeof(InfiniOperand);
  size_t bytes = sizeof(Request) + key_bytes + operand_bytes + strlen(call->name) + 1;
  Request *request = malloc(bytes);
  if (!request) return NULL;
  *request = (Request){bytes, INFINI_BUILD, command, is_configured ? infini_thread_count() : 0,
                       (intptr_t)plan, fault, call->parts.key_length, call->parts.operand_count};
  char *end = mempcpy(request->words, call->parts.key, key_bytes);
  strcpy(mempcpy(end, call->parts.operands, operand_bytes), call->name);
  return request;
}

static void discard_plan(Reply *reply) {
  if (reply && !reply->status) infini_plan_release_later((InfiniPlan *)reply->words[1]);
  free(reply);
}

/* A reply that is still here was given up on, which only a plan can be. */
static void errand_release(Errand *errand) {
  if (--errand->references) return;
  discard_plan(errand->reply);
  sem_destroy(&errand->done);
  free(errand->request);
  free(errand);
}

static Reply *ask_here(const Request *request) {
  Reply *reply = interpreter_ask(request);
  if (request->command == PLAN && reply && !reply->status) is_configured = true;
  return reply;
}

static void *run_errand(void *argument) {
  Errand *errand = argument;
  hide_from_sanitizer(true);
  fesetenv(FE_DFL_ENV);
  infini_threads_stand_in(errand->request->threads);
  errand->reply = ask_here(errand->request);
  sem_post(&errand->done);
  errand_release(errand);
  hide_from_sanitizer(false);
  return NULL;
}

/* The errand takes over the request, unless no thread can be had. */
static Errand *errand_start(Request *request) {
  pthread_attr_t attributes;
  Errand *errand = malloc(sizeof(Errand));
  if (!errand || pthread_attr_init(&attributes)) return free(errand), NULL;
  *errand = (Errand){.references = 2, .request = request};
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

/* Returns the standby planner's reply if that comes first, and else NULL once the errand ends. */
static Reply *race_with_standby(Errand *errand) {
  if (ends_within(errand, has_stalled ? LATER_PATIENCE : FIRST_PATIENCE)) return NULL;
  Reply *reply = interpreter_is_ours() ? NULL : standby_plan(errand->request);
  if (reply && sem_trywait(&errand->done)) {
    has_stalled = true;
    return reply;
  }
  if (!has_stalled) standby_stop();
  if (!reply)
    while (sem_wait(&errand->done)) continue;
  discard_plan(reply);
  return NULL;
}

/* Consumes the request. */
static Reply *deliver(Request *request, bool is_on_host) {
  bool suits_standby = request->command == PLAN && is_on_host;
  /* Another slot's work belongs on the caller's thread, with its device and its OpenMP team. */
  bool stays = request->command == RUN || interpreter_has_ended() || interpreter_is_held();
  Errand *errand = stays ? NULL : errand_start(request);
  Reply *reply = NULL;
  if (!errand) {
    if (suits_standby && interpreter_has_ended()) reply = standby_plan(request);
    if (!reply) reply = ask_here(request);
    free(request);
    return reply;
  }
  if (suits_standby) reply = race_with_standby(errand);
  else
    while (sem_wait(&errand->done)) continue;
  if (!reply) reply = errand->reply, errand->reply = NULL;
  errand_release(errand);
  return reply;
}

/* On success the caller frees `*result`, unless it has passed NULL for that. */
InfiniOpsStatus ask_python(const Call *call, enum Command command, const InfiniPlan *plan,
                           int32_t fault, Reply **result) {
  hide_from_sanitizer(true);
  Request *request = request_new(call, command, plan, fault);
  Reply *reply = request ? deliver(request, call->is_on_host) : NULL;
  hide_from_sanitizer(false);
  if (!reply) return fail(INFINI_OPS_OUT_OF_MEMORY, "%s: out of memory", call->name);
  InfiniOpsStatus status = reply->status;
  if (status) fail(status, "%.*s", (int)(reply->bytes - sizeof(Reply)), (char *)reply->words);
  if (status || !result) free(reply);
  else *result = reply;
  return status;
}
