// A Python module that hands out a view's sequences, as torch-infini's tests do.
#include <pybind11/pybind11.h>

// pybind11 has to come first.
#include <infini/rt.h>

PYBIND11_MODULE(extension, module) {
  using infini::rt::TensorView;
  const TensorView view(nullptr, {2, 3}, infini::rt::DataType::kInt8, {}, {-1, 2});
  pybind11::dict items;
  items["shape"] = view.shape();
  items["strides"] = view.strides();
  items["owned"] = view.T().shape();
  items["scalar"] = view[0][0].strides();
  module.attr("items") = items;
}
