// Reads the name of a measurement from each line of its input, and answers with the seconds that a
// call takes. cpp.py drives it.
#include <infini/ops.h>

#include <chrono>
#include <iostream>
#include <string>

using namespace infini::ops;

namespace {

constexpr int kBatch = 100000, kAtenBatch = 1000, kSides = 20;
float memory[3][(kSides + 1) * (kSides + 1)];

template <typename Function>
double Seconds(int count, Function call) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) call(i);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

double Measure(const std::string& name) {
  const Tensor a(memory[0], {8}), b(memory[1], {8}), out(memory[2], {8});
  const Handle handle;
  const Config config;
  if (name == "once") return Seconds(1, [&](int) { Mul::Call(a, b, out); });
  if (name == "known") return Seconds(kBatch, [&](int) { Mul::Call(a, b, out); });
  if (name == "handle") return Seconds(kBatch, [&](int) { Mul::Call(handle, config, a, b, out); });
  if (name == "aten") return Seconds(kAtenBatch, [&](int) { Abs::Call(a, out); });
  if (name != "shapes") throw std::invalid_argument("there is no measurement called " + name);
  Mul::clear_cache();
  return Seconds(kSides * kSides, [](int i) {
    const std::size_t rows = 2 + i / kSides, columns = 2 + i % kSides;
    const Tensor::Shape shape{rows, columns};
    Mul::Call(Tensor(memory[0], shape), Tensor(memory[1], shape), Tensor(memory[2], shape));
  });
}

}  // namespace

int main() {
  try {
    for (std::string name; std::getline(std::cin, name);) std::cout << Measure(name) << std::endl;
  } catch (const std::exception& error) {
    std::cout << error.what() << std::endl;
    return 1;
  }
}
