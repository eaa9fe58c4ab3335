#include "check.h"

#include <cstdio>
#include <map>

namespace {

std::map<std::string, void (*)()>& Tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

bool has_failed = false;

}  // namespace

bool Register(const char* name, void (*test)()) { return Tests().emplace(name, test).second; }

void Check(bool holds, const char* file, int line, const std::string& text) {
  if (!holds) std::printf("%s:%d: failed: %s\n", file, line, text.c_str());
  has_failed |= !holds;
}

void CheckText(const std::string& got, const std::string& wanted, const char* file, int line) {
  Check(got == wanted, file, line, "got\n  " + got + "\ninstead of\n  " + wanted);
}

int main(int count, char** names) {
  for (int i = 1; i < count; ++i) Tests().at(names[i])();
  return has_failed;
}
