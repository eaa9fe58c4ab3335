// Every vendor's function under its real signature. It is one file because ATen's headers take
// seconds to compile; each stand-in library exports only its own part.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <sstream>
#include <stdexcept>

#include "vendor_types.h"

using at::Tensor;
using Optional = std::optional<Tensor>;
using OptionalConst = std::optional<const Tensor>;

extern "C" int PyGILState_Check();

static Tensor swiglu(const Tensor& input) {
  TORCH_CHECK(input.is_contiguous(), "the input is not contiguous");
  auto halves = input.to(at::kFloat).chunk(2, -1);
  return halves[0].sigmoid().mul(halves[0]).mul(halves[1]).to(input.scalar_type());
}

static Tensor normalised(const Tensor& input, const Tensor& weight, double eps, long axis) {
  TORCH_CHECK(input.is_contiguous() && weight.is_contiguous(), "an input is not contiguous");
  Tensor wide = input.to(at::kFloat);
  Tensor scale = wide.square().mean(axis, true).add(eps).rsqrt();
  return wide.mul(scale).mul(weight).to(input.scalar_type());
}

static void check_no_bias(const Tensor& bias, at::ScalarType dtype) {
  bool is_right = bias.is_cpu() && bias.dim() == 1 && !bias.numel() && bias.scalar_type() == dtype;
  TORCH_CHECK(is_right, "wrong bias");
}

// Apex.

Tensor bias_swiglu_fwd(const Tensor& input, const Tensor& bias) {
  check_no_bias(bias, at::kInt);
  TORCH_CHECK(input.size(-1) != 2, "a width of 1 is unsupported");  // A failure on demand.
  return swiglu(input);
}

std::vector<Tensor> rms_norm_affine(const Tensor& input, const Tensor& bias, const Tensor& weight,
                                    double eps, long axis) {
  check_no_bias(bias, at::kFloat);
  return {normalised(input, weight, eps, axis), input.neg()};
}

// vLLM's ports.

void silu_and_mul(Tensor& out, Tensor& input) {
  TORCH_CHECK(out.is_contiguous(), "the output is not contiguous");
  out.copy_(swiglu(input));
}

void rms_norm(Tensor& out, Tensor& input, Tensor& weight, double eps) {
  TORCH_CHECK(out.is_contiguous(), "the output is not contiguous");
  out.copy_(normalised(input, weight, eps, -1));
}

// FlashAttention, whose work a test does in Python.

static c10::IValue boxed(const OptionalConst& value) { return value ? *value : c10::IValue(); }
template <class T>
static c10::IValue boxed(const T& value) {
  return value;
}

template <class... Arguments>
static std::vector<Tensor> in_python(const char* name, const Arguments&... arguments) {
  c10::Stack stack{boxed(arguments)...};
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack[0].toTensorVector();
}

namespace flash {

std::vector<Tensor> mha_varlen_fwd(
    Tensor& q, const Tensor& k, const Tensor& v, Optional& out, const Tensor& cu_q,
    const Tensor& cu_k, Optional& used, OptionalConst& leftpad, Optional& table, Optional& slopes,
    int max_q, int max_k, float dropout, float scale, bool zero, bool causal, int left, int right,
    float softcap, bool return_softmax, std::optional<at::Generator> generator) {
  auto results = in_python("stand_in::mha_varlen_fwd", q, k, v, out, cu_q, cu_k, used, leftpad,
                           table, slopes, max_q, max_k, dropout, scale, zero, causal, left, right,
                           softcap, return_softmax, generator);
  q = q.flatten();  // The real one also assigns to `q`.
  return results;
}

// The form after 2.8.3.
std::vector<Tensor> mha_varlen_fwd(
    Tensor& q, const Tensor& k, const Tensor& v, Optional& out, const Tensor& cu_q,
    const Tensor& cu_k, Optional& used, OptionalConst& leftpad, Optional& table, Optional& slopes,
    int max_q, int max_k, float dropout, float scale, bool zero, bool causal, int left, int right,
    float softcap, bool return_softmax, Optional generator, int splits) {
  TORCH_CHECK(!generator && splits == 0, "wrong generator or splits");
  return mha_varlen_fwd(q, k, v, out, cu_q, cu_k, used, leftpad, table, slopes, max_q, max_k,
                        dropout, scale, zero, causal, left, right, softcap, return_softmax,
                        std::optional<at::Generator>());
}

std::vector<Tensor> mha_fwd_kvcache(
    Tensor& q, const Tensor& k_cache, const Tensor& v_cache, OptionalConst& k, OptionalConst& v,
    OptionalConst& lengths, OptionalConst& cos, OptionalConst& sin, OptionalConst& rows,
    OptionalConst& leftpad, Optional& table, Optional& slopes, Optional& out, float scale,
    bool causal, int left, int right, float softcap, bool interleaved, int splits) {
  return in_python("stand_in::mha_fwd_kvcache", q, k_cache, v_cache, k, v, lengths, cos, sin, rows,
                   leftpad, table, slopes, out, scale, causal, left, right, softcap, interleaved,
                   splits);
}

}  // namespace flash

// The kinds of parameter that no vendor's function has.

std::tuple<std::string, bool> describe(const std::string& text, c10::IntArrayRef sizes,
                                       std::optional<double> scale, std::vector<Tensor> tensors,
                                       at::ScalarType dtype, unsigned char small, VendorMode mode,
                                       __half half, const float* address, c10::Device device,
                                       c10::SymInt count, const c10::Scalar& scalar,
                                       std::string_view view,
                                       std::optional<c10::IntArrayRef> axes) {
  if (text == "throw") throw std::runtime_error("thrown in C++");
  if (text == "throw an int") throw 42;
  std::ostringstream line;
  line << text << ' ' << sizes << ' ' << scale.value_or(-1) << ' ' << tensors.size() << ' ' << dtype
       << ' ' << int(small) << ' ' << int(mode) << ' ' << float(half) << ' ' << *address << ' '
       << device << ' ' << count << ' ' << scalar.toDouble() << ' ' << view << ' ' << *axes;
  return {line.str(), PyGILState_Check()};
}

VendorMode describe(bool is_fast) { return is_fast ? VendorMode::kFast : VendorMode::kPlain; }

// Called while a library of dispatcher operators loads. Tests add the CPU kernels in Python.

static void no_gpu(const c10::OperatorHandle&, c10::Stack*) { TORCH_CHECK(false, "no GPU"); }

extern "C" int define_for_cuda(const char* scope, const char* name, const char* schema) {
  auto library = new torch::Library(torch::Library::FRAGMENT, scope, std::nullopt, __FILE__, 0);
  library->def(schema);
  library->impl(name, c10::DispatchKey::CUDA, torch::CppFunction::makeFromBoxedFunction<&no_gpu>());
  return 0;
}
