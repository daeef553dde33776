#include "runtime/cublas.h"

#include <array>

#include "base/device.h"
#include "base/error.h"
#include "base/text.h"
#include "runtime/shared_library.h"

namespace warpweld {
namespace {

// From cublasLt.h.
using Handle = void*;
enum Status : int { Success };
enum class DataType : int { Float32 = 0, Float16 = 2, BFloat16 = 14 };
enum class ComputeType : int { Float32 = 68, Tf32 = 77 };
enum class LayoutAttribute : int { BatchCount = 5, BatchStride = 6 };
enum class MatmulAttribute : int { TransposeA = 3, TransposeB = 4, Epilogue = 7, BiasPointer = 8 };
enum class Preference : int {
  WorkspaceBytes = 1,
  ReductionSchemes = 3,
  AlignmentA = 5,
  AlignmentB,
  AlignmentC,
  AlignmentD
};
constexpr std::uint32_t bias_epilogue = 4, reduction_in_compute_type = 2;

struct Heuristic {
  std::array<std::uint64_t, 8> algorithm;
  std::size_t workspace_bytes;
  Status state;
  float waves;
  std::array<int, 4> reserved;
};

constexpr std::uintptr_t workspace_alignment = 256;
constexpr std::size_t most_kept_problems = 1024;

DataType data_type(DType dtype) {
  return dtype == DType::Float32   ? DataType::Float32
         : dtype == DType::Float16 ? DataType::Float16
                                   : DataType::BFloat16;
}

// No more than our own buffers promise, so that the algorithm, and with it the result, does not depend on
// luck.
std::uint32_t alignment_of(const void* address) {
  const auto bits = reinterpret_cast<std::uintptr_t>(address) | vector_bytes;
  return static_cast<std::uint32_t>(bits & -bits);
}

}  // namespace

struct Cublas::Library {
  template <class... Parameters>
  using Call = Imported<Status(Parameters...)>;

  const Driver& driver;
  cu::Context context;
  SharedLibrary file{
      std::array<std::string, 2>{"libcublasLt.so.13", "libcublasLt.so.12"}, "cuBLASLt",
      "Install it with `pip install nvidia-cublas`, or set the option 'matmul' to 'generated'."};

  Call<Handle*> create{file, "cublasLtCreate"};
  Imported<const char*(Status)> status_text{file, "cublasLtGetStatusString"};
  Call<Handle*, DataType, std::uint64_t, std::uint64_t, std::int64_t> create_layout{
      file, "cublasLtMatrixLayoutCreate"};
  Call<Handle, LayoutAttribute, const void*, std::size_t> set_layout{file,
                                                                     "cublasLtMatrixLayoutSetAttribute"};
  Call<Handle> destroy_layout{file, "cublasLtMatrixLayoutDestroy"};
  Call<Handle*, ComputeType, DataType> create_matmul{file, "cublasLtMatmulDescCreate"};
  Call<Handle, MatmulAttribute, const void*, std::size_t> set_matmul{file, "cublasLtMatmulDescSetAttribute"};
  Call<Handle> destroy_matmul{file, "cublasLtMatmulDescDestroy"};
  Call<Handle*> create_preference{file, "cublasLtMatmulPreferenceCreate"};
  Call<Handle, Preference, const void*, std::size_t> set_preference{file,
                                                                    "cublasLtMatmulPreferenceSetAttribute"};
  Call<Handle> destroy_preference{file, "cublasLtMatmulPreferenceDestroy"};
  Call<Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, Heuristic*, int*> choose{
      file, "cublasLtMatmulAlgoGetHeuristic"};
  Call<Handle, Handle, const void* /*alpha*/, const void*, Handle, const void*, Handle, const void* /*beta*/,
       const void*, Handle, void*, Handle, const void* /*algorithm*/, void* /*workspace*/, std::size_t,
       Stream>
      matmul{file, "cublasLtMatmul"};

  Handle handle = nullptr;

  template <class Function, class... Arguments>
  void operator()(const Function& function, Arguments... arguments) const {
    const Status status = function.address(arguments...);
    if (status != Success)
      throw SystemError(concat(function.name, " failed: ", status_text.address(status), "."));
  }

  template <class Function, class Attribute, class Value>
  void set(const Function& function, Handle object, Attribute attribute, Value value) const {
    (*this)(function, object, attribute, static_cast<const void*>(&value), sizeof value);
  }

  using Owned = std::unique_ptr<void, Status (*)(Handle)>;

