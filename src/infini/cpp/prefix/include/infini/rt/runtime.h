// Memory, streams and events on the type of device that the calling thread has chosen.
#ifndef INFINI_RT_RUNTIME_H_
#define INFINI_RT_RUNTIME_H_

#include <cstddef>

#include "infini/rt/cpu/runtime_.h"
#include "infini/rt/device.h"
#include "infini/rt_c.h"

namespace infini::rt {

// A type outside `ActiveDevices` leaves the choice unchanged. Operators go by their tensors.
inline void set_runtime_device_type(Device::Type type) {
  infini_rt_set_device_type(static_cast<int>(type));
}

inline Device::Type runtime_device_type() {
  return static_cast<Device::Type>(infini_rt_device_type());
}

namespace detail {

// The CPU is the only type that a thread can choose.
using ChosenRuntime = Runtime<Device::Type::kCpu>;

}  // namespace detail

// `infini/rt_c.h` says what each function does. None throws.
namespace runtime {

using Error = detail::ChosenRuntime::Error;
using MemcpyKind = detail::ChosenRuntime::MemcpyKind;
using Stream = detail::ChosenRuntime::Stream;
using Event = detail::ChosenRuntime::Event;

inline constexpr Error kSuccess = detail::ChosenRuntime::kSuccess;
inline constexpr MemcpyKind kMemcpyHostToHost = detail::ChosenRuntime::kMemcpyHostToHost;
inline constexpr MemcpyKind kMemcpyHostToDevice = detail::ChosenRuntime::kMemcpyHostToDevice;
inline constexpr MemcpyKind kMemcpyDeviceToHost = detail::ChosenRuntime::kMemcpyDeviceToHost;
inline constexpr MemcpyKind kMemcpyDeviceToDevice = detail::ChosenRuntime::kMemcpyDeviceToDevice;

inline Error SetDevice(int index) { return detail::ChosenRuntime::SetDevice(index); }
inline Error GetDevice(int* index) { return detail::ChosenRuntime::GetDevice(index); }
inline Error GetDeviceCount(int* count) { return detail::ChosenRuntime::GetDeviceCount(count); }
inline Error DeviceSynchronize() { return detail::ChosenRuntime::DeviceSynchronize(); }

inline Error Malloc(void** memory, std::size_t bytes) {
  return detail::ChosenRuntime::Malloc(memory, bytes);
}
inline Error MallocHost(void** memory, std::size_t bytes) {
  return detail::ChosenRuntime::MallocHost(memory, bytes);
}
inline Error Free(void* memory) { return detail::ChosenRuntime::Free(memory); }
inline Error FreeHost(void* memory) { return detail::ChosenRuntime::FreeHost(memory); }
inline Error MemGetInfo(std::size_t* available, std::size_t* total) {
  return detail::ChosenRuntime::MemGetInfo(available, total);
}
inline Error Memcpy(void* dst, const void* src, std::size_t bytes, MemcpyKind kind) {
  return detail::ChosenRuntime::Memcpy(dst, src, bytes, kind);
}
inline Error Memset(void* dst, int value, std::size_t bytes) {
  return detail::ChosenRuntime::Memset(dst, value, bytes);
}

inline Error MallocAsync(void** memory, std::size_t bytes, Stream stream) {
  return detail::ChosenRuntime::MallocAsync(memory, bytes, stream);
}
inline Error FreeAsync(void* memory, Stream stream) {
  return detail::ChosenRuntime::FreeAsync(memory, stream);
}
inline Error MemcpyAsync(void* dst, const void* src, std::size_t bytes, MemcpyKind kind,
                         Stream stream) {
  return detail::ChosenRuntime::MemcpyAsync(dst, src, bytes, kind, stream);
}
inline Error MemsetAsync(void* dst, int value, std::size_t bytes, Stream stream) {
  return detail::ChosenRuntime::MemsetAsync(dst, value, bytes, stream);
}

inline Error StreamCreate(Stream* stream) { return detail::ChosenRuntime::StreamCreate(stream); }
inline Error StreamDestroy(Stream stream) { return detail::ChosenRuntime::StreamDestroy(stream); }
inline Error StreamSynchronize(Stream stream) {
  return detail::ChosenRuntime::StreamSynchronize(stream);
}
inline Error StreamWaitEvent(Stream stream, Event event, unsigned int flags) {
  return detail::ChosenRuntime::StreamWaitEvent(stream, event, flags);
}

inline Error EventCreate(Event* event) { return detail::ChosenRuntime::EventCreate(event); }
inline Error EventCreateWithFlags(Event* event, unsigned int flags) {
  return detail::ChosenRuntime::EventCreateWithFlags(event, flags);
}
inline Error EventRecord(Event event, Stream stream) {
  return detail::ChosenRuntime::EventRecord(event, stream);
}
inline Error EventQuery(Event event) { return detail::ChosenRuntime::EventQuery(event); }
inline Error EventSynchronize(Event event) {
  return detail::ChosenRuntime::EventSynchronize(event);
}
inline Error EventElapsedTime(float* ms, Event start, Event end) {
  return detail::ChosenRuntime::EventElapsedTime(ms, start, end);
}
inline Error EventDestroy(Event event) { return detail::ChosenRuntime::EventDestroy(event); }

}  // namespace runtime
}  // namespace infini::rt

#endif
