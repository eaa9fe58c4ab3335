/* The edition of the order in which slots are asked. The order itself is the planner's business. */
#include "internal.h"

_Atomic uint64_t edition_in_force = 1;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static char *kept_text;

void order_before_fork(void) { pthread_mutex_lock(&turn); }

void order_after_fork(void) { pthread_mutex_unlock(&turn); }

uint64_t infini_order_edition(void) { return edition_in_force; }

bool infini_order_publish(const char *text, bool outdates_plans) {
  char *copy = strdup(text);
  if (!copy) return false;
  pthread_mutex_lock(&turn);
  free(kept_text);
  kept_text = copy;
  edition_in_force += outdates_plans;
  pthread_mutex_unlock(&turn);
  return true;
}

char *infini_order_text(uint64_t *edition) {
  pthread_mutex_lock(&turn);
  char *copy = strdup(kept_text ?: "");
  *edition = edition_in_force;
  pthread_mutex_unlock(&turn);
  return copy;
}
