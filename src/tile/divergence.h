// Which values may differ between the threads of a crew, and which statements only some of them run.
#pragma once

#include <set>

#include "tile/walk.h"

namespace warpweld::tile {

class Divergence {
 public:
  explicit Divergence(const Function& function);

  bool varies(const Term& term) const;
  bool varies(
      const Statement& statement) const;  // One of its own terms does, or each thread acts for itself.

  // Whether threads may go different ways through the statement's blocks.
  bool splits(const Statement& statement) const;

  // As tile::rewrite, but `replace` also learns whether each thread runs the statement for itself: with
  // values of its own, or under control flow that splits.
  void rewrite(Block& block, const std::function<void(Statement, bool, Block&)>& replace,
               bool is_split = false) const;

 private:
  void find_partly_written_locals();
  void spread(const Block& block, bool is_split);
  bool jumps_apart(const Block& block) const;

  const Function& function_;
  std::set<VariableId> variables_;
  std::set<BufferId> locals_;
};

}  // namespace warpweld::tile
