// The runtime, through `Runtime<kCpu>` and through the functions that follow the thread's choice.
#include <infini/rt/cpu/runtime_.h>

using Cpu = infini::rt::runtime::Runtime<infini::rt::Device::Type::kCpu>;
static_assert(Cpu::kDeviceType == infini::rt::Device::Type::kCpu);

#include <infini/rt/runtime.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include <cmath>

#include "check.h"

using namespace infini::rt;
using namespace infini::rt::runtime;

SAME_TYPE(Cpu, infini::rt::Runtime<Device::Type::kCpu>);
SAME_TYPE(Cpu, Runtime<Device::Type::kCpu>);
SAME_TYPE(std::tuple<Error, MemcpyKind, Stream, Event>, std::tuple<int, int, void*, void*>);
SAME_TYPE(std::tuple<Cpu::Error, Cpu::Stream, Cpu::Event>, std::tuple<int, void*, void*>);
static_assert(kSuccess == 0 && kMemcpyHostToHost == 0 && kMemcpyHostToDevice == 1);
static_assert(kMemcpyDeviceToHost == 2 && kMemcpyDeviceToDevice == 3);
static_assert(Cpu::kSuccess == 0 && Cpu::kMemcpyHostToHost == 0 && Cpu::kMemcpyHostToDevice == 1);
static_assert(Cpu::kMemcpyDeviceToHost == 2 && Cpu::kMemcpyDeviceToDevice == 3);
static_assert(Cpu::MemcpyHostToDevice == 1 && Cpu::MemcpyDeviceToHost == 2);
static_assert(Cpu::kErrorInvalidValue == 1 && Cpu::kErrorMemoryAllocation == 2);

// Makes the call in both ways.
#define GIVES(status, ...) CHECK(Cpu::__VA_ARGS__ == status && runtime::__VA_ARGS__ == status)

static void InAnotherThread(void* (*function)(void*), void* argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, nullptr, function, argument) == 0);
  pthread_join(thread, nullptr);
}

TEST(an_inactive_device_type_is_not_chosen) {
  const auto choose = [](void*) -> void* {
    CHECK(runtime_device_type() == Device::Type::kCpu);
    for (int type = -1; type <= 10; ++type) {
      set_runtime_device_type(static_cast<Device::Type>(type));
      CHECK(runtime_device_type() == Device::Type::kCpu);
    }
    return nullptr;
  };
  choose(nullptr);
  InAnotherThread(choose, nullptr);
}

TEST(there_is_one_device) {
  int index = -1, count = -1;
  GIVES(0, SetDevice(0));
  GIVES(1, SetDevice(1));
  GIVES(1, SetDevice(-1));
  GIVES(0, GetDevice(&index));
  GIVES(0, GetDeviceCount(&count));
  CHECK(index == 0 && count == 1);
  GIVES(1, GetDevice(nullptr));
  GIVES(1, GetDeviceCount(nullptr));
  GIVES(0, DeviceSynchronize());
  Cpu::DeviceSynchronize();  // A dropped result must not warn.
}

TEST(memory_is_allocated_and_freed) {
  for (const auto allocate : {Malloc, MallocHost}) {
    void* memory = nullptr;
    CHECK(allocate(&memory, 100) == 0);
    CHECK(reinterpret_cast<std::uintptr_t>(memory) % alignof(std::max_align_t) == 0);
    std::memset(memory, 1, 100);
    InAnotherThread([](void* given) -> void* { return CHECK(Free(given) == 0), nullptr; }, memory);
    CHECK(allocate(&memory, 0) == 0 && FreeHost(memory) == 0);
    CHECK(allocate(&memory, SIZE_MAX) == 2 && memory == nullptr);
    CHECK(allocate(nullptr, 1) == 1);
  }
  GIVES(0, Free(nullptr));
  GIVES(0, FreeHost(nullptr));
}

TEST(the_systems_memory_is_reported) {
  std::size_t available = 0, total = 0;
  GIVES(0, MemGetInfo(&available, &total));
  // A container may report its own limit, which is lower.
  const auto physical = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  CHECK(available > 0 && available <= total && total > (64u << 20) && total <= physical);
  GIVES(1, MemGetInfo(nullptr, &total));
  GIVES(1, MemGetInfo(&available, nullptr));
}

TEST(bytes_are_copied_and_filled) {
  for (MemcpyKind kind = 0; kind < 4; ++kind) {
    char text[] = "......";
    GIVES(0, Memcpy(text, "abcd", 3, kind));
    GIVES(0, Memset(text + 4, 'x', 1));
    GIVES(1, Memcpy(text, nullptr, 1, kind));
    GIVES(1, Memcpy(nullptr, text, 1, kind));
    GIVES(0, Memcpy(nullptr, nullptr, 0, kind));
    CHECK(std::strcmp(text, "abc.x.") == 0);
  }
  GIVES(1, Memset(nullptr, 0, 1));
  GIVES(0, Memset(nullptr, 0, 0));
}

TEST(asynchronous_functions_fail_and_do_nothing) {
  char text[] = "..";
  void* memory = text;
  GIVES(1, MemcpyAsync(text, "a", 1, kMemcpyHostToDevice, nullptr));
  GIVES(1, MemcpyAsync(text, "a", 0, kMemcpyHostToDevice, nullptr));
  GIVES(1, MemsetAsync(text, 'a', 1, nullptr));
  GIVES(1, MallocAsync(&memory, 1, nullptr));
  GIVES(1, FreeAsync(memory, nullptr));
  CHECK(memory == text && std::strcmp(text, "..") == 0);
}

TEST(streams_are_null) {
  Stream stream = &stream;
  GIVES(0, StreamCreate(&stream));
  CHECK(stream == nullptr);
  GIVES(1, StreamCreate(nullptr));
  for (Stream given : {stream, static_cast<Stream>(&stream)}) {
    GIVES(0, StreamSynchronize(given));
    GIVES(0, StreamWaitEvent(given, given, 7));
    GIVES(0, StreamDestroy(given));
  }
}

TEST(events_hold_the_time) {
  Event start = nullptr, end = nullptr;
  CHECK(EventCreate(&start) == 0 && start);
  const timespec pause = {0, 2'000'000};
  nanosleep(&pause, nullptr);
  CHECK(EventCreateWithFlags(&end, 3) == 0 && end);
  float ms = 0;
  GIVES(0, EventElapsedTime(&ms, start, end));
  CHECK(ms >= 2 && ms == static_cast<float>(std::round(double{ms} * 1000) / 1000));
  nanosleep(&pause, nullptr);
  GIVES(0, EventRecord(start, nullptr));
  GIVES(0, EventElapsedTime(&ms, start, end));
  CHECK(ms <= -2);
  GIVES(0, EventQuery(end));
  GIVES(0, EventSynchronize(end));
  GIVES(1, EventElapsedTime(nullptr, start, end));
  GIVES(1, EventElapsedTime(&ms, nullptr, end));
  GIVES(1, EventElapsedTime(&ms, start, nullptr));
  CHECK(EventDestroy(start) == 0 && EventDestroy(end) == 0);
}

TEST(null_events_are_invalid) {
  GIVES(1, EventCreate(nullptr));
  GIVES(1, EventCreateWithFlags(nullptr, 0));
  GIVES(1, EventRecord(nullptr, nullptr));
  GIVES(1, EventQuery(nullptr));
  GIVES(1, EventSynchronize(nullptr));
  GIVES(0, EventDestroy(nullptr));
}
