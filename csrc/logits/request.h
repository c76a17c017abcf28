// What a call asks of each row of logits. fastops/_ops/loss/stats.py defines the statistics.
#pragma once

#include <algorithm>
#include <array>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "tensor/tensor.h"

namespace fastops {

enum Stat {
  kMax,
  kLogSum,
  kEntropy,
  kSumLogProbs,
  kLogProb,
  kKey,
  kSumKeys,
  kSoftLogSum,
  kSoftEntropy,
  kWeightSum,
  kWeightedLogProbs,
  kTeacherMax,
  kTeacherLogSum,
  kTeacherEntropy,
  kKl,
  kReverseKl,
  kMixtureKl,
  kTeacherMixtureKl,
  kStats
};

inline constexpr std::array<std::string_view, kStats> kStatNames{"max",
                                                                 "log_sum",
                                                                 "entropy",
                                                                 "sum_log_probs",
                                                                 "log_prob",
                                                                 "key",
                                                                 "sum_keys",
                                                                 "soft_log_sum",
                                                                 "soft_entropy",
                                                                 "weight_sum",
                                                                 "weighted_log_probs",
                                                                 "teacher_max",
                                                                 "teacher_log_sum",
                                                                 "teacher_entropy",
                                                                 "kl",
                                                                 "reverse_kl",
                                                                 "mixture_kl",
                                                                 "teacher_mixture_kl"};

// The statistics that the lines of a table stand for.
struct Names {
  explicit Names(const std::string& text) {
    for (size_t begin = 0; begin < text.size();) {
      const size_t end = std::min(text.find(' ', begin), text.size());
      const auto found = std::ranges::find(kStatNames, text.substr(begin, end - begin));
      STD_TORCH_CHECK(found != kStatNames.end(), "fastops: an unknown statistic in ", text);
      lines.push_back(Stat(found - kStatNames.begin()));
      counts[lines.back()] += 1;
      begin = end + 1;
    }
  }

  bool has(Stat stat) const { return counts[stat] > 0; }
  bool has_any(Stat first, Stat last) const {
    return std::any_of(&counts[first], &counts[last] + 1, [](int count) { return count > 0; });
  }

  std::vector<Stat> lines;
  std::array<int, kStats> counts{};
};

// A matrix with any strides, of which each column belongs to one row of logits.
template <class T>
struct Table {
  Table(const std::optional<Tensor>& tensor, int64_t lines, int64_t rows) {
    if (!tensor && lines == 0) {
      return;
    }
    STD_TORCH_CHECK(tensor && tensor->scalar_type() == CppTypeToScalarType<T>() &&
                        tensor->dim() == 2 && tensor->size(0) == lines && tensor->size(1) == rows,
                    "fastops: a table does not match the logits or its names");
    first = const_cast<T*>(data<T>(*tensor));
    strides = {tensor->stride(0), tensor->stride(1)};
  }

  T& at(int64_t line, int64_t row) const { return first[line * strides[0] + row * strides[1]]; }

  T* first = nullptr;
  std::array<int64_t, 2> strides{};
};

// How logits become keys.
struct Keys {
  double slope, cap;  // a cap of 0 is none
};

}  // namespace fastops
