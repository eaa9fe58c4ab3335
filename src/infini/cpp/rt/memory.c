/* Memory on the CPU, where the host and the device are one. */
#include <infini/rt_c.h>

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

InfiniRtStatus infini_rt_malloc(void **memory, size_t bytes) {
  if (!memory) return INFINI_RT_INVALID_VALUE;
  *memory = bytes <= PTRDIFF_MAX ? malloc(bytes) : NULL;
  return *memory || !bytes ? INFINI_RT_OK : INFINI_RT_OUT_OF_MEMORY;
}

InfiniRtStatus infini_rt_malloc_host(void **memory, size_t bytes) {
  return infini_rt_malloc(memory, bytes);
}

InfiniRtStatus infini_rt_free(void *memory) {
  free(memory);
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_free_host(void *memory) { return infini_rt_free(memory); }

static size_t from_kibibytes(size_t count) {
  return count > SIZE_MAX / 1024 ? SIZE_MAX : count * 1024;
}

/* `sysinfo` would not count the page cache, which the kernel gives up on demand. */
InfiniRtStatus infini_rt_mem_get_info(size_t *available, size_t *total) {
  if (!available || !total) return INFINI_RT_INVALID_VALUE;
  *available = *total = 0;
  FILE *file = fopen("/proc/meminfo", "re");
  if (!file) return INFINI_RT_INVALID_VALUE;
  int found = 0;
  for (char line[128]; found < 2 && fgets(line, sizeof line, file);)
    found += sscanf(line, "MemAvailable: %zu", available) == 1 ||
             sscanf(line, "MemTotal: %zu", total) == 1;
  fclose(file);
  *available = from_kibibytes(*available);
  *total = from_kibibytes(*total);
  return found == 2 ? INFINI_RT_OK : INFINI_RT_INVALID_VALUE;
}

InfiniRtStatus infini_rt_memcpy(void *dst, const void *src, size_t bytes, int kind) {
  if (!bytes) return INFINI_RT_OK;
  if (!dst || !src) return INFINI_RT_INVALID_VALUE;
  memmove(dst, src, bytes);
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_memset(void *dst, int value, size_t bytes) {
  if (!bytes) return INFINI_RT_OK;
  if (!dst) return INFINI_RT_INVALID_VALUE;
  memset(dst, value, bytes);
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_malloc_async(void **memory, size_t bytes, void *stream) {
  return INFINI_RT_INVALID_VALUE;
}

InfiniRtStatus infini_rt_free_async(void *memory, void *stream) { return INFINI_RT_INVALID_VALUE; }

InfiniRtStatus infini_rt_memcpy_async(void *dst, const void *src, size_t bytes, int kind,
                                      void *stream) {
  return INFINI_RT_INVALID_VALUE;
}

InfiniRtStatus infini_rt_memset_async(void *dst, int value, size_t bytes, void *stream) {
  return INFINI_RT_INVALID_VALUE;
}
