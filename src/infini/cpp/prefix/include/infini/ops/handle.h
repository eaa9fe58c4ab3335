// The resources of a call.
#ifndef INFINI_OPS_HANDLE_H_
#define INFINI_OPS_HANDLE_H_

#include "infini/ops/cloneable.h"

namespace infini::ops {

// Borrows a stream, which CPU ignores, and scratch memory, which only a program's own operators
// use. A null stream is the device's default one.
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = default;
  Handle& operator=(const Handle&) = default;
  virtual ~Handle() = default;

  virtual std::unique_ptr<Handle> Clone() const { return std::make_unique<Handle>(*this); }

  void* stream() const { return stream_; }
  void set_stream(void* stream) { stream_ = stream; }

  void* workspace() const { return workspace_; }
  void set_workspace(void* workspace) { workspace_ = workspace; }

  std::size_t workspace_size_in_bytes() const { return workspace_size_in_bytes_; }
  void set_workspace_size_in_bytes(std::size_t size) { workspace_size_in_bytes_ = size; }

 private:
  void* stream_ = nullptr;
  void* workspace_ = nullptr;
  std::size_t workspace_size_in_bytes_ = 0;
};

}  // namespace infini::ops

#endif
