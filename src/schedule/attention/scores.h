// Takes the function that makes scores apart, into what the kernels have fast ways for and a rest.
#pragma once

#include <optional>

#include "base/facts.h"
#include "schedule/segment.h"

namespace warpweld::attention {

inline constexpr int batch_axis = 0, head_axis = 1, query_axis = 2, key_axis = 3;

inline bool has_block_lists(const op::Attention& op) { return op.block_queries != 0; }
inline bool has_dropout(const op::Attention& op) { return op.dropped_of_65536 != 0; }

// The operands of an op::Attention that are computed inline.
struct ScoreTerms {
  Segment segment;
  TermId products, score, visible;
  std::optional<TermId> slope;
};

// Where a key is visible, its score is `change`, or else products * scale; plus `bias`.
struct ScoreRules {
  Segment segment;
  TermId products;
  double scale = 1;
  std::optional<TermId> change, slope;
  std::optional<TermId> bias;  // Worth copying in tiles. It has the dtype of the queries.

  std::optional<Expr> earliest, latest;  // Bounds on key - query.
  std::optional<TermId> visible;

  // Conditions that every visible key meets and that all heads share, if one of them tells keys apart by
  // data.
  std::vector<TermId> bounding;

  // A mask either replaces a score, so that not even a NaN in it shows, or adds minus infinity. The kernels
  // may do the first for the second, but spend nothing on it.
  bool replaces = false;
  bool bias_replaces = false;  // Where it is minus infinity.

  bool has_band() const { return earliest || latest; }
  bool keeps_products() const { return !change && !bias; }
  std::vector<TermId> inlined() const;  // All that the kernel computes itself.
  bool checks_indices() const;
};

// `tile_dtype` is that of the queries, or none for a kernel that has no tiles of biases.
ScoreRules analyse_scores(const ScoreTerms& terms, const op::Attention& op, std::optional<DType> tile_dtype,
                          Facts& facts);

}  // namespace warpweld::attention
