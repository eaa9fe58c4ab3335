/* Calls as torch-infini does: one mutex is held for a whole call, and to free a tensor. */
#include <infini/ops_c.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int is_in_call, freeing;

void free_tensor(void) {
  freeing++;
  pthread_mutex_lock(&mutex);
  freeing--;
  pthread_mutex_unlock(&mutex);
}

void wait_for_call(void) {
  while (!is_in_call) sched_yield();
}

int call(InfiniOpsOperator *op, const InfiniOpsValue *arguments, size_t count,
         const InfiniOpsOptions *options, int waits_for_rival) {
  pthread_mutex_lock(&mutex);
  is_in_call = 1;
  while (waits_for_rival && !freeing) sched_yield();
  int status = infini_ops_call(op, arguments, count, options);
  is_in_call = 0;
  pthread_mutex_unlock(&mutex);
  return status;
}
