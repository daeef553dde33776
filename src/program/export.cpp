#include "program/export.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/divisor.h"
#include "base/error.h"
#include "base/overloaded.h"
#include "base/text.h"

namespace warpweld {
namespace {

struct DTypeSpelling {
  DType dtype;
  std::string_view enumerator;
  std::string_view host_type;
};

// clang-format off
constexpr DTypeSpelling spellings[] = {
    {DType::Bool,       "Bool",       "bool"},
    {DType::UInt8,      "UInt8",      "std::uint8_t"},
    {DType::Int8,       "Int8",       "std::int8_t"},
    {DType::Int16,      "Int16",      "std::int16_t"},
    {DType::Int32,      "Int32",      "std::int32_t"},
    {DType::Int64,      "Int64",      "std::int64_t"},
    {DType::Float16,    "Float16",    ""},
    {DType::BFloat16,   "BFloat16",   ""},
    {DType::Float32,    "Float32",    "float"},
    {DType::Float64,    "Float64",    "double"},
    {DType::UInt16,     "UInt16",     "std::uint16_t"},
    {DType::UInt32,     "UInt32",     "std::uint32_t"},
    {DType::Float8E4M3, "Float8E4M3", ""},
    {DType::Float8E5M2, "Float8E5M2", ""},
    {DType::Float8E8M0, "Float8E8M0", ""},
};
// clang-format on
static_assert(rows_follow_enum_order(spellings, &DTypeSpelling::dtype));

const DTypeSpelling& spelling(DType dtype) { return spellings[static_cast<std::size_t>(dtype)]; }

std::string braces(const auto& items) { return concat("{", join(items, ", "), "}"); }

std::string show(const TensorLayout& layout) {
  return concat("{", spelling(layout.dtype).enumerator, ", ", braces(layout.sizes), ", ",
                braces(layout.strides), "}");
}

// A kernel that loads early is launched as usual, since what precedes it is not known here.
std::string show(const LaunchShape& shape, const Grid& grid) {
  std::string text = concat("{.blocks = ", braces(shape.blocks), ", .threads = ", braces(shape.threads));
  if (shape.shared_bytes > 0) text += concat(", .shared_bytes = ", shape.shared_bytes);
  if (shape.cluster_blocks > 1) text += concat(", .cluster_blocks = ", shape.cluster_blocks);
  if (shape.dependent && !grid.loads_early) text += ", .dependent = true";
  return text + "}";
}

template <class Int>
std::string show(Divisor<Int> divisor) {
  return concat("Divisor<std::uint", 8 * sizeof(Int), "_t>{",
                static_cast<std::make_unsigned_t<Int>>(divisor.value), "u, ", divisor.multiplier, "u, ",
                divisor.shift, "u}");
}

// Each kernel has a file of its own, with the very text that NVRTC compiles, and so the same machine code.
class KernelFiles {
 public:
  // The name of the function that gives the kernel's address.
  std::string entry_of(const KernelSource& kernel) {
    const auto [known, is_new] = names_.try_emplace(kernel.source, kernel.name);
    if (is_new) {
      for (int copy = 2; !taken_.insert(known->second).second; ++copy)
        known->second = concat(kernel.name, "_", copy);
      add_file(kernel, known->second);
    }
    return concat("ww::", known->second, "_kernel");
  }

  std::string declarations() const {
    return join(taken_, "",
                [](const std::string& name) { return concat("const void* ", name, "_kernel();\n"); });
  }
  const std::map<std::string, std::string>& files() const { return files_; }

 private:
  void add_file(const KernelSource& kernel, const std::string& name) {
    std::string text = kernel.source;
    text.replace(text.find(" " + kernel.name + "(", text.rfind("__global__")) + 1, kernel.name.size(), name);
    files_[concat("kernels/", name, ".cu")] =
        concat(text, "\nnamespace ww {\nconst void* ", name,
               "_kernel() { return reinterpret_cast<const void*>(", name, "); }\n}  // namespace ww\n");
    for (const EmbeddedFile& header : headers_used_by(kernel.source))
      files_[concat("device/", header.name)] = header.text;
  }

