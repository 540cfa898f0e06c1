// The entry point that XLA calls on a GPU. It only queues a kernel on XLA's stream, and neither
// allocates nor waits, so it can be captured in a CUDA graph.
#pragma once
#include <cuda_runtime.h>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

constexpr int kThreads = 32;  // one warp a block spreads a few thousand envs over the whole GPU

__global__ void __launch_bounds__(kThreads) step_envs(Buffers buffers, int64_t size) {
  const int64_t env = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (env < size) step_env(buffers, env);
}

ffi::Error step(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Buffers buffers;
  for (int a = 0; a < kArgs; ++a)
    buffers.args[a] = args.get<ffi::AnyBuffer>(a)->untyped_data();
  int64_t elements = 0;
  for (int r = 0; r < kResults; ++r) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(r);
    buffers.results[r] = result.untyped_data();
    elements += result.element_count();
  }
  if (elements == 0) return ffi::Error::Success();
  const int64_t size = elements / kElementsAnEnv;

  step_envs<<<(size + kThreads - 1) / kThreads, kThreads, 0, stream>>>(buffers, size);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) return ffi::Error::Internal(cudaGetErrorString(status));
  return ffi::Error::Success();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* FusedStep(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    FusedStep, step,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets(),
    {ffi::Traits::kCmdBufferCompatible});
