// The names that a user's C++ may take for granted, since NVRTC has no standard headers.
#pragma once

#include "types.cuh"

using uchar = ww::u8;
using ushort = ww::u16;
using uint = ww::u32;

#ifdef __CUDACC_RTC__
using int8_t = ww::i8;
using int16_t = ww::i16;
using int32_t = ww::i32;
using int64_t = ww::i64;
using uint8_t = ww::u8;
using uint16_t = ww::u16;
using uint32_t = ww::u32;
using uint64_t = ww::u64;
#else
#include <stdint.h>
#endif

// Only their bits: ww::widen and ww::narrow convert.
using half_t = ww::f16;
using bfloat16_t = ww::bf16;
