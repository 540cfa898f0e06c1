// The entry point that XLA calls: it shares the blocks of envs among XLA's own threads.
// It is written to XLA's C interface, since the C++ one takes longer to compile than a robot does.
#pragma once
#include <sched.h>

#include "xla/ffi/api/c_api.h"

namespace {

// A helper may start after the work is over, so whoever leaves last deletes the job.
struct Job {
  Batch batch;
  int64_t taken = 0, finished = 0;  // in envs
  int64_t users = 1;
};

int64_t add(int64_t& counter, int64_t amount) {  // returns the old value
  return __atomic_fetch_add(&counter, amount, __ATOMIC_ACQ_REL);
}

void work(Job* job) {
  for (int64_t first; (first = add(job->taken, kLanes)) < job->batch.size;) {
    step_block(job->batch, first);
    add(job->finished, kLanes);
  }
}

void leave(Job* job) {
  if (add(job->users, -1) == 1) delete job;
}

void help(void* job) {
  work((Job*)job);
  leave((Job*)job);
}

bool failed(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args destroy = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE};
  destroy.error = error;
  if (error) api->XLA_FFI_Error_Destroy(&destroy);
  return error;
}

// Where XLA has no pool of threads, the calling one does all the work.
void ask_for_help(XLA_FFI_CallFrame* call, Job* job) {
  int64_t threads = 0;
  XLA_FFI_ThreadPool_NumThreads_Args count = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE};
  count.ctx = call->ctx, count.num_threads = &threads;
  if (failed(call->api, call->api->XLA_FFI_ThreadPool_NumThreads(&count))) return;

  XLA_FFI_ThreadPool_Schedule_Args task = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE};
  task.ctx = call->ctx, task.task = help, task.data = job;
  for (int64_t i = 1; i < threads && i < job->batch.size / kLanes; ++i) {
    add(job->users, 1);
    if (failed(call->api, call->api->XLA_FFI_ThreadPool_Schedule(&task))) leave(job);
  }
}

Batch batch_of(const XLA_FFI_CallFrame* call) {
  Batch batch;
  for (size_t a = 0; a < kArgSizes.size(); ++a)
    batch.args[a] = (const int32_t*)((XLA_FFI_Buffer*)call->args.args[a])->data;
  for (size_t r = 0; r < kResultSizes.size(); ++r) {
    const XLA_FFI_Buffer* result = (XLA_FFI_Buffer*)call->rets.rets[r];
    batch.results[r] = (int32_t*)result->data;
    int64_t elements = 1;
    for (int64_t axis = 0; axis < result->rank; ++axis) elements *= result->dims[axis];
    if (kResultSizes[r]) batch.size = elements / kResultSizes[r];
  }
  return batch;
}

// When the handler is registered, XLA calls it to ask which version of the interface it has.
void describe(XLA_FFI_Metadata* metadata) {
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE};
  metadata->api_version.major_version = XLA_FFI_API_MAJOR;
  metadata->api_version.minor_version = XLA_FFI_API_MINOR;
  metadata->traits = 0;
  metadata->state_type_id = {};
}

}  // namespace

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* FusedStep(XLA_FFI_CallFrame* call) {
  if (call->extension_start && call->extension_start->type == XLA_FFI_Extension_Metadata) {
    describe(((XLA_FFI_Metadata_Extension*)call->extension_start)->metadata);
    return nullptr;
  }
  // This thread works too and waits only for blocks under way, so a busy pool can't deadlock it.
  Job* const job = new Job{batch_of(call)};
  ask_for_help(call, job);
  work(job);
  while (add(job->finished, 0) < job->batch.size) sched_yield();
  leave(job);
  return nullptr;
}
