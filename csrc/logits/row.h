// The statistics of one row of logits, and their gradient. The row's keys and exponentials are kept
// in scratch, which stays in cache, so memory is read once and no exponential is taken twice.
#pragma once

#include <numeric>

#include "logits/request.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace fastops {

template <class T, class Term>
FASTOPS_INLINE double sum_over(int64_t n, Term term) {
  constexpr int64_t kBlock = 16 * kWidth<T>, kStep = kInterleave * kWidth<T>;
  const auto add = [](auto a, auto b) FASTOPS_LAMBDA { return a + b; };
  Vec<double> total{};
  for (int64_t begin = 0; begin < n; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, n);
    Vec<T> sum{};
    int64_t i = begin;
    for (; i + kStep <= end; i += kStep) {
      const auto nth = [&](int k) FASTOPS_LAMBDA { return term(i + k * kWidth<T>, Full{}); };
      sum += pairwise<kInterleave>(nth, add);
    }
    for_each_vector<T>(
        i, end, [&](int64_t at, auto span) FASTOPS_LAMBDA { sum += pad(term(at, span), span, 0); });
    for (const Vec<double>& part : to_doubles(sum)) {
      total += part;
    }
  }
  return reduce_add(total);
}

// The sum of `weights[i] * value(i)`, to which a weight of 0 adds nothing, whatever its value.
template <class T, class Value>
FASTOPS_INLINE double weighted_sum(const T* weights, int64_t n, Value value) {
  return sum_over<T>(n, [&](int64_t i, auto span) FASTOPS_LAMBDA {
    const Vec<T> weight = load(weights + i, span);
    return weight == 0 ? Vec<T>{} : weight * value(i, span);
  });
}

// Returns the keys of `logits`, which are in `scratch` unless the logits are their own keys.
template <class S>
FASTOPS_NOINLINE const OpMath<S>* read_keys(const S* logits, int64_t n, Keys keys,
                                            std::vector<OpMath<S>>& scratch) {
  using T = OpMath<S>;
  const T slope = keys.slope, cap = keys.cap;
  if constexpr (std::is_same_v<S, T>) {
    if (slope == 1 && cap == 0) {
      return logits;
    }
  }
  scratch.resize(n);
  fill(scratch.data(), 0, n, false, [&](int64_t i, auto span) FASTOPS_LAMBDA {
    const Vec<T> scaled = load(logits + i, span) * slope;
    return cap == 0 ? scaled : tanh(scaled) * cap;
  });
  return scratch.data();
}

// It passes over NaN.
template <class T>
FASTOPS_NOINLINE T find_max(const T* keys, int64_t n) {
  constexpr int64_t kStep = kInterleave * kWidth<T>;
  auto maxes = interleaved([](int) FASTOPS_LAMBDA { return splat(-kInfinity<T>); });
  int64_t i = 0;
  for (; i + kStep <= n; i += kStep) {
    __builtin_prefetch(keys + i + 2048 / sizeof(T));
    maxes = interleaved(
        [&](int k) FASTOPS_LAMBDA { return max(load(keys + i + k * kWidth<T>), maxes[k]); });
  }
  Vec<T> all = max(max(maxes[0], maxes[1]), max(maxes[2], maxes[3]));
  for_each_vector<T>(i, n, [&](int64_t at, auto span) FASTOPS_LAMBDA {
    all = max(pad(load(keys + at, span), span, -kInfinity<T>), all);
  });
  return reduce_max(all);
}

// The position of the first key that is NaN or equals `value`, or else `n`.
template <class T>
FASTOPS_NOINLINE int64_t find_first(const T* keys, int64_t n, T value) {
  int64_t i = 0;
  while (i + kWidth<T> <= n &&
         !any((load(keys + i) == value) | (load(keys + i) != load(keys + i)))) {
    i += kWidth<T>;
  }
  return std::find_if(keys + i, keys + n, [=](T key) { return key == value || key != key; }) - keys;
}

// The softmax of `scale * keys`, which is `exps / sum`.
template <class T>
struct Softmax {
  using V = Vec<T>;

