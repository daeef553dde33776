#pragma once

#include "base/library_gemm.h"

namespace warpweld::emulator {

// Stands in for cublasLtMatmul. Throws a Fault for a pitch that cuBLASLt rejects.
void multiply(const LibraryGemm& gemm, const LibraryGemm::Arguments& call);

}  // namespace warpweld::emulator
