// Runs the test that the argument names.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

#include "check.h"

namespace {

struct Test {
  const char* name;
  void (*run)();
} tests[100];

int test_count, failures;
thread_local long allocations;

}  // namespace

bool Register(const char* name, void (*test)()) {
  tests[test_count++] = {name, test};
  return true;
}

void Check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  ++failures;
  std::fprintf(stderr, "%s:%d: %s\n", file, line, text);
}

long Allocations() { return allocations; }

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

int main(int, char** arguments) {
  for (int i = 0; i < test_count; ++i) {
    if (std::strcmp(tests[i].name, arguments[1]) != 0) continue;
    tests[i].run();
    return failures > 0;
  }
  return 2;
}
