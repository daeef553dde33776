// A segment as a GEMM with few rows.
#pragma once

#include <optional>
#include <vector>

#include "schedule/matmul/gemm.h"
#include "schedule/matmul/skinny/decoder.h"
#include "schedule/matmul/work.h"

namespace warpweld::matmul::skinny {

// It has one pass and no reduction. Its right factors are the weights, whichever side the program has them
// on. Rows and columns may be several runs, since no TMA loads them.
struct Work : matmul::Work {
  int most_rows;
  std::vector<Decoder> decoders;    // One for each part, or none.
  std::optional<Segment> prologue;  // See prologue.h.

  const term::Matmul& product() const { return leader(passes.front()); }
  int run() const { return decoders.empty() ? Decoder::stream_bytes / 2 : decoders.front().run(); }
  bool has_stream() const { return decoders.empty() || decoders.front().stream; }
  int words() const;
};

// `producer`, if any, is the loop that stores the left factor, and must become the prologue.
std::optional<Work> find_work(const Gemm& gemm, const Segment* producer, Facts& facts);

}  // namespace warpweld::matmul::skinny
