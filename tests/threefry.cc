// JAX's random bits as one call, with the kernels' cipher. See quick_jax.py.
#include <cstdint>

#include "xla/ffi/api/c_api.h"
#define INLINE inline
#include "threefry.h"

// It takes the key's two words and the counter's two, as arrays of one shape, and gives two.
extern "C" XLA_FFI_Error* Threefry(XLA_FFI_CallFrame* call) {
  if (call->extension_start && call->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* metadata = ((XLA_FFI_Metadata_Extension*)call->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = {};
    return nullptr;
  }
  auto words = [](void* buffer) { return (uint32_t*)((XLA_FFI_Buffer*)buffer)->data; };
  void **args = call->args.args, **results = call->rets.rets;
  const auto* shape = (XLA_FFI_Buffer*)results[0];
  int64_t size = 1;
  for (int64_t axis = 0; axis < shape->rank; ++axis) size *= shape->dims[axis];
  for (int64_t i = 0; i < size; ++i) {
    uint32_t x = words(args[2])[i], y = words(args[3])[i];
    encrypt(words(args[0])[i], words(args[1])[i], x, y);
    words(results[0])[i] = x, words(results[1])[i] = y;
  }
  return nullptr;
}
