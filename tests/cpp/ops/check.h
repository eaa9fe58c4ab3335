// A program of `TEST`s, which runs those that its arguments name.
#ifndef TESTS_OPS_CHECK_H_
#define TESTS_OPS_CHECK_H_

#include <infini/ops/error.h>

#include <string>

bool Register(const char* name, void (*test)());
void Check(bool holds, const char* file, int line, const std::string& text);
void CheckText(const std::string& got, const std::string& wanted, const char* file, int line);

#define TEST(name)                                         \
  static void name();                                      \
  static const bool name##_exists = Register(#name, name); \
  static void name()
#define CHECK(...) Check((__VA_ARGS__), __FILE__, __LINE__, #__VA_ARGS__)
#define CHECK_TEXT(got, wanted) CheckText(got, wanted, __FILE__, __LINE__)

// Gives the status and the message of what the statement throws, as in "1 add: ...".
#define REFUSAL(...)                                              \
  [&]() -> std::string {                                          \
    try {                                                         \
      __VA_ARGS__;                                                \
    } catch (const infini::ops::OperatorError& error) {           \
      return std::to_string(error.status()) + " " + error.what(); \
    }                                                             \
    return "nothing was thrown";                                  \
  }()

#endif