  std::map<std::string_view, std::string> names_;  // By source.
  std::set<std::string> taken_;
  std::map<std::string, std::string> files_;
};

// Writes the statements that an Execution would carry out.
class RunWriter {
 public:
  RunWriter(const Binding& binding, KernelFiles& kernels)
      : binding_(binding), variant_(*binding.variant), symbols_(binding.symbols), kernels_(kernels) {}

  std::string body() && {
    for (std::size_t step = 0; step < binding_.steps.size(); ++step) {
      std::visit([&](const auto& kind) { write(kind); }, binding_.steps[step]);
      for (const BufferId dead : variant_.dead_after[step + 1]) {
        if (declared_.contains(dead)) line(name_of(dead), " = {};");
      }
    }
    text_ += '\n';
    line("return {", tensors(binding_.outputs), "};");
    return std::move(text_);
  }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_ += concat("  ", parts..., "\n");
  }

  void write(const bound::Fused& fused) {
    const CompiledPlan& plan = fused.step->candidates.front();
    text_ += '\n';
    line("// ", plan.scheduler, ": ", plan.description);
    for (const bound::Launch& launch : fused.candidates.front().launches) {
      if (launch.kernel->source.library)
        throw UserError("a matrix product that needs cuBLASLt cannot be exported");
      std::string arguments;
      for (const Argument& argument : launch.kernel->source.arguments)
        arguments += ",\n         " + value_of(argument);
      line("launch(", kernels_.entry_of(launch.kernel->source), "(), ",
           show(launch.shape, launch.kernel->source.grid), ", stream", arguments, ");");
    }
  }

  void write(const bound::External& external) {
    text_ += '\n';
    const std::string operands = tensors(external.operands);
    const std::string wanted = join(external.wanted, ", ", [](const WantedResult& result) {
      return concat("{", result.position, ", ", show(result.layout), "}");
    });
    line("results = host.call(", external.call, ", {", operands, "}, ", braces(external.sizes), ", {", wanted,
         "});");
    for (std::size_t i = 0; i < external.results.size(); ++i) {
      declared_.insert(external.results[i].buffer);
      line("Tensor ", name_of(external.results[i].buffer), " = std::move(results.at(", i, "));");
    }
  }

  std::string value_of(const Argument& argument) {
    const auto value = [&](const Expr& e) { return evaluate(e, symbols_); };
    return std::visit(
        Overloaded{
            [&](const argument::Pointer& pointer) { return address(pointer.buffer, -value(pointer.phase)); },
            [&](const argument::Integer& integer) {
              return concat(spelling(integer.dtype).host_type, "{", value(integer.value), "}");
            },
            [&](const argument::Divisor& divisor) {
              const std::int64_t number = value(divisor.value);
              return divisor.dtype == DType::Int64 ? show(make_divisor(number))
                                                   : show(make_divisor(static_cast<std::int32_t>(number)));
            },
            [&](const argument::HostScalar& scalar) {
              return concat("as<", spelling(scalar.dtype).host_type, ">(scalars[", scalar.position, "])");
            },
            [&](const argument::TensorMap& map) {
              return concat("tensor_map(", spelling(map.dtype).enumerator, ", ",
                            address(map.buffer, value(map.offset)), ", ",
                            braces(evaluate_all(map.sizes, symbols_)), ", ",
                            braces(evaluate_all(map.byte_strides, symbols_)), ", ", braces(map.box), ", ",
                            map.swizzle_bytes, map.rounds_to_tf32 ? ", true)" : ")");
            },
        },
        argument);
  }

