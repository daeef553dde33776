// The runtime declares the driver's interface itself. Where NVIDIA's header is at hand, the two must agree.
#include <gtest/gtest.h>

#include "runtime/driver.h"

#if __has_include(<cuda.h>)
#include <cuda.h>
#endif

namespace warpweld::cu {
namespace {

#ifdef CUDA_VERSION

TEST(DriverDeclarations, HaveNvidiasNumbers) {
  const auto pair = [](auto ours, auto theirs) {
    return std::pair(static_cast<int>(ours), static_cast<int>(theirs));
  };
  using enum DeviceAttribute;
  using enum LaunchAttribute::Id;
  const std::pair<int, int> numbers[] = {
      pair(Status::OutOfMemory, CUDA_ERROR_OUT_OF_MEMORY),
      pair(Status::NotInitialized, CUDA_ERROR_NOT_INITIALIZED),
      pair(Status::StubLibrary, CUDA_ERROR_STUB_LIBRARY),
      pair(Status::NoDevice, CUDA_ERROR_NO_DEVICE),
      pair(Status::IllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS),
      pair(Status::LaunchTimeout, CUDA_ERROR_LAUNCH_TIMEOUT),
      pair(Status::Assert, CUDA_ERROR_ASSERT),
      pair(Status::HardwareStackError, CUDA_ERROR_HARDWARE_STACK_ERROR),
      pair(Status::IllegalInstruction, CUDA_ERROR_ILLEGAL_INSTRUCTION),
      pair(Status::MisalignedAddress, CUDA_ERROR_MISALIGNED_ADDRESS),
      pair(Status::InvalidAddressSpace, CUDA_ERROR_INVALID_ADDRESS_SPACE),
      pair(Status::InvalidProgramCounter, CUDA_ERROR_INVALID_PC),
      pair(Status::InvalidValue, CUDA_ERROR_INVALID_VALUE),
      pair(Status::LaunchOutOfResources, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES),
      pair(Status::CooperativeLaunchTooLarge, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE),
      pair(Status::NotSupported, CUDA_ERROR_NOT_SUPPORTED),
      pair(Status::InvalidClusterSize, CUDA_ERROR_INVALID_CLUSTER_SIZE),
      pair(Status::LaunchFailed, CUDA_ERROR_LAUNCH_FAILED),
      pair(Multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      pair(L2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      pair(ThreadsPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      pair(CapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      pair(CapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      pair(SharedBytesPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      pair(RegistersPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
      pair(CooperativeLaunch, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH),
      pair(SharedBytesPerBlockOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      pair(BlocksPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR),
      pair(ClusterLaunch, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH),
      pair(FunctionAttribute::MaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES),
      pair(FunctionAttribute::NonPortableClusterSizeAllowed,
           CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED),
      pair(CaptureStatus::None, CU_STREAM_CAPTURE_STATUS_NONE),
      pair(CaptureMode::Relaxed, CU_STREAM_CAPTURE_MODE_RELAXED),
      pair(TensorMapType::UInt8, CU_TENSOR_MAP_DATA_TYPE_UINT8),
      pair(TensorMapType::UInt16, CU_TENSOR_MAP_DATA_TYPE_UINT16),
      pair(TensorMapType::UInt32, CU_TENSOR_MAP_DATA_TYPE_UINT32),
      pair(TensorMapType::UInt64, CU_TENSOR_MAP_DATA_TYPE_UINT64),
      pair(TensorMapType::Float16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16),
      pair(TensorMapType::Float32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32),
      pair(TensorMapType::Float64, CU_TENSOR_MAP_DATA_TYPE_FLOAT64),
      pair(TensorMapType::BFloat16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
      pair(TensorMapType::TFloat32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32),
      pair(TensorMapSwizzle::None, CU_TENSOR_MAP_SWIZZLE_NONE),
      pair(TensorMapSwizzle::Bytes32, CU_TENSOR_MAP_SWIZZLE_32B),
      pair(TensorMapSwizzle::Bytes64, CU_TENSOR_MAP_SWIZZLE_64B),
      pair(TensorMapSwizzle::Bytes128, CU_TENSOR_MAP_SWIZZLE_128B),
      pair(L2Promotion::Bytes128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
      pair(Cooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE),
      pair(ClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION),
      pair(ProgrammaticStreamSerialization, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION),
  };
  for (std::size_t row = 0; row < std::size(numbers); ++row)
    EXPECT_EQ(numbers[row].first, numbers[row].second) << "in row " << row;
}

TEST(DriverDeclarations, HaveNvidiasLayouts) {
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, threads), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
  EXPECT_GE(alignof(TensorMap), 64U);  // What cuTensorMapEncodeTiled asks for.
}

#else

TEST(DriverDeclarations, HaveNvidiasNumbersAndLayouts) { GTEST_SKIP() << "needs cuda.h"; }

#endif

}  // namespace
}  // namespace warpweld::cu
