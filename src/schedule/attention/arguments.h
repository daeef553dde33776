// Spells a pass as the records that the templates of device/attention take.
#pragma once

#include <string_view>

#include "kernel/builder.h"
#include "schedule/attention/tiling.h"

namespace warpweld::attention {

// The tensors and sizes that a record needs become parameters of the kernel.
class Arguments {
 public:
  enum class Use : std::uint8_t { Read, Written };

  Arguments(KernelBuilder& b, const Work& work, const Tiling& tiling) : b_(b), work_(work), tiling_(tiling) {}

  std::string config();  // The name of a constant, for a template.
  Value problem();
  Value bare_problem();  // Its sizes alone, for the kernels that compute no scores.
  Value sources() { return tiling_.uses_wgmma ? mapped_sources() : plain_sources(); }
  Value forward_results(const Results& results, Use use);
  Value gradients(const Results& results);
  Value statistics();

  // A pointer and three strides.
  Value rows(std::string_view hint, const Placement& tensor, Use use = Use::Read);
  Value rows_if_given(std::string_view hint, const Results& results, Result which, Use use = Use::Written);

 private:
  const Placement& operand(op::Attention::Operand which) const { return work_.operands.at(which); }
  Value list(op::Attention::Operand count, op::Attention::Operand indices);
  Value pointer(std::string_view hint, const Placement& tensor, Use use);
  Value map(std::string_view hint, const Placement& tensor, int box_rows, int box_columns, Use use);
  Value source(std::string_view hint, const Placement& tensor, int box_rows, int box_columns = panel_columns);
  Value mapped_sources();
  Value plain_sources();

  KernelBuilder& b_;
  const Work& work_;
  const Tiling& tiling_;
};

}  // namespace warpweld::attention
