/* libinfiniops is the runtime's client for C. It runs a call whose plan is known, and asks Python
   for the rest. It is not linked with Python, which the process may or may not have. */
#ifndef INFINI_OPS_INTERNAL_H
#define INFINI_OPS_INTERNAL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <infini/ops_c.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/types.h>

#include "../../runtime/c/runtime.h"

enum { INLINE_KEY_WORDS = 256, INLINE_OPERANDS = 32 };

typedef struct {
  InfiniCall parts;
  const char *name;
  size_t key_capacity, operand_capacity;
  bool is_on_host;
  bool may_lack_data;
  int64_t inline_key[INLINE_KEY_WORDS];
  InfiniOperand inline_operands[INLINE_OPERANDS];
} Call;

/* What Python is asked, and what it answers. These are mirrored in requests.py. */

enum Command { PLAN, RUN, EXPLAIN, SLOTS, QUANTIZE };

typedef struct {
  int64_t bytes, build, command;
  int64_t threads; /* The caller's count, or 0 if Python has yet to configure the runtime. */
  int64_t plan, fault;
  int64_t key_length, operand_count;
  int64_t words[]; /* The key, the operands, and the operator's name. */
} Request;

enum { NOT_ANSWERED = -1 }; /* A status that only the standby planner gives. */

typedef struct {
  int64_t bytes, status;
  int64_t words[]; /* The results, or after a failure its message. */
} Reply;
/* The results of PLAN are the addresses of Python's cache, or 0 if the standby planner made the
   plan, and of a new reference to the plan. */

/* In a program built with ThreadSanitizer, that sees our calls of `malloc`, `memcpy` and `free`,
   but not the atomic instructions that order them. So the code that makes and frees plans is
   hidden. */
extern void AnnotateIgnoreWritesBegin(const char *, int) __attribute__((weak));
extern void AnnotateIgnoreWritesEnd(const char *, int) __attribute__((weak));
static inline void hide_from_sanitizer(bool is_hidden) {
#ifndef __SANITIZE_THREAD__
  if (AnnotateIgnoreWritesBegin)
    (is_hidden ? AnnotateIgnoreWritesBegin : AnnotateIgnoreWritesEnd)(__FILE__, __LINE__);
#endif
}

/* arguments.c */
InfiniOpsStatus call_read(Call *call, const InfiniOpsValue *arguments, size_t count,
                          const InfiniOpsOptions *options);
static inline void call_release(Call *call) {
  if (call->parts.key != call->inline_key) free(call->parts.key);
}

/* errors.c */
InfiniOpsStatus fail(InfiniOpsStatus status, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));
Reply *reply_failure(InfiniOpsStatus status, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

/* interpreter.c. A function that returns a reply returns NULL for lack of memory. */
enum InterpreterState {
  AVAILABLE, /* It runs, or is ours to start. */
  HELD,      /* This thread has the GIL. */
  UNSTARTED, /* The program is linked with Python, and may mean to start it. */
  ENDED,
};
enum InterpreterState interpreter_state(void);
bool interpreter_is_foreign(void);
Reply *interpreter_ask(const Request *request, const _Atomic bool *is_abandoned);

/* installation.c */
const char *package_parent(void);
void remember_variables(void);
void python_executable(char *path);
int python_spawn(const char *executable, const char *flags, const char *code, const char *argument,
                 int shared_file, pid_t *pid);
int moved_up(int file);
size_t read_fully(int file, void *bytes, size_t count);

/* requests.c */
InfiniOpsStatus ask_python(const Call *call, enum Command command, const InfiniPlan *plan,
                           int32_t fault, Reply **reply);

/* standby.c */
Reply *standby_plan(const Request *request);

/* startup.c */
const char *python_start(_Atomic bool *is_ours);

#endif
