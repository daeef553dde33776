// Products on the tensor cores. A thread's slots go along a band of 16 rows, and then to its next band.
#include <algorithm>

#include "tile/emit/emitter.h"
#include "tile/matrix_layouts.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr DeviceName to_operand{"mma.cuh", "to_operand"};
constexpr DeviceName load_matrices{"mma.cuh", "load_matrices"};
constexpr DeviceName load_matrices_transposed{"mma.cuh", "load_matrices_transposed"};
constexpr DeviceName mma{"mma.cuh", "mma"};
constexpr DeviceName float8_mma{"float8_mma.cuh", "float8_mma"};
constexpr DeviceName wgmma_fence{"wgmma.cuh", "wgmma_fence"};
constexpr DeviceName wgmma_commit{"wgmma.cuh", "wgmma_commit"};
constexpr DeviceName wgmma_wait{"wgmma.cuh", "wgmma_wait"};
constexpr DeviceName descriptor{"tile/products.cuh", "descriptor"};
constexpr DeviceName start_product{"tile/products.cuh", "start_product"};
constexpr DeviceName renew{"tile/products.cuh", "renew"};
constexpr DeviceName forget{"tile/products.cuh", "forget"};

constexpr int step_registers = 4;  // Of a left operand.
constexpr int block_sums = 4;      // A thread's, of `warp_rows` x `least_columns`.
constexpr int matrix_rows = 8;     // Of the four matrices that one load brings.

// An operand in shared memory. Its outer index is the one that is not summed over.
struct Operand {
  Operand(Emitter& e, const Region& region, bool is_summed_along_rows)
      : buffer(region.buffer),
        corner(e.in_kernel(e.indices.of(matrix_of(region).corner))),
        is_summed_along_rows(is_summed_along_rows) {}

  std::vector<Expr> at(const Expr& outer, const Expr& depth) const {
    std::vector<Expr> point = corner;
    point[point.size() - 2] += is_summed_along_rows ? outer : depth;
    point.back() += is_summed_along_rows ? depth : outer;
    return point;
  }

  BufferId buffer;
  std::vector<Expr> corner;
  bool is_summed_along_rows;
};

// Whether a fragment's values come, in each run of a loop's body, from shared memory or from a product there.
bool is_made_anew(const Draft& draft, const Block& body, BufferId fragment) {
  std::set<BufferId> fresh;
  for_each_statement(body, [&](const Statement& statement) {
    const std::vector<Access> own = own_accesses(statement);
    const bool reads_fresh = std::ranges::any_of(own, [&](const Access& access) {
      return !access.writes() &&
             (draft[access.buffer].scope == Scope::Shared || fresh.contains(access.buffer));
    });
    for (const Access& access : own) {
      if (reads_fresh && access.writes()) fresh.insert(access.buffer);
    }
  });
  return fresh.contains(fragment);
}

class ProductEmitter {
 public:
  ProductEmitter(Emitter& e, const Gemm& gemm)
      : e_(e),
        b_(e.b),
        gemm_(gemm),
        layout_(e.draft.layouts.at(gemm.c.buffer)),
        element_(type_of(e.draft[gemm.b.buffer].dtype)),
        sums_(e.buffers.at(gemm.c.buffer)),
        right_(e, gemm.b, gemm.transpose_b),
        depth_(step_bytes / size_of(e.draft[gemm.b.buffer].dtype)),
        steps_(static_cast<int>(matrix_of(gemm.b).fixed_extents()[gemm.transpose_b ? 1 : 0] / depth_)),
        bands_(bands_per_warp(layout_)),
        columns_(columns_per_warp(layout_)) {
    if (e.draft.in_memory(gemm.a.buffer)) {
      left_.emplace(e, gemm.a, !gemm.transpose_a);
    } else {
      registers_ = b_.array("operand", "u32", {bands_ * steps_ * step_registers});
      b_.evaluate(b_.function(to_operand, element_)({*registers_, e.buffers.at(gemm.a.buffer)}));
    }
  }

  void by_warpgroups(bool is_awaited) {
    const Expr step = b_.counter("step", steps_), band = b_.counter("band", bands_);
    const std::vector<Expr> corner = corner_of(*e_.warp / warpgroup_warps * warpgroup_warps, band);
    Value adds = word("true");
    if (gemm_.clear)
      adds = infix(infix(b_.integer(step), ">", word("0")), "||",
                   prefix("!", b_.constant("clears", "bool", e_.condition(gemm_.clear))));
    if (fixed_value(gemm_.clear) == 1 && is_awaited) b_.evaluate(b_.function(forget)({sums_}));
    if (registers_ && !e_.loops.empty() && !is_made_anew(e_.draft, *e_.loops.back(), gemm_.a.buffer))
      b_.evaluate(b_.function(renew)({*registers_}));
    std::vector<Value> written;
    if (is_awaited) written.push_back(sums_);
    if (registers_) written.push_back(*registers_);
    b_.evaluate(b_.function(wgmma_fence)(written));
    b_.unroll(step, [&] {
      b_.unroll(band, [&] {
        const Value left = left_ ? describe(*left_, corner[0], step * depth_) : left_registers(band, step);
        const Value start = b_.function(start_product, element_, columns_,
                                        left_ && !left_->is_summed_along_rows, !right_.is_summed_along_rows);
        b_.evaluate(start({sums_at(band, 0), left, describe(right_, corner[1], step * depth_), adds}));
      });
    });
    b_.evaluate(b_.function(wgmma_commit)({}));
    if (is_awaited) b_.evaluate(b_.function(wgmma_wait, 0)({sums_}));
  }

