#include "kernel/side_by_side.h"

#include <algorithm>
#include <map>
#include <span>

#include "base/text.h"
#include "kernel/ir.h"

namespace warpweld {
namespace {

constexpr std::size_t parameter_space = 32764;
constexpr std::size_t most_members = 256;  // Each adds to the time that NVRTC takes.

const Parameter first_block{"u32", "first_block"};

std::size_t members_that_fit(const KernelSource& launch) {
  const bool has_tensor_map = std::ranges::any_of(launch.arguments, [](const Argument& argument) {
    return std::holds_alternative<argument::TensorMap>(argument);
  });
  if (has_tensor_map || launch.grid.cooperative) return 1;
  std::size_t bytes = 8;  // Its first block.
  for (const Argument& argument : launch.arguments)
    bytes += std::holds_alternative<argument::Divisor>(argument) ? 24 : 8;
  return std::clamp<std::size_t>(parameter_space / bytes, 1, most_members);
}

std::string name_for(const Parameter& parameter, std::size_t member) {
  return concat(parameter.name, "_", member);
}

// A binary search among the members from `first` up to `end`.
Block pick_arguments(const std::vector<Parameter>& parameters, std::size_t first, std::size_t end) {
  Block block;
  if (end - first == 1) {
    for (const Parameter& parameter : parameters)
      block.emplace_back(statement::Assign{word(parameter.name), word(name_for(parameter, first))});
  } else {
    const std::size_t middle = (first + end) / 2;
    block.emplace_back(statement::If{infix(word("blockIdx.x"), "<", word(name_for(first_block, middle))),
                                     pick_arguments(parameters, first, middle),
                                     pick_arguments(parameters, middle, end)});
  }
  return block;
}

KernelSource joined(std::span<KernelSource> members) {
  if (members.size() == 1) return std::move(members.front());
  const Kernel& single = *members.front().kernel;
  Kernel kernel{
      concat(single.name, "_x", members.size()), single.headers, {}, single.threads, single.resident_blocks};
  KernelSource launch{.name = kernel.name, .grid = members.front().grid};
  std::vector<Parameter> parameters = single.parameters;
  parameters.push_back(first_block);
  Expr& blocks = launch.grid.blocks[0] = 0;
  for (std::size_t member = 0; member < members.size(); ++member) {
    for (const Parameter& parameter : parameters)
      kernel.parameters.push_back({parameter.type, name_for(parameter, member)});
    std::ranges::copy(members[member].arguments, std::back_inserter(launch.arguments));
    launch.arguments.emplace_back(argument::Integer{blocks, DType::Int32});
    blocks += members[member].grid.blocks[0];
  }
  for (const Parameter& parameter : parameters)
    kernel.body.emplace_back(statement::Declare{parameter.type, parameter.name});
  std::ranges::copy(pick_arguments(parameters, 0, members.size()), std::back_inserter(kernel.body));
  // It hides the built-in variable, so that each member counts its blocks from 0. Headers still see that one,
  // and may only take it modulo a team's size, which divides every first block.
  kernel.body.emplace_back(statement::Declare{
      "uint3", "blockIdx", {}, braces({infix(word("::blockIdx.x"), "-", word(first_block.name))}), true});
  std::ranges::copy(single.body, std::back_inserter(kernel.body));
  launch.source = print_cuda(kernel);
  launch.kernel = std::make_shared<const Kernel>(std::move(kernel));
  return launch;
}

}  // namespace

std::vector<KernelSource> side_by_side(std::vector<KernelSource> launches) {
  std::map<std::string, std::vector<KernelSource>> alike;
  for (KernelSource& launch : launches) {
    std::vector<KernelSource>& members = alike[launch.source];
    members.push_back(std::move(launch));
  }
  std::vector<KernelSource> fewer;
  for (auto& [source, members] : alike) {
    const std::size_t most = members_that_fit(members.front());
    for (std::size_t first = 0; first < members.size(); first += most) {
      fewer.push_back(joined(std::span(members).subspan(first, std::min(most, members.size() - first))));
    }
  }
  // What the GPU is likeliest to refuse goes first, while another plan can still take over.
  std::ranges::stable_sort(fewer, std::greater(), [](const KernelSource& launch) {
    const Grid& grid = launch.grid;
    return std::pair(grid.cooperative ? grid.blocks[0].as_constant().value_or(1) : 0, grid.cluster_blocks);
  });
  return fewer;
}

}  // namespace warpweld
