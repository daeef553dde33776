#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/error.h"

namespace warpweld {

// A well-formed graph could not be compiled for a call. Nothing of that call has run, so the caller may take
// another route.
class CompilerFault : public InternalError {
 public:
  explicit CompilerFault(const std::string& message, std::vector<int> origins = {})
      : InternalError(message), origins(std::move(origins)) {}

  std::vector<int>
      origins;  // Of the nodes in the segments at fault, or none if the fault lies in no segment.

  // With these, `Program::explain` meets the same fault.
  std::vector<std::int64_t> symbols, phases;
  std::string architecture;
};

// Runs a part of the compiler, and returns its fault if it has one. What is no fault of the compiler's, such
// as a missing library or an interrupt, passes through.
template <class Work>
std::optional<CompilerFault> fault_of(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const CompilerFault& fault) {
    return fault;
  } catch (const InternalError& error) {
    return CompilerFault(error.what());
  } catch (const std::logic_error& error) {
    return CompilerFault(error.what());
  } catch (const std::overflow_error& error) {
    return CompilerFault(error.what());
  } catch (const std::bad_optional_access& error) {
    return CompilerFault(error.what());
  } catch (const std::bad_variant_access& error) {
    return CompilerFault(error.what());
  }
}

}  // namespace warpweld
