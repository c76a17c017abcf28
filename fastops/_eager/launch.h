// The launch of a compiled Triton kernel as an op, which a replay can hold like any other.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include "replay.h"

namespace fastops {

// Declared here, since the gate is built without CUDA's headers.
using cuLaunchKernel_t = int(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void* stream, void** parameters, void** extra);

// `words` has the bits of each parameter. The tensors' addresses go to the `places` in it.
inline void launch(const std::string& label, int64_t function, int64_t programs, int64_t threads,
                   int64_t shared_bytes, std::vector<int64_t> words, at::IntArrayRef places,
                   at::TensorList tensors) {
  if (Recorder::current) {
    return;  // Triton has just made this launch
  }
  static const auto launch_kernel = reinterpret_cast<cuLaunchKernel_t*>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel"));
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
  const int error = launch_kernel(reinterpret_cast<void*>(function), programs, 1, 1, threads, 1, 1,
                                  shared_bytes, stream, parameters.data(), nullptr);
  TORCH_CHECK(error == 0, label, ": the launch failed with CUDA driver error ", error);
}

}  // namespace fastops
