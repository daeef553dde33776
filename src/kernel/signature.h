// What the host must know to launch a kernel.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/dtype.h"
#include "base/expr.h"
#include "base/library_gemm.h"

namespace warpweld {

enum class BufferId : std::uint32_t {};
constexpr std::size_t index_of(BufferId id) { return static_cast<std::size_t>(id); }

namespace argument {

// The address of a buffer's first element, less `phase` elements.
struct Pointer {
  BufferId buffer;
  bool written;
  Expr phase = 0;
};

// An expression of symbols, as int32 or int64.
struct Integer {
  Expr value;
  DType dtype;
};

// An expression of symbols that the kernel divides by, as the Divisor of base/divisor.h for this width.
struct Divisor {
  Expr value;
  DType dtype;
};

// One of the call's host scalars, converted to `dtype`, which is not a narrow float.
struct HostScalar {
  int position;
  DType dtype;
};

// A `const __grid_constant__` tensor map, encoded for each call. The fields are those of base/tensor_map.h.
struct TensorMap {
  BufferId buffer;
  bool written;
  DType dtype;
  Expr offset;                     // Elements from the buffer's first to the tensor's: a 16-byte boundary.
  std::vector<Expr> sizes;         // Innermost first.
  std::vector<Expr> byte_strides;  // Of every axis but the innermost.
  std::vector<std::uint32_t> box;
  int swizzle_bytes = 0;
  bool rounds_to_tf32 = false;
};

}  // namespace argument

using Argument = std::variant<argument::Pointer, argument::Integer, argument::Divisor, argument::HostScalar,
                              argument::TensorMap>;

struct Grid {
  std::array<Expr, 3> blocks = {1, 1, 1};  // Nothing is launched if one of them is 0.
  std::array<int, 3> threads = {1, 1, 1};
  int shared_bytes = 0;  // Dynamic shared memory.
  int cluster_blocks = 1;
  bool cooperative = false;
  bool dependent = false;  // The kernel waits for its predecessor itself, so it may start early.

  // It reads constant buffers before that wait. Only a kernel of the same call is known not to write them.
  bool loads_early = false;
};

struct Kernel;

// A kernel as text, with one `extern "C"` entry point.
struct KernelSource {
  std::string name;
  std::string source;  // Includes no headers but those of src/device.
  Grid grid;
  std::vector<Argument> arguments;
  std::shared_ptr<const Kernel> kernel = {};  // What `source` was printed from.

  // If set, there is no source: cuBLASLt is called with the arguments, unless the grid is empty.
  std::optional<LibraryGemm> library = {};
};

}  // namespace warpweld