  void by_warps() {
    if (gemm_.clear) clear_sums();
    const DType left_dtype = e_.draft[gemm_.a.buffer].dtype;
    const Value instruction = is_float8(left_dtype) ? b_.function(float8_mma, type_of(left_dtype), element_)
                                                    : b_.function(mma, element_);
    const Expr step = b_.counter("step", steps_), band = b_.counter("band", bands_);
    const std::vector<Expr> corner = corner_of(*e_.warp, band);
    // A lane names a row of one of four matrices, which lie two by two.
    const Expr lane = e_.thread % warp_size;
    const Expr minor = lane / matrix_rows % 2, major = lane / (2 * matrix_rows);
    b_.unroll(step, [&] {
      const Value left = left_ ? b_.array("left", "u32", {bands_, step_registers})[b_.integer(band)]
                               : left_registers(band, step);
      if (left_)
        b_.unroll(band, [&] {
          load(left, *left_, corner[0] + minor * matrix_rows, (2 * step + major) * depth_ / 2);
        });
      // One load serves two blocks of eight columns. A last one without a partner is loaded twice.
      const auto multiply = [&](const Expr& first, int count) {
        const Value right = b_.array("right", "u32", {4});
        load(right, right_, corner[1] + (first + (count == 2 ? major : 0)) * least_columns,
             (2 * step + minor) * depth_ / 2);
        const Expr block = b_.counter("block", count);
        b_.unroll(band, [&] {
          b_.unroll(block, [&] {
            b_.evaluate(
                instruction({sums_at(band, first + block), left, infix(right, "+", b_.integer(2 * block))}));
          });
        });
      };
      const int blocks = columns_ / least_columns;
      if (blocks >= 2) {
        const Expr pair = b_.counter("pair", blocks / 2);
        b_.unroll(pair, [&] { multiply(2 * pair, 2); });
      }
      if (blocks % 2 != 0) multiply(blocks - 1, 1);
    });
  }

 private:
  void clear_sums() {
    const Expr slot = b_.counter("slot", count_of(layout_.slot));
    const Value nothing = literal(std::int64_t{0}, e_.draft[gemm_.c.buffer].dtype);
    e_.when(gemm_.clear, [&] { b_.unroll(slot, [&] { b_.assign(sums_[b_.integer(slot)], nothing); }); });
  }

  std::vector<Expr> corner_of(const Expr& warp, const Expr& band) const {
    return coordinates(layout_, 2, warp * warp_size, band * (columns_ / 2));
  }
  Value sums_at(const Expr& band, const Expr& block) {
    return infix(sums_, "+", b_.integer(band * (columns_ / 2) + block_sums * block));
  }
  Value left_registers(const Expr& band, const Expr& step) {
    return infix(*registers_, "+", b_.integer((band * steps_ + step) * step_registers));
  }

  Value describe(const Operand& operand, const Expr& outer, const Expr& depth) {
    const SharedLayout& layout = e_.draft.shared.at(operand.buffer);
    const int chunk_elements = vector_bytes / size_of(e_.draft[operand.buffer].dtype);
    const Expr offset = e_.unswizzled_offset(operand.buffer, operand.at(outer, depth));
    return b_.function(descriptor, layout.rows, layout.swizzle_bytes)(
        {e_.buffers.at(operand.buffer), e_.int32(offset / chunk_elements)});
  }

  // Each eight lanes name the eight rows of 16 bytes at their own `outer` and `depth`.
  void load(const Value& registers, const Operand& operand, const Expr& outer, const Expr& depth) {
    std::vector<Expr> row = operand.at(outer, depth);
    row[row.size() - 2] += e_.thread % matrix_rows;
    b_.evaluate(b_.function(operand.is_summed_along_rows ? load_matrices : load_matrices_transposed)(
        {registers, e_.address(operand.buffer, row)}));
  }

  Emitter& e_;
  KernelBuilder& b_;
  const Gemm& gemm_;
  const Layout& layout_;
  Type element_;
  Value sums_;
  Operand right_;
  std::optional<Operand> left_;
  std::optional<Value> registers_;  // The left operand, if it is a fragment.
  int depth_, steps_;               // Elements of a row for one instruction, and instructions for a row.
  int bands_, columns_;
};

}  // namespace

void emit(Emitter& e, const Product& product) {
  ProductEmitter emitter(e, product.gemm);
  if (product.by_warpgroups) return emitter.by_warpgroups(product.is_awaited);
  emitter.by_warps();
}

void emit(Emitter& e, const AwaitProducts& await) {
  std::vector<Value> results;
  for (const BufferId result : await.results) results.push_back(e.buffers.at(result));
  e.b.evaluate(e.b.function(wgmma_wait, await.pending)(results));
}

}  // namespace warpweld::tile
