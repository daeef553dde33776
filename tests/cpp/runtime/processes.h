#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <functional>

namespace warpweld {

// Does the work in a forked child, which fails unless it returns true.
inline pid_t start_process(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(120);
  _exit(work() ? 0 : 1);
}

inline bool succeeded(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace warpweld
