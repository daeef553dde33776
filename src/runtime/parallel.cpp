#include "runtime/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace warpweld {

void for_each_in_parallel(std::size_t count, int jobs, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto drain = [&] {
    try {
      for (std::size_t i = next++; i < count && !failed.test(); i = next++) work(i);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> workers;
    try {
      while (workers.size() + 1 < std::min(count, static_cast<std::size_t>(jobs)))
        workers.emplace_back(drain);
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that exist do all the work.
    }
    drain();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace warpweld
