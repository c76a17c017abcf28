// The launch of a compiled Triton kernel as an op, which a replay can hold like any other.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include "replay.h"

namespace fastops {

// The gate is built without CUDA's headers, so `args` must have the types that the driver expects.
template <const char* kName, typename... Args>
void call_driver(Args... args) {
  static const auto function =
      reinterpret_cast<int (*)(Args...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), kName));
  const int error = function(args...);
  TORCH_CHECK(error == 0, "fastops: ", kName, " failed with CUDA driver error ", error);
}

// A thread that has not yet called CUDA's runtime has no context.
inline void ensure_context(int ordinal) {
  static constexpr char kGet[] = "cuCtxGetCurrent", kDevice[] = "cuDeviceGet",
                        kRetain[] = "cuDevicePrimaryCtxRetain", kSet[] = "cuCtxSetCurrent";
  void* context = nullptr;
  call_driver<kGet>(&context);
  if (!context) {
    int device = 0;
    call_driver<kDevice>(&device, ordinal);
    call_driver<kRetain>(&context, device);
    call_driver<kSet>(context);
  }
}

// `words` has the bits of each parameter. The tensors' addresses go to the `places` in it.
inline void launch(const std::string& label, int64_t function, int64_t programs, int64_t threads,
                   int64_t shared_bytes, std::vector<int64_t> words, at::IntArrayRef places,
                   at::TensorList tensors) {
  if (Recorder::current) {
    return;  // Triton has just made this launch
  }
  RECORD_FUNCTION(label.c_str(), Arguments());
  for (size_t i = 0; i < places.size(); ++i) {
    words[places[i]] = reinterpret_cast<intptr_t>(tensors[i].data_ptr());
  }
  // A narrower parameter is read from the start of its word.
  static_assert(std::endian::native == std::endian::little);
  c10::SmallVector<void*, 64> parameters;
  for (int64_t& word : words) {
    parameters.push_back(&word);
  }
  const c10::Device device = tensors.front().device();
  const c10::DeviceGuard on_device(device);
  void* stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  ensure_context(device.index());
  static constexpr char kLaunch[] = "cuLaunchKernel";
  call_driver<kLaunch>(reinterpret_cast<void*>(function), unsigned(programs), 1u, 1u,
                       unsigned(threads), 1u, 1u, unsigned(shared_bytes), stream, parameters.data(),
                       static_cast<void**>(nullptr));
}

}  // namespace fastops