  FASTOPS_NOINLINE void compute(const T* of_keys, int64_t n, T of_max, T of_scale) {
    keys = of_keys, max = of_max, scale = of_scale;
    scratch.resize(n);
    T* to = scratch.data();
    sum = sum_over<T>(n, [=](int64_t i, auto span) FASTOPS_LAMBDA {
      const V exps = quick_exp(load(of_keys + i, span) - of_max, of_scale);
      store(to + i, exps, span);
      return exps;
    });
    log_sum = std::log(sum);
  }

  // What a loop needs, by value, so that no store can alias it.
  struct View {
    // A log-probability, before the sum's logarithm is taken off.
    FASTOPS_INLINE V shifted(int64_t i, auto span) const {
      return (load(keys + i, span) - max) * scale;
    }
    FASTOPS_INLINE V exp(int64_t i, auto span) const { return load(exps + i, span); }

    const T *keys, *exps;
    T max, scale;
  };
  View view() const { return {keys, scratch.data(), max, scale}; }

  FASTOPS_NOINLINE double entropy(int64_t n) const {
    const View p = view();
    const auto shifted = [=](int64_t i, auto span) FASTOPS_LAMBDA { return p.shifted(i, span); };
    return log_sum - weighted_sum(p.exps, n, shifted) / sum;
  }

  FASTOPS_NOINLINE double kl_to(const Softmax& other, int64_t n) const {
    const View p = view(), q = other.view();
    const auto ratio = [=](int64_t i, auto span)
                           FASTOPS_LAMBDA { return p.shifted(i, span) - q.shifted(i, span); };
    return weighted_sum(p.exps, n, ratio) / sum + (other.log_sum - log_sum);
  }

  FASTOPS_NOINLINE double kl_to(const T* log_probs, int64_t n) const {
    const View p = view();
    const T rounded = log_sum;
    const auto ratio = [=](int64_t i, auto span) FASTOPS_LAMBDA {
      return p.shifted(i, span) - rounded - load(log_probs + i, span);
    };
    return weighted_sum(p.exps, n, ratio) / sum + (rounded - log_sum);
  }

  const T* keys = nullptr;
  T max = 0, scale = 1;
  double sum = 1, log_sum = 0;
  std::vector<T> scratch;
};

// A class with the gradient of its log-probability.
struct Spike {
  int64_t label;
  double grad;
};

// One thread takes many rows through one of these, which so keeps its scratch.
template <class T>
class Row {
  using V = Vec<T>;
  using Values = std::array<double, kStats>;

 public:
  // `scales` are those of the logits, of their soft form, and of the teacher.
  Row(int64_t n, const Names& needed, std::array<T, 3> scales)
      : n_(n),
        needed_(needed),
        scales_(scales),
        is_soft_apart_(scales[0] != scales[1] && needed.has_any(kSoftLogSum, kTeacherMixtureKl)) {}

  // `other` holds a teacher's keys, or weights. `share` is the teacher's in the mixture.
  FASTOPS_NOINLINE void reduce(const T* keys, const T* other, double share) {
    Values& s = values_;
    other_ = other;
    plain_.compute(keys, n_, find_max(keys, n_), scales_[0]);
    if (is_soft_apart_) {
      soft_.compute(keys, n_, plain_.max, scales_[1]);
    }
    const auto p = plain_.view(), soft_p = soft().view();
    if (needed_.has(kEntropy)) {
      s[kEntropy] = plain_.entropy(n_);
    }
    if (needed_.has(kSumLogProbs)) {
      const auto shifted = [=](int64_t i, auto span) FASTOPS_LAMBDA { return p.shifted(i, span); };
      s[kSumLogProbs] = sum_over<T>(n_, shifted) - n_ * plain_.log_sum;
    }
    if (needed_.has(kSumKeys)) {
      s[kSumKeys] = sum_over<T>(
          n_, [=](int64_t i, auto span) FASTOPS_LAMBDA { return load(keys + i, span); });
    }
    if (needed_.has(kSoftEntropy)) {
      s[kSoftEntropy] = soft().entropy(n_);
    }
    if (needed_.has_any(kWeightSum, kWeightedLogProbs)) {
      const auto weight = [=](int64_t i, auto span)
                              FASTOPS_LAMBDA { return load(other + i, span); };
      const auto weighted = [=](int64_t i, auto span) FASTOPS_LAMBDA {
        return weight(i, span) * soft_p.shifted(i, span);
      };
      s[kWeightSum] = sum_over<T>(n_, weight);
      s[kWeightedLogProbs] = sum_over<T>(n_, weighted) - s[kWeightSum] * soft().log_sum;
    }
    if (needed_.has_any(kTeacherMax, kTeacherMixtureKl)) {
      compare_with_teacher(share);
    }
    set_normaliser(plain_, s[kMax], s[kLogSum]);
    set_normaliser(soft(), s[kMax], s[kSoftLogSum]);
  }

