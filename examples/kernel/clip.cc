// Clips values to [-limit, limit], where each request may bring a limit of its own.
#include <algorithm>

#include "ifrt_xla/options.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

#ifdef HAS_CUSTOM_OPTIONS
// XLA's own interface, from jax 0.12.2. It needs nothing of ifrt-py, and floats are 32-bit.
using Context = ffi::CustomOptions;
static bool ReadLimit(ffi::Dictionary options, double* limit) {
  if (!options.contains("clip.limit")) return true;
  const auto given = options.get<float>("clip.limit");
  if (given.has_value()) *limit = *given;
  return given.has_value();
}
#else
// On an older jax, our header finds the options by the run id.
using Context = ffi::RunId;
static bool ReadLimit(ffi::RunId run, double* limit) {
  return ifrt_get_float(run.run_id, "clip.limit", limit) != IFRT_WRONG_TYPE;
}
#endif

static ffi::Error Clip(ffi::CtxDecoding<Context>::Type context, ffi::RunId run,
                       ffi::Buffer<ffi::F32> input, ffi::ResultBuffer<ffi::F32> output) {
  double limit = 1.0;
  if (!ReadLimit(context, &limit) || !(limit >= 0)) {
    return ffi::Error::InvalidArgument("clip.limit should be a float of at least 0.0");
  }
  int64_t clipped = 0;
  for (size_t i = 0; i < input.element_count(); ++i) {
    const float value = input.typed_data()[i];
    output->typed_data()[i] = std::clamp<float>(value, -limit, limit);
    clipped += value < -limit || value > limit;
  }
  ifrt_add_counter(run.run_id, "clipped", clipped);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(clip, Clip,
                              ffi::Ffi::Bind()
                                  .Ctx<Context>()
                                  .Ctx<ffi::RunId>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>());
