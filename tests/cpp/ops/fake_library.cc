#include "fake_library.h"

#include <cstdio>
#include <cstdlib>

namespace fake {

std::string last_call, last_tensor;
InfiniOpsStatus status = INFINI_OPS_OK;
int finds = 0, frees = 0, allocations = 0;

namespace {

using std::to_string;

template <typename T>
std::string Join(const T* items, std::size_t count);

std::string Show(int64_t integer) { return to_string(integer); }

std::string Show(InfiniOpsDataType dtype) {
  return to_string(dtype.code) + ":" + to_string(dtype.bits) + ":" + to_string(dtype.lanes);
}

std::string Show(const InfiniOpsTensor& tensor) {
  last_tensor = "dtype=" + Show(tensor.dtype) + " device=" + to_string(tensor.device_type) + ":" +
                to_string(tensor.device_id) + " shape=[" + Join(tensor.shape, tensor.ndim) +
                "] strides=[" + Join(tensor.strides, tensor.ndim) + "]";
  return "t" + to_string(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
}

std::string Show(const InfiniOpsValue& value) {
  char real[32];
  switch (value.kind) {
    case INFINI_OPS_NONE:
      return "None";
    case INFINI_OPS_BOOL:
      return value.as.integer ? "True" : "False";
    case INFINI_OPS_INT:
      return to_string(value.as.integer);
    case INFINI_OPS_UINT:
      return to_string(value.as.unsigned_integer) + "u";
    case INFINI_OPS_FLOAT:
      std::snprintf(real, sizeof real, "%.12gf", value.as.real);
      return real;
    case INFINI_OPS_STRING:
      return "'" + std::string(value.as.string, value.size) + "'";
    case INFINI_OPS_DTYPE:
      return Show(value.as.dtype);
    case INFINI_OPS_TENSOR:
      return Show(*static_cast<const InfiniOpsTensor*>(value.as.tensor));
    case INFINI_OPS_LIST:
      return "[" + Join(value.as.items, value.size) + "]";
  }
  std::abort();
}

template <typename T>
std::string Join(const T* items, std::size_t count) {
  std::string text;
  for (std::size_t i = 0; i < count; ++i) text += (i ? ", " : "") + Show(items[i]);
  return text;
}

std::string Name(InfiniOpsOperator* op) { return reinterpret_cast<const char*>(op); }

InfiniOpsStatus Record(const char* function, InfiniOpsOperator* op, const InfiniOpsValue* arguments,
                       std::size_t count, const InfiniOpsOptions& options) {
  const int before = allocations;
  last_call = function + Name(op) + "(" + Join(arguments, count) + ")";
  if (options.flags & INFINI_OPS_USE_SLOT) last_call += " slot=" + to_string(options.slot);
  const auto stream = reinterpret_cast<uintptr_t>(options.stream);
  if (stream) last_call += " stream=" + to_string(stream);
  if (options.flags & INFINI_OPS_UNTRACED) last_call += " untraced";
  allocations = before;
  return status;
}

}  // namespace
}  // namespace fake

void* operator new(std::size_t size) {
  ++fake::allocations;
  return std::malloc(size);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

const char* infini_ops_error() { return "the library's message"; }

InfiniOpsStatus infini_ops_find(const char* name, InfiniOpsOperator** op) {
  ++fake::finds;
  *op = reinterpret_cast<InfiniOpsOperator*>(const_cast<char*>(name));
  return INFINI_OPS_OK;
}

InfiniOpsStatus infini_ops_call(InfiniOpsOperator* op, const InfiniOpsValue* arguments,
                                size_t count, const InfiniOpsOptions* options) {
  return fake::Record("call ", op, arguments, count, *options);
}

InfiniOpsStatus infini_ops_prepare(InfiniOpsOperator* op, const InfiniOpsValue* arguments,
                                   size_t count, const InfiniOpsOptions* options, uint64_t*) {
  return fake::Record("prepare ", op, arguments, count, *options);
}

InfiniOpsStatus infini_ops_slots(InfiniOpsOperator* op, int32_t device_type, uint32_t* slots) {
  fake::last_call = "slots " + fake::Name(op) + " " + std::to_string(device_type);
  *slots = device_type == INFINI_OPS_CPU ? 0x80000101 : 0;
  return fake::status;
}

InfiniOpsStatus infini_ops_clear_cache(InfiniOpsOperator* op) {
  fake::last_call = "clear_cache " + fake::Name(op);
  return fake::status;
}

InfiniOpsStatus infini_ops_quantize(const void* weight, const char* format,
                                    InfiniOpsTensor** data) {
  static const int64_t shape[] = {2, 544};
  static InfiniOpsTensor packed = {
      reinterpret_cast<void*>(99), INFINI_OPS_CPU, 0, 2, {1, 8, 1}, shape, nullptr, 0};
  const auto& tensor = *static_cast<const InfiniOpsTensor*>(weight);
  fake::last_call = "quantize " + fake::Show(tensor) + " " + format;
  *data = &packed;
  return fake::status;
}

void infini_ops_free_tensor(InfiniOpsTensor*) { ++fake::frees; }