  std::string address(BufferId id, std::int64_t offset) {
    const std::int64_t bytes = offset * size_of(variant_.buffers[index_of(id)].dtype);
    return concat("address(", provide(id), bytes == 0 ? "" : concat(", ", bytes), ")");
  }

  std::string tensors(const std::vector<bound::Tensor>& list) {
    return join(list, ", ", [&](const bound::Tensor& tensor) {
      if (tensor.is_whole) return provide(tensor.buffer);
      return concat("view(", provide(tensor.buffer), ", ", show(tensor.layout.view()), ", ",
                    tensor.offset * size_of(tensor.layout.view().dtype), ")");
    });
  }

  std::string name_of(BufferId id) const {
    const Buffer& buffer = variant_.buffers[index_of(id)];
    return buffer.kind == Buffer::Kind::Input ? concat("inputs[", buffer.position, "]")
                                              : concat("buffer", index_of(id));
  }

  // The buffer's name. At its first use, its allocation is written first.
  std::string provide(BufferId id) {
    const Buffer& declared = variant_.buffers[index_of(id)];
    if (declared.kind != Buffer::Kind::Input && declared_.insert(id).second) {
      line("Tensor ", name_of(id), " = host.allocate(", show(binding_.buffers[index_of(id)].layout.view()),
           ");");
      if (declared.kind == Buffer::Kind::Zeroed) line("clear(", name_of(id), ", stream);");
    }
    return name_of(id);
  }

  const Binding& binding_;
  const Variant& variant_;
  Symbols symbols_;
  KernelFiles& kernels_;
  std::set<BufferId> declared_;
  std::string text_;
};

std::string program_source(const Binding& binding, const InputContract& contract, KernelFiles& kernels) {
  std::string parameters;
  for (std::size_t i = 0; i < binding.inputs.size(); ++i) {
    parameters += concat("      {", show(binding.inputs[i].view()), ", /*written=*/",
                         contract.is_written(i) ? "true" : "false", "},\n");
  }
  const std::string body = RunWriter(binding, kernels).body();
  const bool makes_calls = std::ranges::any_of(
      binding.steps, [](const auto& step) { return std::holds_alternative<bound::External>(step); });
  return concat(
      "// Generated by warpweld for ", binding.variant->executor.device().architecture, ".\n",
      "#include \"launch.h\"\n\n", "namespace ww {\n", kernels.declarations(), "}  // namespace ww\n\n",
      "namespace exported {\n\nusing enum DType;\n\n", "const std::vector<Parameter>& parameters() {\n",
      "  static const std::vector<Parameter> list = {\n", parameters, "  };\n  return list;\n}\n\n",
      "std::vector<Tensor> run(std::vector<Tensor> inputs, const std::vector<Scalar>& scalars, Host& host,\n",
      "                        cudaStream_t stream) {\n", "  check_call(inputs, scalars.size(), ",
      contract.scalar_count(), ");\n", makes_calls ? "  std::vector<Tensor> results;\n" : "", body,
      "}\n\n}  // namespace exported\n");
}

}  // namespace

ExportedProgram export_binding(const Binding& binding, const InputContract& contract) {
  KernelFiles kernels;
  ExportedProgram exported;
  exported.files["program.cu"] = program_source(binding, contract, kernels);
  exported.files.insert(kernels.files().begin(), kernels.files().end());
  for (const auto& [name, text] : export_support_files())
    exported.files.emplace(name.substr(0, name.rfind(".in")), text);

  for (const auto& step : binding.steps) {
    if (const auto* external = std::get_if<bound::External>(&step))
      exported.external_calls.push_back(external->call);
  }
  const std::string& architecture = binding.variant->executor.device().architecture;
  exported.nvcc_flags = {"-std=c++20", "--fmad=false", "-DNDEBUG",
                         "-diag-suppress=177",  // Unused variables.
                         concat("-gencode=arch=compute_", architecture.substr(architecture.find('_') + 1),
                                ",code=", architecture)};
  return exported;
}

}  // namespace warpweld
