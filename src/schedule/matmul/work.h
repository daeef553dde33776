// A segment as a generated GEMM: passes over K, and an epilogue.
#pragma once

#include <variant>
#include <vector>

#include "schedule/matmul/geometry.h"

namespace warpweld::matmul {

// Products that share their left factor. Each has a part of a tile's columns.
struct Pass {
  std::vector<TermId> products;
  bool left_is_k_major, right_is_k_major;
  bool scales_blocks = false;  // Each right scale is for `scaled_block` columns.
};

enum class Reduction : std::uint8_t {
  None,
  OfRows,     // Along all columns: a tile leaves a partial result for each of its rows.
  OfColumns,  // Along all rows: a warp leaves one for each of its columns.
};

// The loop that computes the left factor inside the kernel.
struct Producer {
  Segment segment;
  bool is_stored;  // For other kernels.

  static constexpr int line_axis = 0, position_axis = 1;  // The factor's lines, and the places in them.
};

struct Work {
  Segment segment;  // With factors swapped, if that makes the largest store run along the columns.
  Geometry geometry;
  std::vector<Pass> passes;  // One or two, with as many products each.
  Reduction reduction = Reduction::None;
  int short_run = 0;                 // If the columns are several runs, a length that divides each.
  int width = 1;                     // Of the epilogue's vectors.
  bool checks_indices = false;       // In the epilogue itself, which rules out wgmma.
  bool stores_singly = false;        // In a sweep of their own, while a reduction takes vectors.
  std::vector<Segment> checks = {};  // See checks.h.
  std::optional<Producer> producer = {};

  int parts() const { return static_cast<int>(passes.front().products.size()); }
  const term::Matmul& leader(const Pass& pass) const { return product_at(segment, pass.products.front()); }
  bool is_rounded(const Pass& pass) const { return is_narrow_float(segment[pass.products.front()].dtype); }
  bool is_promoted() const { return leader(passes.front()).is_promoted; }
  bool has_bias(const Pass& pass) const;
  const std::optional<term::Groups>& groups() const { return leader(passes.front()).groups; }  // Of all.
  bool has_groups_of_rows() const { return groups() && !groups()->cuts_depth; }
  const term::Gather* gather() const { return groups() && groups()->gather ? &*groups()->gather : nullptr; }
  void swap_sides();  // Rows become columns, and left factors right ones.
  int step_depth(const Pass& pass) const { return step_bytes / size_of(leader(pass).factor_dtype); }

  static constexpr int step_bytes = 128;  // Of K, in one stage.
  static constexpr int scaled_block = 128;
};

// With `left`, the factor in that buffer becomes the left one.
std::variant<Work, Refusal> find_work(const Segment& segment, Facts& facts,
                                      std::optional<BufferId> left = {});

// Whether TMA and cp.async can load it: each of its lines starts on a 16-byte boundary.
bool is_loadable(const term::Factor& factor, const Side& side, const Storage& storage, DType dtype,
                 Facts& facts);

}  // namespace warpweld::matmul
