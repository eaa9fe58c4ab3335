// A C++ program in which the library has to start Python. See test_programs.py.
#include <base/abs.h>
#include <base/mul.h>
#include <base/silu.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <clocale>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

using namespace infini::ops;

#define CHECK(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "line %d failed\n", __LINE__), _exit(1)))

namespace {

void CheckSilu(std::size_t size) {
  std::vector<float> x(size), out(size);
  for (std::size_t i = 0; i < size; ++i) x[i] = static_cast<float>(i % 64) / 8 - 4;
  Silu::Call(Tensor(x.data(), {size}), Tensor(out.data(), {size}));
  for (std::size_t i = 0; i < size; ++i) {
    CHECK(std::abs(out[i] - x[i] / (1 + std::exp(-static_cast<double>(x[i])))) < 1e-5);
  }
}

// Each dtype has a kernel of its own, so this uses LLVM.
template <typename T>
void CheckSquare(DataType dtype) {
  T x[] = {2, 3};
  const Tensor tensor(x, {2}, dtype);
  Mul::Call(tensor, tensor, tensor);
  CHECK(x[0] == 4 && x[1] == 9);
}

void Twice() {
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      CheckSilu(8);
      std::puts("right");
    } catch (const std::exception& error) {
      std::puts(error.what());
    }
  }
}

std::vector<void (*)(int)> Handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < 32; ++number) {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

void Settings() {
  std::signal(SIGINT, SIG_DFL);
  std::signal(SIGTERM, [](int) {});
  const auto handlers = Handlers();
  const std::string locale = std::setlocale(LC_ALL, nullptr);
  std::vector<std::string> variables;
  for (char** entry = environ; *entry; ++entry) variables.push_back(*entry);
  std::fesetround(FE_UPWARD);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  CHECK(chdir("/") == 0);
  CheckSilu(1 << 16);
  CHECK(std::fegetround() == FE_UPWARD);
  for (std::size_t i = 0; i < variables.size(); ++i) CHECK(variables[i] == environ[i]);
  CHECK(!environ[variables.size()]);
  std::fesetenv(FE_DFL_ENV);

  float x[] = {-1, 2};  // ATen's operators import torch, and that imports `signal`.
  const auto call = [&] { Abs::Call(Tensor(x, {2}), Tensor(x, {2})); };
  for (int turn = 0; turn < 3; ++turn) std::thread(call).join(), call();
  CHECK(x[0] == 1 && x[1] == 2);
  CHECK(Handlers() == handlers);
  CHECK(std::setlocale(LC_ALL, nullptr) == locale);
  sigset_t blocked;
  sigemptyset(&blocked);
  pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
  CHECK(sigisemptyset(&blocked));
  std::printf("buffered");
}

// The first call finds no free descriptor, and the others are interrupted all the time.
void Adversity() {
  rlimit usual, none = {};
  getrlimit(RLIMIT_NOFILE, &usual);
  none.rlim_max = usual.rlim_max;
  setrlimit(RLIMIT_NOFILE, &none);
  try {
    CheckSilu(8);
  } catch (const std::exception&) {
    setrlimit(RLIMIT_NOFILE, &usual);
  }
  static const pthread_t main_thread = pthread_self();
  struct sigaction action = {};
  action.sa_handler = [](int) { CHECK(pthread_equal(pthread_self(), main_thread)); };
  sigaction(SIGALRM, &action, nullptr);
  const itimerval often = {{0, 200}, {0, 200}};
  setitimer(ITIMER_REAL, &often, nullptr);
  for (std::size_t size = 1; size < 50; ++size) CheckSilu(size);
}

void SmallStack() {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  CHECK(pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN + (24 << 10)) == 0);
  const auto call = [](void*) -> void* { return CheckSilu(8), nullptr; };
  pthread_t thread;
  CHECK(pthread_create(&thread, &attributes, call, nullptr) == 0);
  pthread_join(thread, nullptr);
  CheckSilu(9);
}

// All start with a miss, and then mix hits, misses, errors and threaded work.
void Threads() {
  std::vector<std::thread> threads;
  for (std::size_t number = 0; number < 8; ++number) {
    threads.emplace_back([number] {
      for (std::size_t turn = 0; turn < 100; ++turn) {
        CheckSilu(turn % 50 == 49 ? 1 << 15 : turn % 4 ? 1 + turn % 7 : 8 + number + turn);
        if (turn % 67 == number) Silu::clear_cache();
        if (turn % 40) continue;
        try {
          Silu::Call(Tensor(&turn, {1}), Tensor(&turn, {100 + number}));
          CHECK(false);
        } catch (const std::exception& error) {
          CHECK(std::strstr(error.what(), std::to_string(100 + number).c_str()));
        }
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void Fork(std::size_t size) {
  const pid_t child = fork();
  if (!child) CheckSilu(size), _exit(0);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// Forks while another thread starts Python, while it plans, and when all is quiet.
void Forks() {
  std::atomic<std::size_t> size{1};
  std::atomic<bool> is_done{false};
  std::thread planner([&] {
    while (!is_done) CheckSilu(++size);
  });
  usleep(100 * 1000);
  Fork(1 << 16);
  while (size < 10) usleep(1000);
  Fork(1 << 16);
  is_done = true;
  planner.join();
  Fork(1 << 16);
}

// It is made before LLVM is loaded, so it is destroyed after LLVM's own objects.
struct Last {
  ~Last() {
    if (!is_wanted) return;
    CheckSilu(8);
    CheckSquare<std::int16_t>(DataType::kInt16);
    std::printf("last");
  }
  bool is_wanted = false;
} last;

void Exit() {
  CheckSilu(8);
  CheckSquare<double>(DataType::kFloat64);
  last.is_wanted = true;
  std::thread([] {
    for (std::size_t size = 1;; ++size) CheckSilu(size);
  }).detach();
  usleep(20 * 1000);
  std::exit(3);
}

void ExitDuringImport() {
  CheckSilu(8);
  std::thread([] {
    float x = 1;
    try {
      Abs::Call(Tensor(&x, {1}), Tensor(&x, {1}));
    } catch (const std::exception&) {  // Python may have ended between its plan and its run.
    }
  }).detach();
  usleep(300 * 1000);
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> scenarios = {
      {"twice", Twice},     {"settings", Settings}, {"small_stack", SmallStack},
      {"threads", Threads}, {"forks", Forks},       {"exit", Exit},
      {"adversity", Adversity}, {"exit_during_import", ExitDuringImport}};
  if (scenarios.count(arguments[1])) scenarios.at(arguments[1])();
  return scenarios.count(arguments[1]) ? 0 : 2;
}