  template <class Create, class... Arguments>
  Owned make(const Create& create_object, const Call<Handle>& destroy, Arguments... arguments) const {
    Handle object = nullptr;
    (*this)(create_object, &object, arguments...);
    return {object, destroy.address};
  }
};

namespace {

using Library = Cublas::Library;
using Arguments = LibraryGemm::Arguments;

// cuBLASLt's matrices are column-major, so it computes the transposed result: our right factor is its A.
class Problem {
 public:
  Problem(const Library& lt, const LibraryGemm& gemm, const Arguments& call)
      : lt_(lt),
        has_bias_(gemm.has_bias),
        matmul_(lt.make(lt.create_matmul, lt.destroy_matmul,
                        gemm.factor_dtype == DType::Float32 && gemm.allows_tf32 ? ComputeType::Tf32
                                                                                : ComputeType::Float32,
                        DataType::Float32)),
        a_(layout(call, call.right, gemm.factor_dtype, call.depth, call.columns, gemm.right_is_k_major)),
        b_(layout(call, call.left, gemm.factor_dtype, call.depth, call.rows, gemm.left_is_k_major)),
        d_(layout(call, call.result, gemm.result_dtype, call.columns, call.rows, true)) {
    lt.set(lt.set_matmul, matmul_.get(), MatmulAttribute::TransposeA, std::int32_t{gemm.right_is_k_major});
    lt.set(lt.set_matmul, matmul_.get(), MatmulAttribute::TransposeB, std::int32_t{!gemm.left_is_k_major});
    if (has_bias_) lt.set(lt.set_matmul, matmul_.get(), MatmulAttribute::Epilogue, bias_epilogue);
    set_bias(call);

    const Library::Owned preference = lt.make(lt.create_preference, lt.destroy_preference);
    const auto prefer = [&](Preference what, auto value) {
      lt.set(lt.set_preference, preference.get(), what, value);
    };
    prefer(Preference::WorkspaceBytes,
           static_cast<std::uint64_t>(call.workspace_bytes) - workspace_alignment);
    prefer(Preference::ReductionSchemes, reduction_in_compute_type);  // The parts of a split K stay float32.
    prefer(Preference::AlignmentA, alignment_of(call.right.data));
    prefer(Preference::AlignmentB, alignment_of(call.left.data));
    for (const Preference what : {Preference::AlignmentC, Preference::AlignmentD})
      prefer(what, std::min(alignment_of(call.result.data), alignment_of(call.bias)));
    int found = 0;
    lt(lt.choose, lt.handle, matmul_.get(), a_.get(), b_.get(), d_.get(), d_.get(), preference.get(), 1,
       &heuristic_, &found);
    if (found == 0) {
      throw SystemError(concat("cuBLASLt has no algorithm for ", call.batches, " products of ", call.rows,
                               " x ", call.columns, " x ", call.depth,
                               ". Set the option 'matmul' to 'generated'."));
    }
  }

  void run(const Arguments& call, Stream stream) const {
    static constexpr float one = 1, zero = 0;
    const std::uintptr_t skipped = -reinterpret_cast<std::uintptr_t>(call.workspace) % workspace_alignment;
    set_bias(call);
    lt_(lt_.matmul, lt_.handle, matmul_.get(), &one, call.right.data, a_.get(), call.left.data, b_.get(),
        &zero, call.result.data, d_.get(), call.result.data, d_.get(), &heuristic_.algorithm,
        call.workspace + skipped, static_cast<std::size_t>(call.workspace_bytes) - workspace_alignment,
        stream);
  }

 private:
  // Of `count` lines of this `length`, or the other way round.
  Library::Owned layout(const Arguments& call, const Arguments::Matrices& matrices, DType dtype,
                        std::int64_t length, std::int64_t count, bool is_that_way) const {
    if (!is_that_way) std::swap(length, count);
    Library::Owned layout =
        lt_.make(lt_.create_layout, lt_.destroy_layout, data_type(dtype), length, count, matrices.pitch);
    if (call.batches > 1) {
      lt_.set(lt_.set_layout, layout.get(), LayoutAttribute::BatchCount,
              static_cast<std::int32_t>(call.batches));
      lt_.set(lt_.set_layout, layout.get(), LayoutAttribute::BatchStride, matrices.batch_stride);
    }
    return layout;
  }

  void set_bias(const Arguments& call) const {
    if (has_bias_) lt_.set(lt_.set_matmul, matmul_.get(), MatmulAttribute::BiasPointer, call.bias);
  }

  const Library& lt_;
  bool has_bias_;
  Library::Owned matmul_, a_, b_, d_;
  Heuristic heuristic_{};
};

class CublasGemm final : public LoadedKernel {
 public:
  CublasGemm(const Library& lt, const LibraryGemm& gemm) : lt_(lt), gemm_(gemm) {}

  bool fits(const LaunchShape&) const override { return true; }

  void launch(const LaunchShape&, std::span<void* const> arguments, std::span<const MemoryRange>,
              Stream stream) const override {
    const Arguments call = Arguments::from(arguments);
    const ContextScope scope(lt_.driver, lt_.context, stream);
    const std::lock_guard lock(mutex_);  // A problem holds the address of its bias.
    if (problems_.size() >= most_kept_problems) problems_.clear();
    problems_.try_emplace(key_of(call), lt_, gemm_, call).first->second.run(call, stream);
  }

 private:
  using Key = std::array<std::int64_t, 15>;

  static Key key_of(const Arguments& call) {
    Key key = {call.batches,           call.rows, call.columns, call.depth, call.workspace_bytes,
               alignment_of(call.bias)};
    auto next = key.begin() + 6;
    for (const Arguments::Matrices& each : {call.left, call.right, call.result})
      next = std::ranges::copy(
                 std::array<std::int64_t, 3>{alignment_of(each.data), each.pitch, each.batch_stride}, next)
                 .out;
    return key;
  }

  const Library& lt_;
  const LibraryGemm gemm_;
  mutable std::mutex mutex_;
  mutable std::map<Key, Problem> problems_;
};

}  // namespace

Cublas::Cublas(const Driver& driver, cu::Context context) : library_(new Library{driver, context}) {
  const ContextScope scope(driver, context);
  const RelaxedCapture relaxed(driver);
  (*library_)(library_->create, &library_->handle);
}

Cublas::~Cublas() = default;

const LoadedKernel& Cublas::load(const LibraryGemm& gemm) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<LoadedKernel>& loaded = loaded_[gemm];
  if (!loaded) loaded = std::make_unique<CublasGemm>(*library_, gemm);
  return *loaded;
}

}  // namespace warpweld
