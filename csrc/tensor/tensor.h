// What every kernel needs of torch's stable tensors: allocating them, and turning their dtypes into
// C++ types.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

#include "simd/vec.h"

namespace fastops {

using torch::headeronly::CppTypeToScalarType;
using torch::headeronly::IntHeaderOnlyArrayRef;
using torch::headeronly::ScalarType;
using torch::stable::get_num_threads;
using torch::stable::parallel_for;
using torch::stable::Tensor;

template <class S>
const S* data(const Tensor& tensor) {
  return static_cast<const S*>(tensor.const_data_ptr());
}

template <class S>
S* mutable_data(const Tensor& tensor) {
  return static_cast<S*>(tensor.mutable_data_ptr());
}

// An uninitialised contiguous tensor.
Tensor allocate(IntHeaderOnlyArrayRef sizes, ScalarType dtype);

// Unlike `torch::stable::contiguous`, it says so when the memory is full.
Tensor as_contiguous(const Tensor& tensor, std::optional<ScalarType> dtype = std::nullopt);

inline Tensor allocate_like(const Tensor& x) {
  return allocate(x.sizes(), x.scalar_type());
}

// Returns `x`, once it is sure that a result of that dtype can take its place.
Tensor overwritten(const Tensor& x, ScalarType dtype);

// With the shape of `x`, but one element along `dim`.
Tensor allocate_reduced(const Tensor& x, int64_t dim, ScalarType dtype);

// Whether most of the output will have left the cache before anything reads it. If so, a
// non-temporal store saves reading each line first: a third of the memory traffic.
bool exceeds_cache(const Tensor& out);

// Less work than this does not repay waking a thread.
inline constexpr int64_t kGrainSize = 16384;

inline int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

inline bool is_16_bit(ScalarType dtype) {
  return dtype == ScalarType::Half || dtype == ScalarType::BFloat16;
}

inline ScalarType opmath_dtype(ScalarType dtype) {
  return is_16_bit(dtype) ? ScalarType::Float : dtype;
}

// The changes of dtype, between 16 bits and float, that a kernel is compiled for.
struct Casts {
  bool widens = false;
  bool narrows = false;
};

// Calls `run(In{}, Out{})` with the C++ types of the two dtypes.
template <Casts kCasts, class Run>
void dispatch(ScalarType in, ScalarType out, Run run) {
  const auto attempt = [&]<class In, class Out>(In, Out) {
    const bool matches = in == CppTypeToScalarType<In>() && out == CppTypeToScalarType<Out>();
    if (matches) {
      run(In{}, Out{});
    }
    return matches;
  };
  bool ran = attempt(float{}, float{}) || attempt(double{}, double{}) || attempt(Half{}, Half{}) ||
             attempt(BFloat16{}, BFloat16{});
  if constexpr (kCasts.widens) {
    ran = ran || attempt(Half{}, float{}) || attempt(BFloat16{}, float{});
  }
  if constexpr (kCasts.narrows) {
    ran = ran || attempt(float{}, Half{}) || attempt(float{}, BFloat16{});
  }
  STD_TORCH_CHECK(ran, "fastops: no kernel from ", in, " to ", out);
}

// Calls `run(S{})` with the C++ type of the dtype.
template <class Run>
void dispatch(ScalarType dtype, Run run) {
  dispatch<Casts{}>(dtype, dtype, [&]<class S>(S, S) { run(S{}); });
}

}  // namespace fastops