  double value(Stat stat) const { return values_[stat]; }

  double value_at(Stat stat, int64_t label) const {
    const double key = plain_.keys[label];
    return stat == kKey ? key : (key - plain_.max) * plain_.scale - plain_.log_sum;
  }

  int64_t argmax() const { return find_first(plain_.keys, n_, T(values_[kMax])); }

  // `grads` holds the gradient of each statistic, and `out` may be where the keys are.
  template <class S>
  FASTOPS_NOINLINE void write_gradient(S* out, Values grads, std::vector<Spike>& spikes, Keys keys,
                                       bool non_temporal) const {
    const Values& s = values_;
    const Softmax<T>&plain = plain_, &soft = this->soft();
    // These leave out the chain rule's factor for the cap, which differs from class to class.
    const double slope = keys.slope * (keys.cap == 0 ? 1 : keys.cap);
    for (int stat = 0; stat < kStats; ++stat) {
      grads[stat] *= slope * (stat < kSoftLogSum ? plain.scale : soft.scale);
    }
    const auto times = [&](Stat stat, double value) {
      return needed_.has(stat) ? grads[stat] * value : 0;
    };
    double of_probs =
        grads[kLogSum] - n_ * grads[kSumLogProbs] - times(kEntropy, s[kEntropy] - plain.log_sum);
    for (Spike& spike : spikes) {
      of_probs -= spike.grad *= slope * plain.scale;
    }
    const double of_soft_probs =
        grads[kSoftLogSum] + grads[kKl] - times(kSoftEntropy, s[kSoftEntropy] - soft.log_sum) -
        times(kWeightedLogProbs, s[kWeightSum]) -
        times(kReverseKl, s[kReverseKl] + (soft.log_sum - teacher_.log_sum)) -
        times(kMixtureKl, s[kMixtureKl] + soft.log_sum);

    const auto p = plain.view(), soft_p = soft.view(), q = teacher_.view();
    const T of_exp = of_probs / plain.sum, of_shifted = -grads[kEntropy] / plain.sum;
    const T of_soft_exp = of_soft_probs / soft.sum;
    const T of_soft_shifted =
        (grads[kReverseKl] + grads[kMixtureKl] - grads[kSoftEntropy]) / soft.sum;
    const T of_teacher_shifted = -grads[kReverseKl] / soft.sum;
    const T of_mixture = -grads[kMixtureKl] / soft.sum, constant = grads[kSumLogProbs];
    const T of_other = grads[kWeightedLogProbs] - times(kKl, 1 / teacher_.sum);
    const T *other = needed_.has(kKl) ? q.exps : other_, *mixture = mixture_.data();
    const T inverse_cap = keys.cap == 0 ? 0 : 1 / keys.cap;
    const bool has_soft = needed_.has_any(kSoftLogSum, kTeacherMixtureKl);

    const auto gradient = [=](int64_t i, auto span, auto is_plain, V at_label) FASTOPS_LAMBDA {
      const V exps = p.exp(i, span);
      V sum = exps * of_exp + (at_label + constant);
      if constexpr (!is_plain) {
        if (of_shifted != 0) {
          sum += exps == 0 ? V{} : exps * p.shifted(i, span) * of_shifted;
        }
        if (has_soft) {
          V factor = splat(of_soft_exp);
          if (of_soft_shifted != 0) {
            factor += soft_p.shifted(i, span) * of_soft_shifted;
          }
          if (of_teacher_shifted != 0) {
            factor += q.shifted(i, span) * of_teacher_shifted;
          }
          if (of_mixture != 0) {
            factor += load(mixture + i, span) * of_mixture;
          }
          sum += soft_p.exp(i, span) == 0 ? V{} : soft_p.exp(i, span) * factor;
          if (of_other != 0) {
            sum += load(other + i, span) * of_other;
          }
        }
        if (inverse_cap != 0) {
          const V tanh = load(p.keys + i, span) * inverse_cap;
          sum *= 1 - tanh * tanh;
        }
      }
      return sum;
    };

    // The classes with a spike go first, since `out` may overwrite their keys.
    std::vector<S> at_spikes;
    for (const Spike& spike : spikes) {
      const auto add_if_same = [&](double sum, Spike s) {
        return s.label == spike.label ? sum + s.grad : sum;
      };
      const T grad = std::accumulate(spikes.begin(), spikes.end(), 0.0, add_if_same);
      at_spikes.push_back(S(gradient(spike.label, Partial{1}, std::false_type{}, splat(grad))[0]));
    }
    const auto write = [&](auto is_plain) FASTOPS_LAMBDA {
      fill(out, 0, n_, non_temporal,
           [=](int64_t i, auto span) FASTOPS_LAMBDA { return gradient(i, span, is_plain, V{}); });
    };
    const bool is_plain = of_shifted == 0 && !has_soft && inverse_cap == 0;
    is_plain ? write(std::true_type{}) : write(std::false_type{});
    store_fence();
    for (size_t k = 0; k < spikes.size(); ++k) {
      out[spikes[k].label] = at_spikes[k];
    }
  }

