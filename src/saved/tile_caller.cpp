#include "saved/tile_caller.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "program/references.h"

namespace warpweld::saved {
namespace {

struct Arguments {
  Arguments(const TileUse& use, std::span<const TensorView> operands, Symbols sizes) {
    for (const auto& [operand, window] : use.tensors) {
      TensorView& view = tensors.emplace_back(operands[operand]);
      if (!window) continue;
      view.data += evaluate(window->offset, sizes) * size_of(view.layout.dtype);
      view.layout = layouts.emplace_back(view.layout.dtype, window->shape, window->strides, sizes).view();
    }
    for (const auto& [integer, real_bits] : use.scalars)
      scalars.push_back(integer ? Scalar(evaluate(*integer, sizes))
                                : Scalar(std::bit_cast<double>(real_bits)));
  }

  std::deque<OwnedLayout> layouts;
  std::vector<TensorView> tensors;
  std::vector<Scalar> scalars;
};

class Adapter final : public TileHost {
 public:
  Adapter(Host& host, References& outputs, const MessageHandler& warn)
      : host_(host), outputs_(outputs), warn_(warn) {}

  bool enter(int) override { return true; }
  std::byte* allocate_output(const TensorLayout& layout) override {
    return (outputs_[allocated_++] = host_.allocate(layout)).data;
  }
  Stream stream() override { return host_.stream(); }
  void warn(const std::string& message) override {
    if (warn_) warn_(message);
  }
  void wait_for(const std::function<void()>& work) override { host_.wait_for(work); }

 private:
  Host& host_;
  References& outputs_;
  const MessageHandler& warn_;
  std::size_t allocated_ = 0;
};

}  // namespace

TileCaller::TileCaller(Runtime& runtime, TileUse use, TileDefinition definition,
                       const ProgramOptions& options)
    : runtime_(runtime),
      use_(std::move(use)),
      program_(std::make_shared<TileProgram>(runtime, TileContract(std::move(definition), use_.outputs),
                                             options)) {}

TileCaller::TileCaller(Runtime& runtime, TileUse use, std::shared_ptr<const TileProgram> program,
                       MessageHandler warn)
    : runtime_(runtime), use_(std::move(use)), program_(std::move(program)), warn_(std::move(warn)) {}

void TileCaller::call(Host& host, int ordinal, std::span<const Handle> operands,
                      std::vector<TensorView> views, std::span<const std::int64_t> sizes,
                      std::span<const WantedResult> wanted, std::span<HostTensor> results) const {
  References outputs(host, use_.outputs.size()), written(host, use_.written.size() + 1);
  for (const auto& [operand, is_copied, result] : use_.written) {
    TensorView& view = views[operand];
    written[result] =
        is_copied ? host.allocate(view.layout) : HostTensor{host.share(operands[operand]), view.data};
    if (!is_copied) continue;
    Executor& executor = runtime_.executor(ordinal);
    executor.copy({view.data, spanned_bytes(view.layout)}, written[result].data,
                  executor.is_emulator() ? nullptr : host.stream());
    view.data = written[result].data;
  }
  const Arguments arguments(use_, views, sizes);
  Adapter adapter(host, outputs, warn_);
  program_->run({ordinal, arguments.tensors, arguments.scalars}, adapter);
  References& returned = use_.written.empty() ? outputs : written;
  for (std::size_t i = 0; i < wanted.size(); ++i) results[i] = returned.take(wanted[i].position);
}

void TileCaller::compile(std::span<const TensorView> views, std::span<const std::int64_t> sizes,
                         const Device& device) const {
  const Arguments arguments(use_, views, sizes);
  const TileCall call = {cpu_ordinal, arguments.tensors, arguments.scalars};
  const std::vector<KernelSource> sources = program_->sources(&call, device);
  const std::vector<tile::Function>& kernels = program_->contract().definition().kernels;
  for (std::size_t i = 0; i < sources.size(); ++i)
    compile_tile_kernel(runtime_, kernels[i], sources[i], device, Flavor::Release);
}

}  // namespace warpweld::saved
