// Calls a C++ function, given by its address, as an operator of torch's dispatcher. torch then
// converts the Python arguments, releases the GIL, and turns C++ exceptions into Python's.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace infini {
namespace {  // Several glue libraries share a process, and must not share these definitions.

template <class T, class... Candidates>
constexpr bool is_one_of = (std::is_same_v<T, Candidates> || ...);

// Such as a status code. `c10::IValue` takes only some of these as they are.
template <class T>
constexpr bool is_whole_number =
    (std::is_integral_v<T> || std::is_enum_v<T>) && !is_one_of<T, bool, c10::ScalarType>;

template <class T>
struct Argument {
  static T read(const c10::IValue& value) {
    if constexpr (is_one_of<T, bool, std::string, at::Tensor, at::Generator, c10::Device,
                            c10::Scalar, c10::ScalarType, c10::SymInt>) {
      return value.to<T>();
    } else if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(value.toInt());
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(value.toScalar().toLong());
    } else if constexpr (std::is_integral_v<T>) {
      int64_t number = value.toInt();
      bool fits = static_cast<int64_t>(static_cast<T>(number)) == number &&
                  (std::is_signed_v<T> || number >= 0);
      TORCH_CHECK_VALUE(fits, number, " does not fit its C++ parameter of ", 8 * sizeof(T), " bits");
      return static_cast<T>(number);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(value.toDouble());
    } else {  // A vendor's own number, such as `__half`.
      return T(static_cast<float>(value.toScalar().toDouble()));
    }
  }
};

template <class T>
struct Argument<std::optional<T>> {
  static std::optional<T> read(const c10::IValue& value) {
    if (value.isNone()) return std::nullopt;
    return Argument<std::remove_const_t<T>>::read(value);
  }
};

template <class T>
struct Argument<std::vector<T>> {
  static std::vector<T> read(const c10::IValue& value) {
    std::vector<T> items;
    for (const c10::IValue& item : value.toListRef()) items.push_back(Argument<T>::read(item));
    return items;
  }
};

// The operator's arguments are the address, a number of calls, and the function's own. More than
// one call is made only to time the function with nothing around it.
template <class Function, class... Held>
class Glue {
 public:
  Glue(const char* scope, const char* schema)
      : library_(torch::Library::FRAGMENT, scope, std::nullopt, __FILE__, __LINE__) {
    library_.def(schema, torch::CppFunction::makeFromBoxedFunction<&run>());
  }

 private:
  static constexpr size_t kArguments = 2 + sizeof...(Held);

  static void run(const c10::OperatorHandle&, c10::Stack* stack) {
    auto first = stack->end() - kArguments;
    c10::IValue result;
    for (int64_t calls = first[1].toInt(); calls > 0; calls--)
      result = call(&*first, std::index_sequence_for<Held...>());
    stack->erase(first, stack->end());
    stack->push_back(std::move(result));
  }

  template <size_t... index>
  static c10::IValue call(const c10::IValue* arguments, std::index_sequence<index...>) {
    auto function = reinterpret_cast<Function*>(arguments[0].toInt());
    // These are copies, so a function that assigns to an `at::Tensor&` leaves the caller's alone.
    std::tuple<Held...> held{Argument<Held>::read(arguments[2 + index])...};
    using Result = std::decay_t<decltype(std::apply(function, held))>;
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, held);
      return {};
    } else if constexpr (is_whole_number<Result>) {
      return static_cast<int64_t>(std::apply(function, held));
    } else {
      return std::apply(function, held);
    }
  }

  torch::Library library_;
};

}  // namespace
}  // namespace infini
