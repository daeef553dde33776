#include "kernel/dependent.h"

#include <algorithm>

#include "kernel/ir.h"

namespace warpweld {
namespace {

bool ends_early_loads(const Statement& each) {
  const auto* evaluation = std::get_if<statement::Evaluate>(&each);
  if (evaluation == nullptr || evaluation->value.expression().form != Expression::Form::Call) return false;
  return evaluation->value.expression().operands.front().expression().text == end_of_early_loads;
}

}  // namespace

KernelSource as_dependent(KernelSource launch) {
  if (launch.grid.cooperative || launch.library) return launch;
  Kernel kernel = *launch.kernel;
  std::vector<Value> pointers;
  for (std::size_t i = 0; i < launch.arguments.size(); ++i) {
    if (std::holds_alternative<argument::Pointer>(launch.arguments[i]))
      pointers.push_back(word(kernel.parameters[i].name));
  }
  kernel.headers.emplace("dependent_launch.cuh");
  const auto mark = std::ranges::find_if(kernel.body, ends_early_loads);
  launch.grid.loads_early = mark != kernel.body.end();
  kernel.body.emplace(launch.grid.loads_early ? kernel.body.erase(mark) : kernel.body.begin(),
                      statement::Evaluate{word("await_earlier_kernels")(pointers)});
  launch.grid.dependent = true;
  launch.source = "#define WW_DEPENDENT\n" + print_cuda(kernel);
  launch.kernel = nullptr;
  return launch;
}

bool can_start_early(std::string_view ptx) { return ptx.find("ld.global.nc") == std::string_view::npos; }

}  // namespace warpweld
