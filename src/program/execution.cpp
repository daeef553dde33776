#include "program/execution.h"

#include "base/text.h"
#include "program/autotune.h"
#include "program/launcher.h"

namespace warpweld {
namespace {

class Execution {
 public:
  Execution(const Binding& binding, const Invocation& invocation, Host& host, Runtime& runtime,
            const StepDown& step_down, Stream stream)
      : binding_(binding),
        variant_(*binding.variant),
        invocation_(invocation),
        host_(host),
        runtime_(runtime),
        step_down_(step_down),
        buffers_(host, binding.buffers.size() + 1),
        launcher_(binding, invocation.scalars, stream) {}

  void take_inputs(References& inputs) {
    for (std::size_t position = 0; position < invocation_.inputs.size(); ++position) {
      const std::optional<BufferId> id = binding_.input_buffers[position];
      if (!id) continue;
      const TensorView& input = invocation_.inputs[position];
      if (binding_.buffers[index_of(*id)].is_addressed) check_reachable(input, position, invocation_.ordinal);
      buffers_[index_of(*id)] = {inputs.take(position).handle, input.data};
    }
    for (std::size_t position = 0; position < invocation_.inputs.size(); ++position) inputs.release(position);
  }

  void run_from(std::size_t first_step, std::span<Handle> outputs) {
    release_dead(first_step);
    for (std::size_t step = first_step; step < binding_.steps.size(); ++step) {
      try {
        std::visit([&](const auto& kind) { run(kind); }, binding_.steps[step]);
      } catch (const LaunchRefused& refusal) {
        return hand_over(*step_down_(binding_, refusal), step, outputs);
      }
      release_dead(step + 1);
    }
    give_outputs(outputs);
  }

 private:
  // No step is repeated, so an argument is updated once. This execution lives on, since its pool may hold
  // buffers.
  void hand_over(const Binding& substitute, std::size_t step, std::span<Handle> outputs) {
    Execution rest(substitute, invocation_, host_, runtime_, step_down_, launcher_.stream());
    for (std::size_t id = 0; id < variant_.first_workspace; ++id) rest.buffers_[id] = buffers_.take(id);
    rest.run_from(step, outputs);
  }

  void give_outputs(std::span<Handle> outputs) {
    References made(host_, outputs.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const bound::Tensor& output = binding_.outputs[i];
      made[i].handle = output.is_whole ? host_.share(provide(output.buffer).handle) : view_of(output);
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i] = made.take(i).handle;
  }

  // An input that only external calls see may be anywhere.
  static void check_reachable(const TensorView& input, std::size_t position, int ordinal) {
    if (input.ordinal != ordinal) {
      throw UserError(concat("input ", position, " is on ", place_name(input.ordinal),
                             ", but the program runs on ", place_name(ordinal), "."));
    }
    if (input.data == nullptr && spanned_bytes(input.layout) != 0) {
      throw UserError(concat("input ", position, " has elements, but no memory."));
    }
  }

  void run(const bound::Fused& fused) {
    const bound::Plan& plan = choose_candidate(fused, buffers_.all(), launcher_, host_, runtime_);
    for (const BufferUse& use : plan.uses) provide(use.buffer);
    if (variant_.executor.is_emulator()) {
      host_.wait_for([&] { launcher_.launch(plan, buffers_.all()); });
    } else {
      launcher_.launch(plan, buffers_.all());
    }
    runtime_.counters().launches += plan.generated;
  }

  void run(const bound::External& external) {
    References views(host_, external.operands.size()), results(host_, external.results.size());
    operands_.clear();
    for (const bound::Tensor& operand : external.operands) {
      if (!operand.is_whole) views[operands_.size()].handle = view_of(operand);
      operands_.push_back(operand.is_whole ? provide(operand.buffer).handle : views[operands_.size()].handle);
    }
    launcher_.note_foreign_work();
    host_.call(external.call, operands_, external.sizes, external.wanted, results.all());
    for (std::size_t i = 0; i < external.results.size(); ++i) {
      buffers_[index_of(external.results[i].buffer)] = results.take(i);
    }
  }

  Handle view_of(const bound::Tensor& tensor) {
    return host_.view(provide(tensor.buffer).handle, tensor.layout.view(), tensor.offset);
  }

  // Allocates the buffer if this is its first use.
  const HostTensor& provide(BufferId id) {
    HostTensor& tensor = buffers_[index_of(id)];
    if (tensor.handle != nullptr || tensor.data != nullptr) return tensor;
    const bound::Buffer& buffer = binding_.buffers[index_of(id)];
    if (buffer.pool_offset) {
      tensor.data = pool() + *buffer.pool_offset;
      return tensor;
    }
    tensor = host_.allocate(buffer.layout.view());
    if (variant_.buffers[index_of(id)].kind == Buffer::Kind::Zeroed) {
      variant_.executor.clear({tensor.data, buffer.bytes}, launcher_.stream());
    } else {
      variant_.executor.mark_unwritten({tensor.data, buffer.bytes});
    }
    return tensor;
  }

  std::byte* pool() {
    HostTensor& pool = buffers_.all().back();
    if (pool.handle == nullptr) {
      pool = host_.allocate(flat_layout(DType::UInt8, binding_.pool_bytes).view());
      variant_.executor.clear({pool.data, binding_.pool_bytes}, launcher_.stream());
    }
    return pool.data;
  }

  void release_dead(std::size_t steps_run) {
    for (const BufferId id : variant_.dead_after[steps_run]) buffers_.release(index_of(id));
  }

  const Binding& binding_;
  const Variant& variant_;
  const Invocation& invocation_;
  Host& host_;
  Runtime& runtime_;
  const StepDown& step_down_;
  References buffers_;  // By id, and then the pool of zeroed workspaces.
  Launcher launcher_;
  std::vector<Handle> operands_;
};

}  // namespace

void execute(const Binding& binding, const Invocation& invocation, References& inputs, Host& host,
             Runtime& runtime, std::span<Handle> outputs, const StepDown& step_down) {
  Stream stream = binding.variant->executor.is_emulator() ? nullptr : host.stream();
  Execution execution(binding, invocation, host, runtime, step_down, stream);
  execution.take_inputs(inputs);
  execution.run_from(0, outputs);
}

}  // namespace warpweld
