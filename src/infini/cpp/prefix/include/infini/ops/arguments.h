// Converts the arguments of an operator to values of the C interface.
#ifndef INFINI_OPS_ARGUMENTS_H_
#define INFINI_OPS_ARGUMENTS_H_

#include "infini/ops/c_types.h"
#include "infini/ops/packed_weight.h"

namespace infini::ops::detail {

// Holds what the C value of a `T` points to. The value also borrows from the `T` itself.
template <typename T>
class Storage {
 public:
  InfiniOpsValue Store(const T& argument) {
    InfiniOpsValue value = infini_ops_none();
    if constexpr (std::is_same_v<T, std::string>) {
      value = infini_ops_string(argument.data(), argument.size());
    } else if constexpr (std::is_same_v<T, DataType>) {
      value.kind = INFINI_OPS_DTYPE;
      value.as.dtype = ToC(argument);
    } else if constexpr (std::is_same_v<T, bool>) {
      value = infini_ops_bool(argument);
    } else if constexpr (std::is_floating_point_v<T>) {
      value = infini_ops_float(static_cast<double>(argument));
    } else if constexpr (std::is_unsigned_v<T>) {
      value.kind = INFINI_OPS_UINT;
      value.as.unsigned_integer = argument;
    } else {
      value = infini_ops_int(argument);
    }
    return value;
  }
};

template <>
class Storage<Tensor> {
 public:
  InfiniOpsValue Store(const Tensor& argument) {
    tensor_ = ToC(argument);
    return infini_ops_tensor(&tensor_);
  }

 private:
  InfiniOpsTensor tensor_;
};

template <typename T>
class Storage<std::optional<T>> {
 public:
  InfiniOpsValue Store(const std::optional<T>& argument) {
    return argument ? present_.Store(*argument) : infini_ops_none();
  }

 private:
  Storage<T> present_;
};

// An uninitialized array, which is on the heap only if it is long.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { delete[] heap_; }

  // This may be called once.
  T* Allocate(std::size_t count) { return count <= kInline ? inline_ : (heap_ = new T[count]); }

 private:
  static constexpr std::size_t kInline = 16;

  T inline_[kInline];
  T* heap_ = nullptr;
};

template <typename T>
class Storage<std::vector<T>> {
 public:
  InfiniOpsValue Store(const std::vector<T>& argument) {
    const std::size_t count = argument.size();
    Storage<T>* const items = items_.Allocate(count);
    InfiniOpsValue* const values = values_.Allocate(count);
    for (std::size_t i = 0; i < count; ++i) values[i] = items[i].Store(argument[i]);
    return infini_ops_list(values, count);
  }

 private:
  Buffer<Storage<T>> items_;
  Buffer<InfiniOpsValue> values_;
};

template <>
class Storage<PackedWeight> {
 public:
  InfiniOpsValue Store(const PackedWeight& argument) {
    values_[0] = data_.Store(argument.data());
    values_[1] = order_.Store(argument.order());
    values_[2] = infini_ops_string(argument.format().data(), argument.format().size());
    values_[3] = infini_ops_int(argument.rows());
    values_[4] = infini_ops_int(argument.columns());
    return infini_ops_list(values_, 5);
  }

 private:
  Storage<Tensor> data_;
  Storage<std::optional<Tensor>> order_;
  InfiniOpsValue values_[5];
};

// A temporary whose C value lasts until the end of the statement that makes it.
template <typename T>
class Argument {
 public:
  explicit Argument(const T& argument) : argument_(argument) {}

  operator InfiniOpsValue() && { return storage_.Store(argument_); }

 private:
  const T& argument_;
  Storage<T> storage_;
};

// Prepares an argument for overload resolution. A tensor-like would be ambiguous between a tensor
// and an optional one, and a string literal would become a `bool`.
template <typename T>
decltype(auto) Normalize(const T& argument) {
  if constexpr (std::is_same_v<T, Tensor> || std::is_same_v<T, std::string>) {
    return argument;
  } else if constexpr (std::is_convertible_v<const T&, Tensor>) {
    return Tensor(argument);
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    static_assert(!std::is_null_pointer_v<T>, "an absent argument is `std::nullopt`");
    return std::string(std::string_view(argument));
  } else {
    static_assert(!std::is_pointer_v<std::decay_t<T>>, "no operator takes a pointer");
    return argument;
  }
}

}  // namespace infini::ops::detail

#endif
