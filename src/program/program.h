// A graph that can be called.
//
// Nothing is compiled until a call shows its sizes and addresses. What is compiled then, a *variant*, serves
// every later call that satisfies its guards.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/device.h"
#include "base/dtype.h"
#include "base/error.h"
#include "graph/graph.h"
#include "program/host.h"
#include "program/options.h"
#include "program/report.h"
#include "runtime/runtime.h"
#include "runtime/tensor_view.h"

namespace warpweld {

// An input that the graph writes may share memory with another input, or with itself. The graph does not
// describe such a call, and nothing has run.
class OverlapError : public UserError {
 public:
  using UserError::UserError;
};

struct Invocation {
  int ordinal = cpu_ordinal;  // Where the tensors are, and so where kernels run.

  // By position. The program takes over one reference to each of `handles`, even if it throws, and releases
  // it at the input's last use. Sizes and strides are not read after the first release.
  std::span<const TensorView> inputs = {};
  std::span<const Handle> handles = {};

  // One value for each of the graph's symbols, or none, to have them read from the inputs' layouts.
  std::span<const std::int64_t> symbols = {};
  std::span<const Scalar> scalars = {};
};

// Thread-safe, and may be called again from inside one of its own external calls.
class Program {
 public:
  Program(Runtime& runtime, Graph graph, ProgramOptions options = {});
  ~Program();

  std::size_t output_count() const;

  // Enqueues the work, and sets each of `outputs` to a new reference. An output that is an Input node is
  // the object that was passed in, and one that is a whole buffer is no view.
  void run(Host& host, const Invocation& invocation, std::span<Handle> outputs) const;

  // Compiles now what a call with these symbols and aligned inputs will need.
  void prepare(std::span<const std::int64_t> symbols, int ordinal) const;

  // Compiles what such a call would, and needs no GPU. `phases` has a `phase_of` for each input, or is
  // empty if all are aligned.
  ProgramReport explain(std::span<const std::int64_t> symbols, std::span<const std::int64_t> phases,
                        const Device& device) const;

  // Source for calls with these symbols and aligned inputs. Needs no GPU.
  ExportedProgram export_source(std::span<const std::int64_t> symbols, const Device& device) const;

  std::size_t variant_count() const;  // How many are kept now.

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warpweld
