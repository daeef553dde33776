// How an attention kernel divides its work. device/attention/problem.cuh explains rows and columns.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "schedule/attention/work.h"

namespace warpweld::attention {

// What a block's resources depend on.
struct Demands {
  Pass pass;
  int head_size, value_size;  // Multiples of 8.
  enum class Bias : std::uint8_t { None, OneRow, Tile } bias;
  int statistic_count = 3;
  bool sums_queries = false;
};

enum class Order : std::uint8_t { ByHead, Paired, LongestFirst };
inline constexpr std::array<std::string_view, 3> order_names = {"ByHead", "Paired", "LongestFirst"};

struct Tiling {
  bool uses_wgmma;
  int rows, columns;
  int stages = 1;
  bool rows_in_registers = false;
  Order order = Order::ByHead;
  int splits = 1;  // Of the columns.
  int row_stages = 1;

  int threads() const;
  int shared_bytes(const Demands& demands) const;
};

// The tiling that needs the least of everything.
Tiling smallest_tiling(const Demands& demands, const Device& device);

// Best first. Each is right at any size.
std::vector<Tiling> choose_tilings(const Work& work, const Target& target);

Demands demands_of(const Work& work);
Expr count_tiles(const Work& work, const Tiling& tiling);

// The kernels of a pass, in order. Appends their workspaces to `buffers`.
std::vector<KernelSource> lower(const Work& work, const Tiling& tiling, const Target& target,
                                std::vector<Buffer>& buffers);

}  // namespace warpweld::attention
