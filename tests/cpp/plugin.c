/* Calls as torch-infini does: one mutex is held for a whole call, and to free a tensor. */
#include <dirent.h>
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

int count_threads(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = -2;
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

static void *square(void *count) {
  InfiniOpsOperator *mul;
  infini_ops_find("mul", &mul);
  for (int64_t size = 1; size <= (intptr_t)count; size++) {
    float x[64] = {3};
    InfiniOpsTensor tensor = {x, INFINI_OPS_CPU, 0, 1, {2, 32, 1}, &size, NULL, 0};
    InfiniOpsValue value = infini_ops_tensor(&tensor), arguments[] = {value, value, value};
    if (infini_ops_call(mul, arguments, 3, NULL) || x[0] != 9) return count;
  }
  return NULL;
}

/* Returns 0 if tensors of each size up to `count` were squared. */
int square_on_a_thread(int count) {
  pthread_t thread;
  void *failure;
  return pthread_create(&thread, NULL, square, (void *)(intptr_t)count) ||
         pthread_join(thread, &failure) || failure;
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
