// A normalisation as two kernels: one for its reductions, and one that maps their results over the data.
#pragma once

#include <optional>

#include "schedule/sweeps.h"

namespace warpweld {

class TwoPasses {
 public:
  // None if the last sweep reduces too, or reads what the first kernel would have overwritten.
  static std::optional<TwoPasses> cut(const Segment& segment, const Sweeps& sweeps);

  // Than one kernel that reads this share of its data again. The second kernel can: it reads back a value
  // that the first has stored anyway, and not the several that it came from.
  bool reads_less(double streamed_share) const {
    return bytes_of_second_pass_ < streamed_share * bytes_of_last_sweep_;
  }

  // The first kernel then has to keep its data on chip, as the whole segment would.
  bool first_revisits_data() const { return first_revisits_data_; }

  std::vector<KernelSource> lower(std::string_view scheduler, const Segment& segment, const Target& target,
                                  std::vector<Buffer>& buffers) const;

 private:
  explicit TwoPasses(Geometry geometry) : geometry_(std::move(geometry)) {}

  Geometry geometry_;
  std::vector<Store> early_, late_;
  std::map<TermId, Store> read_back_;
  std::vector<TermId> handed_over_;  // The same all along the reduced axes. They go through workspaces.
  bool first_revisits_data_ = false;
  int bytes_of_last_sweep_ = 0, bytes_of_second_pass_ = 0;  // That they load for one point.
};

}  // namespace warpweld
