// Writes a decoder for device/matmul/skinny_gemm.cuh. Each function is part of one that takes the Element
// `at`.
#pragma once

#include "schedule/emit/emitter.h"
#include "schedule/matmul/skinny/decoder.h"

namespace warpweld::matmul::skinny {

// The emitter's segment is the decoder's in all of these.
Value stream_address(Emitter& emitter, const Decoder& decoder);
void copy_words(Emitter& emitter, const Decoder& decoder, const Value& copier);
void decode(Emitter& emitter, const Decoder& decoder, const Value& run, const Value& pairs,
            const Value& takes_shortcut);

// Bit fields times a small scale take one instruction of arithmetic in place of two. The check clears
// `is_allowed` for a run that has a larger scale.
bool has_shortcut(const Decoder& decoder);
void check_shortcut(Emitter& emitter, const Decoder& decoder, const Value& run, const Value& is_allowed);

}  // namespace warpweld::matmul::skinny
