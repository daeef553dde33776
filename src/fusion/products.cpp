#include "fusion/products.h"

#include "schedule/matmul/geometry.h"
#include "schedule/matmul/operands.h"

namespace warpweld {
namespace {

using matmul::Need;

class ProductMaker {
 public:
  ProductMaker(const Node& node, const Memory& memory, const Target& target, const Copier& copy)
      : node_(node),
        memory_(memory),
        target_(target),
        copy_(copy),
        point_(coordinates(node.shape)),
        row_(point_.size() - 2),
        column_(row_ + 1),
        left_(operand(0)),
        right_(matmul::with_k_last(operand(1))) {}

  term::Matmul operator()(const op::Matmul& op) {
    // One of the factors must tell the batch's results apart.
    const bool is_repeated =
        row_ > 0 && node_.shape[0] != 1 && left_.strides[0] == 0 && right_.strides[0] == 0;
    if (is_repeated) left_ = dense_copy(left_);
    term::Matmul product = plain(Need::Nothing, Need::Nothing);
    product.allows_tf32 = op.allows_tf32;
    if (node_.operands.size() > 2)
      product.bias = term::Load{operand(2).buffer, memory_.offset_at(operand(2), {point_[column_]})};
    return product;
  }

  term::Matmul operator()(const op::QuantisedMatmul& op) {
    term::Matmul product = plain(Need::KMajor, Need::KMajor);
    if (node_.operands.size() > 2) {
      product.scales = {factor(operand(2), point_[row_] / op.scaled_rows),
                        factor(matmul::with_k_last(operand(3)), point_[column_] / op.scaled_columns)};
    }
    product.is_promoted = product.scales || (is_float8(left_.dtype) && !op.sums_coarsely);
    return product;
  }

  // TMA starts a box anywhere but along its innermost axis, so the groups must not cut that.
  term::Matmul operator()(const op::GroupedMatmul& op) {
    const Placement ends = operand(2);
    const Expr count = ends.shape.front();
    if (!op.cuts_depth && count != 1 && right_.strides.front() == 0) right_ = dense_copy(right_);
    term::Matmul product =
        op.cuts_depth ? plain(Need::MnMajor, Need::MnMajor) : plain(Need::KMajor, Need::EitherMajor);
    const Expr own_end = memory_.offset_at(ends, {op.cuts_depth ? point_.front() : 0});
    product.groups = {{ends.buffer, own_end, ends.strides.front()}, count, op.cuts_depth};
    if (!op.cuts_depth) {
      product.groups->rows = node_.shape.front();
      product.groups->right_stride = count == 1 ? matmul::padded(1) : right_.strides.front();
    }
    return product;
  }

 private:
  Placement operand(std::size_t position) const {
    return memory_.placements[index_of(node_.operands[position])].value();
  }

  Placement dense_copy(const Placement& matrix) const {
    return copy_(matrix, matmul::aligned_strides(matrix.shape, matrix.dtype));
  }

  // `matrix` has K last, and `index` counts along the axis before that.
  term::Factor factor(const Placement& matrix, const Expr& index) const {
    std::vector<Expr> first = {index, 0};
    if (matrix.shape.size() > 2) first.insert(first.begin(), row_ > 0 ? point_.front() : 0);
    return {matrix.buffer, memory_.offset_at(matrix, first), matrix.strides.back()};
  }

  void make_loadable(Placement& matrix, Need need, const Expr& reuse) const {
    const Expr phase = memory_.buffers[index_of(matrix.buffer)].phase;
    if (const auto strides = matmul::strides_for_copy(matrix, phase, need, reuse, target_))
      matrix = copy_(matrix, *strides);
  }

  term::Matmul plain(Need of_left, Need of_right) {
    make_loadable(left_, of_left, node_.shape[column_]);
    make_loadable(right_, of_right, node_.shape[row_]);
    return {.left = factor(left_, point_[row_]),
            .right = factor(right_, point_[column_]),
            .depth = left_.shape.back(),
            .factor_dtype = left_.dtype,
            .right_dtype = right_.dtype};
  }

  const Node& node_;
  const Memory& memory_;
  const Target& target_;
  const Copier& copy_;
  const std::vector<Expr> point_;
  const std::size_t row_, column_;
  Placement left_, right_;
};

}  // namespace

term::Matmul product_term(const Node& node, const Memory& memory, const Target& target, const Copier& copy) {
  ProductMaker make(node, memory, target, copy);
  if (const auto* quantised = node.as<op::QuantisedMatmul>()) return make(*quantised);
  if (const auto* grouped = node.as<op::GroupedMatmul>()) return make(*grouped);
  return make(std::get<op::Matmul>(node.op));
}

}  // namespace warpweld
