// The C++ library: define a computation, then run it on raw pointers and a stream. See docs/cpp.md.
#pragma once

#include "warpweld/definition.h"
#include "warpweld/function.h"
#include "warpweld/model.h"
