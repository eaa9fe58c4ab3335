// The CPU's runtime. `infini/rt_c.h` says what each function does.
#ifndef INFINI_RT_CPU_RUNTIME_H_
#define INFINI_RT_CPU_RUNTIME_H_

#include <cstddef>

#include "infini/rt/device.h"
#include "infini/rt_c.h"

namespace infini::rt {
namespace runtime {

// It is defined for each of `ActiveDevices`, and ignores the thread's choice of device type.
template <Device::Type>
struct Runtime;

template <>
struct Runtime<Device::Type::kCpu> {
  using Error = int;
  using MemcpyKind = int;
  using Stream = void*;
  using Event = void*;

  static constexpr Device::Type kDeviceType = Device::Type::kCpu;

  static constexpr Error kSuccess = INFINI_RT_OK;
  static constexpr Error kErrorInvalidValue = INFINI_RT_INVALID_VALUE;
  static constexpr Error kErrorMemoryAllocation = INFINI_RT_OUT_OF_MEMORY;

  static constexpr MemcpyKind kMemcpyHostToHost = INFINI_RT_HOST_TO_HOST;
  static constexpr MemcpyKind kMemcpyHostToDevice = INFINI_RT_HOST_TO_DEVICE;
  static constexpr MemcpyKind kMemcpyDeviceToHost = INFINI_RT_DEVICE_TO_HOST;
  static constexpr MemcpyKind kMemcpyDeviceToDevice = INFINI_RT_DEVICE_TO_DEVICE;
  // An older InfiniRT had these names.
  static constexpr MemcpyKind MemcpyHostToDevice = kMemcpyHostToDevice;
  static constexpr MemcpyKind MemcpyDeviceToHost = kMemcpyDeviceToHost;

  static Error SetDevice(int index) { return infini_rt_set_device(index); }
  static Error GetDevice(int* index) { return infini_rt_get_device(index); }
  static Error GetDeviceCount(int* count) { return infini_rt_get_device_count(count); }
  static Error DeviceSynchronize() { return infini_rt_device_synchronize(); }

  static Error Malloc(void** memory, std::size_t bytes) { return infini_rt_malloc(memory, bytes); }
  static Error MallocHost(void** memory, std::size_t bytes) {
    return infini_rt_malloc_host(memory, bytes);
  }
  static Error Free(void* memory) { return infini_rt_free(memory); }
  static Error FreeHost(void* memory) { return infini_rt_free_host(memory); }
  static Error MemGetInfo(std::size_t* available, std::size_t* total) {
    return infini_rt_mem_get_info(available, total);
  }
  static Error Memcpy(void* dst, const void* src, std::size_t bytes, MemcpyKind kind) {
    return infini_rt_memcpy(dst, src, bytes, kind);
  }
  static Error Memset(void* dst, int value, std::size_t bytes) {
    return infini_rt_memset(dst, value, bytes);
  }

  static Error MallocAsync(void** memory, std::size_t bytes, Stream stream) {
    return infini_rt_malloc_async(memory, bytes, stream);
  }
  static Error FreeAsync(void* memory, Stream stream) {
    return infini_rt_free_async(memory, stream);
  }
  static Error MemcpyAsync(void* dst, const void* src, std::size_t bytes, MemcpyKind kind,
                           Stream stream) {
    return infini_rt_memcpy_async(dst, src, bytes, kind, stream);
  }
  static Error MemsetAsync(void* dst, int value, std::size_t bytes, Stream stream) {
    return infini_rt_memset_async(dst, value, bytes, stream);
  }

  static Error StreamCreate(Stream* stream) { return infini_rt_stream_create(stream); }
  static Error StreamDestroy(Stream stream) { return infini_rt_stream_destroy(stream); }
  static Error StreamSynchronize(Stream stream) { return infini_rt_stream_synchronize(stream); }
  static Error StreamWaitEvent(Stream stream, Event event, unsigned int flags) {
    return infini_rt_stream_wait_event(stream, event, flags);
  }

  static Error EventCreate(Event* event) { return infini_rt_event_create(event, 0); }
  static Error EventCreateWithFlags(Event* event, unsigned int flags) {
    return infini_rt_event_create(event, flags);
  }
  static Error EventRecord(Event event, Stream stream) {
    return infini_rt_event_record(event, stream);
  }
  static Error EventQuery(Event event) { return infini_rt_event_query(event); }
  static Error EventSynchronize(Event event) { return infini_rt_event_synchronize(event); }
  static Error EventElapsedTime(float* ms, Event start, Event end) {
    return infini_rt_event_elapsed_time(ms, start, end);
  }
  static Error EventDestroy(Event event) { return infini_rt_event_destroy(event); }
};

}  // namespace runtime

using runtime::Runtime;

}  // namespace infini::rt

#endif
