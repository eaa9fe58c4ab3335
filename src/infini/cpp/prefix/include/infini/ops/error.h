// The exception that operators throw.
#ifndef INFINI_OPS_ERROR_H_
#define INFINI_OPS_ERROR_H_

#include <stdexcept>
#include <string>

#include "infini/ops_c.h"

namespace infini::ops {

// `what()` is the message that Python gives. The class is always exported, so that one shared
// object can catch what another throws.
class __attribute__((visibility("default"))) OperatorError : public std::runtime_error {
 public:
  OperatorError(InfiniOpsStatus status, const char* message)
      : std::runtime_error(message), status_(status) {}

  // Stands for the type of Python's exception, as `INFINI_OPS_VALUE_ERROR` does for `ValueError`.
  InfiniOpsStatus status() const noexcept { return status_; }

 private:
  InfiniOpsStatus status_;
};

namespace detail {

[[noreturn, gnu::cold]] inline void ThrowLastError(InfiniOpsStatus status) {
  throw OperatorError(status, infini_ops_error());
}

[[noreturn, gnu::cold]] inline void ThrowValueError(const std::string& message) {
  throw OperatorError(INFINI_OPS_VALUE_ERROR, message.c_str());
}

inline void CheckStatus(InfiniOpsStatus status) {
  if (status != INFINI_OPS_OK) ThrowLastError(status);
}

}  // namespace detail
}  // namespace infini::ops

#endif
