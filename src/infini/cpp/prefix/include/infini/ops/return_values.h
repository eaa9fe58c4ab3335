// The `MakeReturnValue` of each operator that has one.
#ifndef INFINI_OPS_RETURN_VALUES_H_
#define INFINI_OPS_RETURN_VALUES_H_

#include "infini/ops/error.h"
#include "infini/ops/types.h"

// Each function makes an output of the caller's own type of tensor, `X`, with `X::Empty`. It reads
// only shapes, and refuses only those from which no shape follows. The call checks the rest.
namespace infini::ops::detail {

template <typename X>
Tensor::Shape ShapeOf(const X& tensor) {
  const auto& shape = tensor.shape();
  return Tensor::Shape(shape.begin(), shape.end());
}

template <typename X>
X EmptyLike(const X& like, const Tensor::Shape& shape) {
  return X::Empty(typename X::Shape(shape.begin(), shape.end()), like.dtype(), like.device());
}

// Writes a shape as Python does.
inline std::string ShapeText(const Tensor::Shape& shape) {
  std::string text;
  for (const Tensor::Size size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

inline void RequireShape(bool holds, const char* rule, const Tensor::Shape& shape) {
  if (!holds) ThrowValueError(rule + (", got shape " + ShapeText(shape)));
}

// Broadcasts two shapes, leaving out the last `skipped` axes of each. Gives nothing if they clash.
inline std::optional<Tensor::Shape> Broadcast(const Tensor::Shape& left, const Tensor::Shape& right,
                                              std::size_t skipped) {
  const bool left_is_longer = left.size() >= right.size();
  const Tensor::Shape& longer = left_is_longer ? left : right;
  const Tensor::Shape& shorter = left_is_longer ? right : left;
  Tensor::Shape shape(longer.begin(), longer.end() - skipped);
  for (std::size_t axis = 0; axis + skipped < shorter.size(); ++axis) {
    Tensor::Size& size = shape[longer.size() - shorter.size() + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) return std::nullopt;
  }
  return shape;
}

struct AddReturnValue {
  template <typename X>
  static X MakeReturnValue(const X& input, const X& other, double /*alpha*/ = 1) {
    const Tensor::Shape left = detail::ShapeOf(input), right = detail::ShapeOf(other);
    if (const auto shape = Broadcast(left, right, 0)) return detail::EmptyLike(input, *shape);
    ThrowValueError("add: `other` needs a shape that broadcasts with " + ShapeText(left) +
                    ", got " + ShapeText(right));
  }
};

// Such a type needs no `Shape` of its own to be used with `Gemm`.
template <typename X, typename = void>
inline constexpr bool kTakesOurShape = false;

template <typename X>
inline constexpr bool kTakesOurShape<
    X, std::void_t<decltype(X::Empty(Tensor::Shape(), std::declval<const X&>().dtype(),
                                     std::declval<const X&>().device()))>> = true;

struct GemmReturnValue {
  template <typename X>
  static X MakeReturnValue(const X& a, const X& b) {
    const Tensor::Shape left = detail::ShapeOf(a), right = detail::ShapeOf(b);
    RequireShape(left.size() >= 2, "gemm: `a` needs rank 2 or more", left);
    RequireShape(right.size() >= 2, "gemm: `b` needs rank 2 or more", right);
    std::optional<Tensor::Shape> shape = Broadcast(left, right, 2);
    if (!shape) {
      const Tensor::Shape batch(left.begin(), left.end() - 2);
      ThrowValueError("gemm: `b` needs leading axes that broadcast with " + ShapeText(batch) +
                      " of `a`, got shape " + ShapeText(right));
    }
    shape->push_back(left[left.size() - 2]);
    shape->push_back(right.back());
    if constexpr (kTakesOurShape<X>) {
      return X::Empty(*std::move(shape), a.dtype(), a.device());
    } else {
      return detail::EmptyLike(a, *shape);
    }
  }
};

struct SiluAndMulReturnValue {
  template <typename X>
  static X MakeReturnValue(const X& input) {
    Tensor::Shape shape = detail::ShapeOf(input);
    RequireShape(!shape.empty(), "silu_and_mul: `input` needs rank 1 or more", shape);
    shape.back() /= 2;
    return detail::EmptyLike(input, shape);
  }
};

struct EmbeddingReturnValue {
  template <typename X>
  static X MakeReturnValue(const X& input, const X& weight) {
    const Tensor::Shape table = detail::ShapeOf(weight);
    RequireShape(table.size() == 2, "embedding: `weight` needs rank 2", table);
    Tensor::Shape shape = detail::ShapeOf(input);
    shape.push_back(table.back());
    return detail::EmptyLike(weight, shape);
  }

  template <typename X>
  static X MakeReturnValue(const X& input, const X& weight,
                           std::optional<std::int64_t> /*padding_idx*/,
                           std::optional<double> /*max_norm*/, double /*norm_type*/,
                           bool /*scale_grad_by_freq*/, bool /*sparse*/) {
    return MakeReturnValue(input, weight);
  }
};

struct ScaledDotProductAttentionReturnValue {
  template <typename X>
  static X MakeReturnValue(const X& query, const X& /*key*/, const X& value) {
    Tensor::Shape shape = detail::ShapeOf(query);
    const Tensor::Shape values = detail::ShapeOf(value);
    RequireShape(shape.size() >= 2, "scaled_dot_product_attention: `query` needs rank 2 or more",
                 shape);
    RequireShape(values.size() >= 2, "scaled_dot_product_attention: `value` needs rank 2 or more",
                 values);
    shape.back() = values.back();
    return detail::EmptyLike(query, shape);
  }

  // The mask's type is not deduced, so that `std::nullopt` and a plain `X` convert to it.
  template <typename X>
  static X MakeReturnValue(const X& query, const X& key, const X& value,
                           const std::optional<std::decay_t<X>>& /*attn_mask*/,
                           double /*dropout_p*/, bool /*is_causal*/,
                           std::optional<double> /*scale*/, bool /*enable_gqa*/) {
    return MakeReturnValue(query, key, value);
  }
};

}  // namespace infini::ops::detail

#endif
