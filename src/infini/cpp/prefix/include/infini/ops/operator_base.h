// The state that every operator has.
#ifndef INFINI_OPS_OPERATOR_BASE_H_
#define INFINI_OPS_OPERATOR_BASE_H_

#include "infini/ops/config.h"
#include "infini/ops/handle.h"
#include "infini/ops/types.h"

namespace infini::ops {

class OperatorBase {
 public:
  virtual ~OperatorBase() = default;

  // How much scratch memory the operator asks for.
  virtual std::size_t workspace_size_in_bytes() const { return 0; }

  void set_handle(const Handle& handle) { handle_ptr_ = handle.Clone(); }
  void set_config(const Config& config) { config_ptr_ = config.Clone(); }
  void set_stream(void* stream) { stream_ = stream; }
  void set_workspace(void* workspace) { workspace_ = workspace; }
  void set_workspace_size_in_bytes(std::size_t size) { workspace_size_in_bytes_ = size; }

 protected:
  std::unique_ptr<Handle> handle_ptr_;
  std::unique_ptr<Config> config_ptr_;
  void* stream_ = nullptr;
  void* workspace_ = nullptr;
  std::size_t workspace_size_in_bytes_ = 0;
};

template <typename Key, Device::Type device_type = Device::Type::kCount,
          std::size_t implementation_index = 0>
class Operator;

}  // namespace infini::ops

#endif
