/* The runtime beneath `infini::rt::runtime`, for C. Link with `-linfinirt`.

   It serves the CPU alone, where all work is done by the time that a function returns. Any thread
   may call any function. A null pointer where a result is to be stored is an invalid value. */
#ifndef INFINI_RT_C_H_
#define INFINI_RT_C_H_

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int InfiniRtStatus;
enum { INFINI_RT_OK = 0, INFINI_RT_INVALID_VALUE = 1, INFINI_RT_OUT_OF_MEMORY = 2 };

/* Device types are numbered as in `infini::rt::Device::Type`. */
enum { INFINI_RT_CPU = 0 };

enum {
  INFINI_RT_HOST_TO_HOST = 0,
  INFINI_RT_HOST_TO_DEVICE = 1,
  INFINI_RT_DEVICE_TO_HOST = 2,
  INFINI_RT_DEVICE_TO_DEVICE = 3
};

/* The calling thread's choice. A type that has no runtime is invalid, and leaves it unchanged. */
InfiniRtStatus infini_rt_set_device_type(int type);
int infini_rt_device_type(void);

/* There is one device, of index 0. */
InfiniRtStatus infini_rt_set_device(int index);
InfiniRtStatus infini_rt_get_device(int *index);
InfiniRtStatus infini_rt_get_device_count(int *count);
InfiniRtStatus infini_rt_device_synchronize(void);

/* These behave as `malloc` and `free` do. A size of 0 succeeds, and a failure stores NULL. */
InfiniRtStatus infini_rt_malloc(void **memory, size_t bytes);
InfiniRtStatus infini_rt_malloc_host(void **memory, size_t bytes);
InfiniRtStatus infini_rt_free(void *memory);
InfiniRtStatus infini_rt_free_host(void *memory);

/* Stores the system's available and total bytes. If they are unknown, the value is invalid. */
InfiniRtStatus infini_rt_mem_get_info(size_t *available, size_t *total);

/* A null pointer is invalid unless the size is 0. Every kind of copy is the same. */
InfiniRtStatus infini_rt_memcpy(void *dst, const void *src, size_t bytes, int kind);
InfiniRtStatus infini_rt_memset(void *dst, int value, size_t bytes);

/* These do nothing and give `INFINI_RT_INVALID_VALUE`, as InfiniRT's do on CPU. Programs tell by
   that failure that they have to use the functions above. */
InfiniRtStatus infini_rt_malloc_async(void **memory, size_t bytes, void *stream);
InfiniRtStatus infini_rt_free_async(void *memory, void *stream);
InfiniRtStatus infini_rt_memcpy_async(void *dst, const void *src, size_t bytes, int kind,
                                      void *stream);
InfiniRtStatus infini_rt_memset_async(void *dst, int value, size_t bytes, void *stream);

/* Every stream is NULL, the default one. The last three succeed whatever they are given. */
InfiniRtStatus infini_rt_stream_create(void **stream);
InfiniRtStatus infini_rt_stream_destroy(void *stream);
InfiniRtStatus infini_rt_stream_synchronize(void *stream);
InfiniRtStatus infini_rt_stream_wait_event(void *stream, void *event, unsigned int flags);

/* An event holds the time when it was made or last recorded, and is always complete. Flags are
   ignored. A null event is invalid, except to destroy. */
InfiniRtStatus infini_rt_event_create(void **event, unsigned int flags);
InfiniRtStatus infini_rt_event_record(void *event, void *stream);
InfiniRtStatus infini_rt_event_query(void *event);
InfiniRtStatus infini_rt_event_synchronize(void *event);
InfiniRtStatus infini_rt_event_destroy(void *event);

/* Stores `end` minus `start` in milliseconds, to the microsecond. */
InfiniRtStatus infini_rt_event_elapsed_time(float *ms, void *start, void *end);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
