// The least that a C++ test needs. It includes no standard header, so as to hide no missing one.
#ifndef TESTS_CPP_RT_CHECK_H_
#define TESTS_CPP_RT_CHECK_H_

bool Register(const char* name, void (*test)());
void Check(bool holds, const char* text, const char* file, int line);

// Counts the calls of `operator new` since the program began.
long Allocations();

// test_rt.py finds the names in the sources, and runs the program once for each.
#define TEST(name)                                                                 \
  static void name();                                                              \
  static const bool name##_registered = Register(#name, name);                     \
  static void name()

#define CHECK(...) Check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

#define CHECK_THROWS(message, ...)                                                 \
  try {                                                                            \
    static_cast<void>(__VA_ARGS__);                                                \
    Check(false, "no exception", __FILE__, __LINE__);                              \
  } catch (const std::exception& error) {                                          \
    Check(error.what() == std::string(message), error.what(), __FILE__, __LINE__); \
  }

#define CHECK_ALLOCATES(count, ...)                                                \
  do {                                                                             \
    const long before = Allocations();                                             \
    __VA_ARGS__;                                                                   \
    Check(Allocations() - before == (count), #__VA_ARGS__, __FILE__, __LINE__);    \
  } while (false)

#define SAME_TYPE(...) static_assert(std::is_same_v<__VA_ARGS__>)

#endif
