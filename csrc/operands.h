// From tensors to what a kernel walks: `(outer, n, inner)` and each operand's strides.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <type_traits>

#include "simd.h"

namespace fastops {

using torch::headeronly::IntHeaderOnlyArrayRef;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

struct Strides {
  int64_t outer = 0;
  int64_t axis = 1;
  int64_t inner = 0;
};

// `outer * inner` independent lanes of `n` elements.
struct Layout {
  int64_t outer = 1;
  int64_t n = 1;
  int64_t inner = 1;
  Strides x, y, out;

  // Whether memory runs along the axis. If not, it runs across `inner`.
  bool is_rows() const { return x.axis == 1 && y.axis == 1 && out.axis == 1; }
};

// `y` has the shape and dtype of `x`, and is `x` for an op of one input. `out` is contiguous, with
// the shape of `x` or with one element for each lane.
struct Operands {
  Tensor x, y, out;
  // One value for each lane, in the dtype of `x` or in the one that it is computed in.
  std::optional<Tensor> per_lane = std::nullopt;
};

// Inputs that form neither rows nor columns are replaced by a copy, held in `out` if it fits.
Layout fold(Operands& operands, int64_t dim);

// An uninitialised contiguous tensor.
Tensor allocate(IntHeaderOnlyArrayRef sizes, ScalarType dtype);

// Unlike `torch::stable::contiguous`, it says so when the memory is full.
Tensor as_contiguous(const Tensor& tensor);

inline Tensor allocate_like(const Tensor& x) {
  return allocate(x.sizes(), x.scalar_type());
}

// With the shape of `x`, but one element along `dim`.
Tensor allocate_reduced(const Tensor& x, int64_t dim, ScalarType dtype);

// Whether most of the output will have left the cache before anything reads it. If so, storing
// around the cache saves reading each line first: a third of the memory traffic.
bool outgrows_cache(const Tensor& out);

// Less work than this does not repay waking a thread.
inline constexpr int64_t kElementsPerThread = 16384;

inline int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

inline bool is_16_bit(ScalarType dtype) {
  return dtype == ScalarType::Half || dtype == ScalarType::BFloat16;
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
    using torch::headeronly::CppTypeToScalarType;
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

}  // namespace fastops
