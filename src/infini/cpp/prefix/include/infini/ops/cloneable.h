// A base for the classes that extend `Handle` or `Config`.
#ifndef INFINI_OPS_CLONEABLE_H_
#define INFINI_OPS_CLONEABLE_H_

#include "infini/rt/standard_headers.h"

namespace infini::ops {

// Derives from `Base`, and makes `Clone()` copy the whole `Derived`.
template <typename Base, typename Derived>
class Cloneable : public Base {
 public:
  using Pointer = decltype(std::declval<const Base&>().Clone());
  using Base::Base;

  Pointer Clone() const override {
    return std::make_unique<Derived>(static_cast<const Derived&>(*this));
  }
};

}  // namespace infini::ops

#endif
