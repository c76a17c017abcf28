// What the gate remembers a call by: all of its arguments but the tensors' data.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <string_view>

namespace fastops {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using Arguments = c10::ArrayRef<IValue>;
using Signature = c10::SmallVector<int64_t, 64>;

// Any other key belongs to a subclass, a layout, a transform or a mode, which must see torch's ops.
inline bool is_plain(DispatchKeySet keys) {
  constexpr DispatchKeySet kPlain =
      DispatchKeySet({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::BackendSelect}) |
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  return (keys | kPlain) == kPlain;
}

// In order, and inside lists too. A tensor may be undefined.
template <typename Visit>
void for_each_tensor(Arguments arguments, const Visit& visit) {
  for (const IValue& argument : arguments) {
    if (argument.isTensor()) {
      visit(argument.toTensor());
    } else if (argument.isList()) {
      for_each_tensor(argument.toListRef(), visit);
    }
  }
}

// Sizes and numbers that change a little at each step must not take every step to Python.
struct LeadingBits {
  uint64_t operator()(int64_t size) const {
    return size & ~((std::bit_floor<uint64_t>(size | 4) >> 2) - 1);
  }
  // A round number, such as 1 or 2, may have a kernel of its own.
  double operator()(double number) const {
    constexpr uint64_t kLowBits = (uint64_t{1} << 50) - 1;
    const auto bits = std::bit_cast<uint64_t>(number);
    return std::bit_cast<double>(bits & kLowBits ? bits | kLowBits : bits);
  }
};

struct NoSizes : LeadingBits {
  using LeadingBits::operator();
  uint64_t operator()(int64_t) const { return 0; }
};

// Appends `arguments`, with sizes, strides and doubles rounded. Returns whether they are plain.
template <typename Round>
bool describe(Arguments arguments, const Round& round, Signature& signature) {
  enum Tag { kTensor, kList, kInt, kBool, kDouble, kString, kNone };
  const auto add = [&](auto... parts) { (signature.push_back(static_cast<int64_t>(parts)), ...); };
  for (const IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      const at::Tensor& x = argument.toTensor();
      if (!is_plain(x.key_set()) || x._fw_grad(0).defined()) {
        return false;
      }
      add(kTensor, x.scalar_type(), x.get_device(), x.requires_grad(), x.is_contiguous(), x.dim());
      for (int64_t axis = 0; axis < x.dim(); ++axis) {
        add(round(x.size(axis)), round(x.stride(axis)));
      }
    } else if (argument.isList()) {
      add(kList, argument.toListRef().size());
      if (!describe(argument.toListRef(), round, signature)) {
        return false;
      }
    } else if (argument.isInt()) {
      add(kInt, argument.toInt());
    } else if (argument.isBool()) {
      add(kBool, argument.toBool());
    } else if (argument.isDouble()) {
      add(kDouble, std::bit_cast<int64_t>(round(argument.toDouble())));
    } else if (argument.isString()) {
      add(kString, argument.toStringRef().size());
      std::ranges::for_each(argument.toStringRef(), add);
    } else if (argument.isNone() || argument.isTensor()) {
      add(kNone, argument.isNone());
    } else {
      return false;
    }
  }
  return true;
}

// There is none if an argument is not plain.
template <typename Round>
std::optional<size_t> hash_of(Signature signature, Arguments arguments, const Round& round) {
  if (!describe(arguments, round, signature)) {
    return std::nullopt;
  }
  const auto* bytes = reinterpret_cast<const char*>(signature.data());
  return std::hash<std::string_view>()({bytes, signature.size_in_bytes()});
}

// Appends all of some plain arguments that a takeover may choose its kernels by.
inline Signature exact_signature(Signature signature, Arguments arguments) {
  constexpr int64_t kVectorBytes = 16;
  describe(arguments, std::identity(), signature);
  c10::SmallVector<const at::Tensor*> earlier;
  for_each_tensor(arguments, [&](const at::Tensor& x) {
    if (x.defined()) {
      signature.push_back(reinterpret_cast<intptr_t>(x.const_data_ptr()) % kVectorBytes);
      signature.push_back(x.storage_offset() % kVectorBytes);
      for (const at::Tensor* other : earlier) {
        signature.push_back(x.is_alias_of(*other) + x.is_same(*other));
      }
      earlier.push_back(&x);
    }
  });
  return signature;
}

}  // namespace fastops
