// The weights of `QuantizedLinear` and `QuantizedEmbedding`.
#ifndef INFINI_OPS_PACKED_WEIGHT_H_
#define INFINI_OPS_PACKED_WEIGHT_H_

#include "infini/ops/c_types.h"

namespace infini::ops {

// A weight of [rows, columns] in a quantized format, with the fields of `infini.PackedWeight`.
class PackedWeight {
 public:
  // Borrows the tensors' memory, unless `owner` keeps it alive. Copies share the owner.
  PackedWeight(const Tensor& data, const std::optional<Tensor>& order, std::string format,
               std::int64_t rows, std::int64_t columns, std::shared_ptr<const void> owner = {})
      : fields_(new Fields{data, order, std::move(format), rows, columns, std::move(owner)}) {}

  // A move copies, so no weight is ever empty.
  PackedWeight(const PackedWeight&) = default;
  PackedWeight& operator=(const PackedWeight&) = default;

  // A `kUInt8` matrix, with a row for each panel of 16 rows of the weight.
  const Tensor& data() const { return fields_->data; }
  // If present, gives the weight's column for each of the packed ones.
  const std::optional<Tensor>& order() const { return fields_->order; }
  const std::string& format() const { return fields_->format; }
  std::int64_t rows() const { return fields_->rows; }
  std::int64_t columns() const { return fields_->columns; }

 private:
  struct Fields {
    Tensor data;
    std::optional<Tensor> order;
    std::string format;
    std::int64_t rows, columns;
    std::shared_ptr<const void> owner;
  };

  std::shared_ptr<const Fields> fields_;
};

// Packs a matrix on CPU as `infini.quantize` does. The result owns its memory.
inline PackedWeight Quantize(const Tensor& weight, const std::string& format) {
  const InfiniOpsTensor source = detail::ToC(weight);
  InfiniOpsTensor* packed = nullptr;
  detail::CheckStatus(infini_ops_quantize(&source, format.c_str(), &packed));
  std::shared_ptr<const void> owner(packed, infini_ops_free_tensor);
  const Tensor data(static_cast<char*>(packed->data) + packed->byte_offset,
                    Tensor::Shape(packed->shape, packed->shape + 2), DataType::kUInt8);
  return {data, std::nullopt, format, source.shape[0], source.shape[1], std::move(owner)};
}

}  // namespace infini::ops

#endif
