/* Streams and events on the CPU. No work is ever queued, so there is nothing to wait for. */
#include <infini/rt_c.h>

#include <stdint.h>
#include <time.h>

/* One thread may record an event while another reads it. */
typedef struct { _Atomic int64_t nanoseconds; } Event;

InfiniRtStatus infini_rt_stream_create(void **stream) {
  if (!stream) return INFINI_RT_INVALID_VALUE;
  *stream = NULL;
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_stream_destroy(void *stream) { return INFINI_RT_OK; }

InfiniRtStatus infini_rt_stream_synchronize(void *stream) { return INFINI_RT_OK; }

InfiniRtStatus infini_rt_stream_wait_event(void *stream, void *event, unsigned int flags) {
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_event_create(void **event, unsigned int flags) {
  InfiniRtStatus status = infini_rt_malloc(event, sizeof(Event));
  return status ? status : infini_rt_event_record(*event, NULL);
}

InfiniRtStatus infini_rt_event_record(void *event, void *stream) {
  if (!event) return INFINI_RT_INVALID_VALUE;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  ((Event *)event)->nanoseconds = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_event_query(void *event) {
  return event ? INFINI_RT_OK : INFINI_RT_INVALID_VALUE;
}

InfiniRtStatus infini_rt_event_synchronize(void *event) { return infini_rt_event_query(event); }

InfiniRtStatus infini_rt_event_destroy(void *event) { return infini_rt_free(event); }

InfiniRtStatus infini_rt_event_elapsed_time(float *ms, void *start, void *end) {
  if (!ms || !start || !end) return INFINI_RT_INVALID_VALUE;
  int64_t microseconds = (((Event *)end)->nanoseconds - ((Event *)start)->nanoseconds) / 1000;
  *ms = (float)((double)microseconds / 1000);
  return INFINI_RT_OK;
}
