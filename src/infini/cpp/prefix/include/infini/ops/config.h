// The choice of an implementation.
#ifndef INFINI_OPS_CONFIG_H_
#define INFINI_OPS_CONFIG_H_

#include "infini/ops/cloneable.h"

namespace infini::ops {

// Names a slot. A new one names slot 0, even for an operator that lacks it.
class Config {
 public:
  Config() = default;
  Config(const Config&) = default;
  Config& operator=(const Config&) = default;
  virtual ~Config() = default;

  virtual std::unique_ptr<Config> Clone() const { return std::make_unique<Config>(*this); }

  std::size_t implementation_index() const { return implementation_index_; }
  void set_implementation_index(std::size_t index) { implementation_index_ = index; }

 private:
  std::size_t implementation_index_ = 0;
};

}  // namespace infini::ops

#endif
