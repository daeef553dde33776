#include "warpweld/function.h"

#include <algorithm>

#include "base/text.h"
#include "library/tensors.h"
#include "program/program.h"

namespace warpweld {
inline namespace library {
namespace {

// A definition has no external calls and returns nothing, so all that its program wants is temporary memory.
// A handle is the address of such memory, or `borrowed` for the caller's.
class PoolHost final : public Host {
 public:
  PoolHost(Runtime& runtime, const Place& place)
      : executor_(runtime.executor(place.ordinal)), stream_(place.stream) {}

  Handle borrowed() { return this; }

  HostTensor allocate(const TensorLayout& layout) override {
    std::byte* memory = executor_.allocate(std::max<std::size_t>(1, spanned_bytes(layout)), stream_);
    return {memory, memory};
  }

  void release(Handle tensor) noexcept override {
    if (tensor != borrowed()) executor_.free(static_cast<std::byte*>(tensor), stream_);
  }

  Stream stream() override { return stream_; }

  Handle view(Handle, const TensorLayout&, std::int64_t) override { refuse(); }
  Handle share(Handle) override { refuse(); }
  void call(int, std::span<const Handle>, std::span<const std::int64_t>, std::span<const WantedResult>,
            std::span<HostTensor>) override {
    refuse();
  }

 private:
  [[noreturn]] static void refuse() { throw UserError("a Function can make no external calls."); }

  Executor& executor_;
  Stream stream_;
};

}  // namespace

Function::Function(Runtime& runtime, const Definition& definition, ProgramOptions options)
    : runtime_(&runtime),
      output_count_(definition.output_count()),
      program_(std::make_shared<Program>(runtime, definition.graph(), std::move(options))) {}

void Function::operator()(const Place& place, const std::vector<Tensor>& inputs,
                          const std::vector<Tensor>& outputs, const std::vector<Scalar>& scalars) const {
  if (outputs.size() != output_count_) {
    throw UserError(
        concat("the function has ", output_count_, " outputs, but was given ", outputs.size(), "."));
  }
  std::vector<std::vector<std::int64_t>> strides;
  std::vector<TensorView> views;
  for (const std::vector<Tensor>* tensors : {&inputs, &outputs}) {
    for (const Tensor& tensor : *tensors) {
      auto* data = static_cast<std::byte*>(const_cast<void*>(tensor.data));
      views.push_back(
          {data,
           {tensor.dtype, tensor.sizes, strides.emplace_back(given_or_contiguous_strides(tensor))},
           place.ordinal});
    }
  }
  PoolHost host(*runtime_, place);
  const std::vector<Handle> handles(views.size(), host.borrowed());
  program_->run(host, {.ordinal = place.ordinal, .inputs = views, .handles = handles, .scalars = scalars},
                {});
}

ProgramReport Function::explain(const Device& device, const std::vector<std::int64_t>& symbols) const {
  return program_->explain(symbols, {}, device);
}

}  // namespace library
}  // namespace warpweld
