#pragma once

#include <cstddef>
#include <functional>

namespace warpweld {

// Calls `work` for each index below `count`, on this thread and up to `jobs - 1` others.
// Once a call has thrown no more begin, and its exception is passed on.
void for_each_in_parallel(std::size_t count, int jobs, const std::function<void(std::size_t)>& work);

}  // namespace warpweld
