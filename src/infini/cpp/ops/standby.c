/* The standby planner is a second Python, in a child process, for when ours cannot be entered. It
   makes plans for CPU slot 0, and puts their code in a file that this process has mapped. See
   standby.py. It ends when its socket closes, or has been silent for a while. */
#include "internal.h"

#include <errno.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CODE_BYTES = 256 << 20 }; /* The file grows into this. It is mirrored in standby.py. */

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int channel = -1, code_file = -1;
static char *code; /* It stays mapped for good, since plans outlive the child. */
static off_t published_bytes;
static pid_t child;

/* The current directory is taken off the path, as it is not on that of an embedded Python. */
static const char MAIN[] =
    "import sys\n"
    "address, width, parent = sys.argv[1].split(':', 2)\n"
    "sys.path[:] = filter(None, [parent * (parent not in sys.path), *sys.path])\n"
    "from infini.cpp import standby\n"
    "standby.serve(int(address), int(width))\n";

static void in_child(void) {
  pthread_mutex_init(&turn, NULL);
  if (channel >= 0) close(channel);
  if (code_file >= 0) close(code_file);
  channel = code_file = -1;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

/* Under Valgrind this process has narrower vectors than its child. */
static int vector_bytes(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return __builtin_cpu_supports("avx512f") ? 64 : 32;
#endif
  return 16;
}

static bool start(void) {
  if (code_file < 0) {
    int file = moved_up(memfd_create("infini-kernels", MFD_CLOEXEC));
    if (file < 0) return false;
    code = mmap(NULL, CODE_BYTES, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    if (code == MAP_FAILED) return close(file), false;
    code_file = file;
    published_bytes = 0;
  }
  char executable[PATH_MAX], argument[PATH_MAX + 32];
  python_executable(executable);
  snprintf(argument, sizeof argument, "%zu:%d:%s", (size_t)code, vector_bytes(), package_parent());
  return (channel = python_spawn(executable, "-u", MAIN, argument, code_file, &child)) >= 0;
}

static void stop(void) {
  if (channel < 0) return;
  shutdown(channel, SHUT_RDWR);
  close(channel);
  channel = -1;
  TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
}

static bool send_fully(const void *bytes, size_t count) {
  for (ssize_t sent = 0, more; (size_t)sent < count; sent += more) {
    const char *rest = (const char *)bytes + sent;
    if ((more = TEMP_FAILURE_RETRY(send(channel, rest, count - sent, MSG_NOSIGNAL))) < 0)
      return false;
  }
  return true;
}

/* The order of slots follows the request, as a text with its length in front. */
static Reply *exchange(const Request *request, const char *order) {
  uint64_t length = strlen(order);
  if (!send_fully(request, request->bytes) || !send_fully(&length, sizeof length) ||
      !send_fully(order, length))
    return NULL;
  Reply head;
  if (read_fully(channel, &head, sizeof head) < sizeof head) return NULL;
  Reply *reply = malloc(head.bytes);
  size_t rest = head.bytes - sizeof head;
  if (!reply || read_fully(channel, reply->words, rest) < rest) return free(reply), NULL;
  *reply = head;
  return reply;
}

/* Linux cleans the instruction cache as it maps a page, but new code may join a huge page that is
   mapped already. */
static void publish_code(void) {
  struct stat file;
  if (fstat(code_file, &file)) return;
  __builtin___clear_cache(code + published_bytes, code + file.st_size);
  published_bytes = file.st_size;
}

/* Returns a reply as Python's own, with no cache in it, or NULL if it has none. */
Reply *standby_plan(const Request *request) {
  uint64_t edition;
  char *order = infini_order_text(&edition);
  if (!order) return NULL;
  pthread_mutex_lock(&turn);
  Reply *reply = channel >= 0 ? exchange(request, order) : NULL;
  if (!reply) stop();
  if (!reply && start() && !(reply = exchange(request, order))) stop();
  if (reply) publish_code();
  pthread_mutex_unlock(&turn);
  free(order);
  if (reply && !reply->status) { /* It has a number of threads, and then the plan's bytes. */
    if (!infini_threads_are_configured())
      infini_threads_configure((InfiniThreadSettings){.chosen = reply->words[0]});
    reply->words[0] = 0;
    InfiniPlan *draft = (InfiniPlan *)(reply->words + 1);
    if (draft->edition) draft->edition = edition; /* The child counts its own. */
    reply->words[1] = (intptr_t)infini_plan_from_bytes(draft);
    if (!reply->words[1]) reply->status = NOT_ANSWERED;
  }
  return reply && reply->status == NOT_ANSWERED ? (free(reply), NULL) : reply;
}
