/* Each thread's last message. */
#include "internal.h"

#include <stdarg.h>

static const char NO_MEMORY[] = "out of memory";
static pthread_key_t message_key;
static bool has_key;

static void free_message(void *message) {
  if (message != NO_MEMORY) free(message);
}

__attribute__((constructor)) static void make_key(void) {
  has_key = !pthread_key_create(&message_key, free_message);
}

static char *formatted(const char *format, va_list values) {
  char *text;
  return vasprintf(&text, format, values) < 0 ? NULL : text;
}

InfiniOpsStatus fail(InfiniOpsStatus status, const char *format, ...) {
  if (!has_key) return status;
  va_list values;
  va_start(values, format);
  char *message = formatted(format, values), *old = pthread_getspecific(message_key);
  va_end(values);
  free_message(pthread_setspecific(message_key, message ? message : NO_MEMORY) ? message : old);
  return status;
}

const char *infini_ops_error(void) {
  const char *message = has_key ? pthread_getspecific(message_key) : NULL;
  return message ? message : "";
}

Reply *reply_failure(InfiniOpsStatus status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  char *message = formatted(format, values);
  va_end(values);
  size_t length = message ? strlen(message) : 0;
  Reply *reply = message ? malloc(sizeof(Reply) + length) : NULL;
  if (reply) {
    *reply = (Reply){sizeof(Reply) + length, status};
    memcpy(reply->words, message, length);
  }
  free(message);
  return reply;
}