 private:
  const Softmax<T>& soft() const { return is_soft_apart_ ? soft_ : plain_; }

  void set_normaliser(const Softmax<T>& softmax, double& max, double& log_sum) const {
    max = softmax.max, log_sum = softmax.log_sum;
    if (std::isnan(softmax.sum)) {
      const bool has_nan = find_first(softmax.keys, n_, T(NAN)) < n_;
      max = has_nan ? NAN : max, log_sum = has_nan ? NAN : 0;
    }
  }

  void compare_with_teacher(double share) {
    Values& s = values_;
    teacher_.compute(other_, n_, find_max(other_, n_), scales_[2]);
    set_normaliser(teacher_, s[kTeacherMax], s[kTeacherLogSum]);
    if (needed_.has(kTeacherEntropy)) {
      s[kTeacherEntropy] = teacher_.entropy(n_);
    }
    if (needed_.has(kKl)) {
      s[kKl] = teacher_.kl_to(soft(), n_);
    }
    if (needed_.has(kReverseKl)) {
      s[kReverseKl] = soft().kl_to(teacher_, n_);
    }
    if (needed_.has_any(kMixtureKl, kTeacherMixtureKl)) {
      const auto p = soft().view(), q = teacher_.view();
      const T of_p = (1 - share) / soft().sum, of_q = share / teacher_.sum;
      mixture_.resize(n_);
      fill(mixture_.data(), 0, n_, false, [=](int64_t i, auto span) FASTOPS_LAMBDA {
        const V probs = p.exp(i, span) * of_p + q.exp(i, span) * of_q;
        return log(max(splat(std::numeric_limits<T>::min()), probs));
      });
      s[kMixtureKl] = soft().kl_to(mixture_.data(), n_);
      s[kTeacherMixtureKl] = teacher_.kl_to(mixture_.data(), n_);
    }
  }

  int64_t n_;
  const Names& needed_;
  std::array<T, 3> scales_;
  bool is_soft_apart_;
  const T* other_ = nullptr;
  Softmax<T> plain_, soft_, teacher_;
  std::vector<T> mixture_;  // its log-probabilities
  Values values_{};
};

}  // namespace fastops
