// cuBLASLt, which is opened when a plan first calls it.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/library_gemm.h"
#include "runtime/driver.h"
#include "runtime/executor.h"

namespace warpweld {

// Of one GPU. It keeps no memory there: each call brings its own workspace, so streams and CUDA graphs share
// none.
class Cublas {
 public:
  Cublas(const Driver& driver, cu::Context context);  // Throws a SystemError if the library is missing.
  ~Cublas();

  const LoadedKernel& load(const LibraryGemm& gemm);

  struct Library;

 private:
  std::unique_ptr<Library> library_;
  std::mutex mutex_;
  std::map<LibraryGemm, std::unique_ptr<LoadedKernel>> loaded_;
};

}  // namespace warpweld
