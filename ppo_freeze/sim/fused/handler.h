// The entry point that XLA calls: it shares the blocks of envs among XLA's own threads.
#pragma once
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

struct Job {
  Batch batch;
  std::atomic<int64_t> taken{0}, finished{0};  // in envs

  void work() {
    for (int64_t first; (first = taken.fetch_add(kLanes)) < batch.size; finished += kLanes)
      step_block(batch, first);
  }
};

ffi::Error step(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  // Shared, since a helper may start after the work is over; it then finds nothing to take.
  auto job = std::make_shared<Job>();
  for (size_t a = 0; a < kArgSizes.size(); ++a)
    job->batch.args[a] = (const int32_t*)args.get<ffi::AnyBuffer>(a)->untyped_data();
  for (size_t r = 0; r < kResultSizes.size(); ++r) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(r);
    job->batch.results[r] = (int32_t*)result.untyped_data();
    if (kResultSizes[r]) job->batch.size = result.element_count() / kResultSizes[r];
  }

  // This thread works too and waits only for blocks under way, so a busy pool can't deadlock it.
  const int64_t helpers = std::min(pool.num_threads(), job->batch.size / kLanes) - 1;
  for (int64_t i = 0; i < helpers; ++i) pool.Schedule([job] { job->work(); });
  job->work();
  while (job->finished < job->batch.size) std::this_thread::yield();
  return ffi::Error::Success();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* FusedStep(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    FusedStep, step, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets());
