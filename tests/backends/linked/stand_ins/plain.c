/* A vendor's library in plain C. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int PyGILState_Check(void);

int plainSilu(const float *x, float *y, long count, void *stream) {
  if ((uintptr_t)x % 4 || (uintptr_t)y % 4) return 1;
  for (long i = 0; i < count; i++) y[i] = x[i] / (1 + expf(-x[i]));
  return (int)(intptr_t)stream;
}

const char *plainError(int status) { return status == 3 ? "the chip is \xff hot\n" : NULL; }
const char *plainLastError(void) { return "it went wrong"; }
int plainHasGil(void) { return PyGILState_Check(); }
void *plainSame(void *pointer) { return pointer; }
float plainHalf(float value) { return value / 2; }
uint64_t plainComplement(uint64_t value) { return ~value; }

/* More of each kind than there are registers for. */
const char *plainShow(signed char a, unsigned char b, short c, unsigned short d, int e, unsigned f,
                      long g, unsigned long h, bool i, float j, double k, float l, double m, float n,
                      double o, float p, double q, float r, double s, int t, short u,
                      const char *text) {
  static char line[512];
  snprintf(line, sizeof line, "%d %d %d %d %d %u %ld %lu %d %g %g %g %g %g %g %g %g %g %g %d %d %s",
           a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, text);
  return line;
}

int plainDivide(int *quotient, int a, int b, double *ratio, const char **word, void **nothing) {
  if (!b) return 3;
  *quotient = a / b, *ratio = (double)a / b, *word = a % b ? "inexact" : "exact";
  return 0;
}

int64_t plainSum(const int64_t *values, int count) {
  return count ? *values + plainSum(values + 1, count - 1) : 0;
}

float plainFirsts(const float *const *rows) { return rows[0][0] + rows[1][0]; }
int plainLengths(const char *const *words) { return strlen(words[0]) + strlen(words[1]); }
int plainApply(int (*function)(int), int value) { return function(value); }

static _Atomic intptr_t handles, users;

int plainCreate(void **handle) { return *handle = (void *)++handles, 0; }

/* Fails if another thread is in here. */
int plainUse(void *handle) {
  int others = users++;
  usleep(500);
  users--;
  return others;
}
