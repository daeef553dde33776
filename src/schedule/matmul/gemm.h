// GEMMs together with the loops that store their factors. Some plans run those loops inside the GEMM's
// kernel, and the others run them first.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "schedule/plan.h"
#include "schedule/segment.h"

namespace warpweld::matmul {

struct Gemm {
  Segment segment;
  std::vector<Segment> decoders = {};  // Elementwise loops that store its weights.
};

Schedule schedule_gemm(const Gemm& gemm, const Target& target);

// The estimate for the best plan that has the decoders inside, if there is one.
std::optional<double> decoding_microseconds(const Gemm& gemm, const Target& target);

// One launch for independent GEMMs. None unless it is expected to beat their schedules `apart`.
std::optional<Schedule> schedule_together(std::span<const Gemm> gemms, const std::vector<Schedule>& apart,
                                          const Target& target);

// GEMMs with the loop that makes their factor as a prologue, which stores it only if it `is_shared` with
// other kernels. None unless that is expected to beat the loop and then the schedules `apart`.
std::optional<Schedule> schedule_with_prologue(const Segment& producer, bool is_shared,
                                               std::span<const Gemm> gemms,
                                               const std::vector<Schedule>& apart, const Target& target);

}  // namespace warpweld::matmul
