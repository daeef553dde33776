// A dependent launch starts while the kernel before it still runs, which hides the time that a launch takes.
#pragma once

namespace ww {

#ifdef WW_DEPENDENT
inline constexpr bool is_dependent_launch = true;
#else
inline constexpr bool is_dependent_launch = false;
#endif

// In a dependent launch, the wait takes the place of this call.
__device__ __forceinline__ void end_of_early_loads() {}

template <class T>
__device__ __forceinline__ void may_have_changed(const T* pointer) {
  asm volatile("" ::"l"(pointer) : "memory");
}

// Returns once all earlier kernels have finished and their writes are visible. The compiler is told that
// these reached the arguments: it would otherwise load from one that is `__restrict__` before the wait.
template <class... Pointers>
__device__ __forceinline__ void await_earlier_kernels(Pointers... arguments) {
  (may_have_changed(arguments), ...);
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace ww
