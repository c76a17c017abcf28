// The loops of the instructions, and the buffers between them.
#include "segment/evaluator.h"

#include <algorithm>

#include "simd/math.h"
#include "simd/memory.h"

namespace fastops {
namespace {

constexpr int64_t kWindowBytes = 8192;
constexpr int64_t kEntriesAhead = 24;

template <class V>
FASTOPS_INLINE V exp_of_any(V x) {
  // The plain one overflows a little early.
  const auto is_large = x > 64;
  const V result = exp(cap_exponent(is_large ? x - 1 : x));
  return is_large ? result * std::numbers::e_v<Element<V>> : result;
}

template <class V>
FASTOPS_INLINE V log_of_any(V x) {
  using T = Element<V>;
  const auto is_subnormal = x < std::numeric_limits<T>::min();
  const V lifted = log(is_subnormal ? x * T(0x1p64) : x);
  const V result = is_subnormal ? lifted - 64 * std::numbers::ln2_v<T> : lifted;
  return x < 0 ? splat(std::numeric_limits<T>::quiet_NaN()) : x == kInfinity<T> ? x : result;
}

template <class S, class V>
FASTOPS_INLINE V rounded_to(V x) {
  if constexpr (std::is_same_v<Element<V>, float>) {
    return widen<S>(narrow<S>(x));
  } else {
    for (int i = 0; i < kWidth<double>; ++i) {
      x[i] = static_cast<float>(S(x[i]));
    }
    return x;
  }
}

// Converts elements that are side by side. It may write up to a vector too many.
template <class S, class T>
FASTOPS_INLINE void convert(const S* from, const S* later, T* to, int64_t length) {
  int64_t i = 0;
  if constexpr (std::is_same_v<S, uint8_t>) {
    for (; i + kWidth<T> <= length; i += kWidth<T>) {
      Vec<uint8_t, kWidth<T>> flags;
      std::memcpy(&flags, from + i, sizeof flags);
      __builtin_prefetch(later + i, 0, 2);
      const auto wide = __builtin_convertvector(
          __builtin_convertvector(flags, Vec<int16_t, kWidth<T>>), Vec<int32_t, kWidth<T>>);
      store(to + i, __builtin_convertvector(wide, Vec<T>));
    }
  } else if constexpr (std::is_same_v<OpMath<S>, T>) {
    for (; i + kInterleave * kWidth<T> <= length; i += kInterleave * kWidth<T>) {
#pragma GCC unroll 4
      for (int64_t at = 0; at < kInterleave * kWidth<T>; at += kWidth<T>) {
        if (at * sizeof(S) % kCacheLine == 0) {
          __builtin_prefetch(later + i + at, 0, 2);
        }
        store(to + i + at, load(from + i + at));
      }
    }
    return for_each_vector<S>(i, length, [&](int64_t at, auto span) FASTOPS_LAMBDA {
      __builtin_prefetch(later + at, 0, 2);
      store(to + at, load(from + at, span));
    });
  }
  for (; i < length; ++i) {
    to[i] = static_cast<OpMath<S>>(from[i]);
  }
}

}  // namespace

template <class T>
Evaluator<T>::Evaluator(const Messages& messages, int64_t outer, int64_t first, int64_t width)
    : messages_(messages),
      width_(width),
      capacity_(std::clamp<int64_t>(kWindowBytes / sizeof(T) / width / 16 * 16, 16, 512)) {
  for (const Operand& operand : messages.operands) {
    std::vector<Run>& runs = runs_.emplace_back();
    const int64_t start = offset_of(operand.outer, outer), size = operand.inner[0].size;
    for (int64_t column = first; column < first + width; column += runs.back().length) {
      const int64_t length = std::min(size - column % size, first + width - column);
      runs.push_back({start + offset_of(operand.inner, column), length});
    }
  }

  // A buffer is used again once its last reader has run.
  const std::vector<Instruction>& program = messages.program;
  std::vector<size_t> last_reader(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    for (int a = 0; a < program[i].arity && !program[i].is_load(); ++a) {
      last_reader[program[i].args[a]] = i;
    }
  }
  const int64_t buffer = ceil_div(capacity_ * width, kWidth<T>) + kInterleave;  // in vectors
  std::vector<int64_t> places, spare;
  int64_t vectors = 0;
  const auto is_short = [&](size_t i) { return program[i].op == Op::kConst && last_reader[i]; };
  for (size_t i = 0; i < program.size(); ++i) {
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (last_reader[earlier] == i && !is_short(earlier)) {
        spare.push_back(places[earlier]);
      }
    }
    if (is_short(i) || spare.empty()) {
      places.push_back(std::exchange(vectors, vectors + (is_short(i) ? kInterleave : buffer)));
    } else {
      places.push_back(spare.back());
      spare.pop_back();
    }
  }
  memory_ = std::make_unique<Vec<T>[]>(vectors);
  for (size_t i = 0; i < program.size(); ++i) {
    values_.push_back({reinterpret_cast<T*>(&memory_[places[i]]), is_short(i) ? 0 : -1});
  }
}

template <class T>
void Evaluator<T>::move_window(int64_t begin, int64_t end) {
  const int64_t* rowptr = messages_.rowptr;
  while (rowptr[row_ + 1] <= begin) {
    ++row_;
  }
  // It ends with a row if it can, so that no entry is computed twice.
  const int64_t limit = std::min(begin + capacity_, messages_.count);
  int64_t row = row_;
  while (rowptr[row] < limit && rowptr[row + 1] <= limit) {
    ++row;
  }
  begin_ = begin;
  end_ = rowptr[row] >= end ? rowptr[row] : limit;
  evaluate(begin_, end_);
}

template <class T>
const T* Evaluator<T>::evaluate(int64_t begin, int64_t end) {
  for (size_t i = 0; i < values_.size(); ++i) {
    const Instruction& next = messages_.program[i];
    T* to = values_[i].at;
    if (!next.is_load()) {
      compute(next, to, values_[i].mask ? (end - begin) * width_ : 1);
    } else if (const ScalarType dtype = messages_.operands[next.args[0]].dtype;
               dtype == ScalarType::Bool) {
      load_slices<uint8_t>(next, begin, end, to);
    } else {
      dispatch(dtype, [&]<class S>(S) { load_slices<S>(next, begin, end, to); });
    }
  }
  return values_.back().at;
}

template <class T>
template <class S>
void Evaluator<T>::load_slices(const Instruction& instruction, int64_t begin, int64_t end,
                               T* to) const {
  const Operand& operand = messages_.operands[instruction.args[0]];
  const std::span<const Run> runs = runs_[instruction.args[0]];
  const S* x = static_cast<const S*>(operand.data);
  const int64_t *slices = operand.slices, *rowptr = messages_.rowptr;
  const int64_t stride = operand.stride, step = operand.inner[0].stride;
  const int64_t last = messages_.count - 1, first_row = row_;
  const bool is_row = instruction.op == Op::kRow && !slices;
  if (!is_row && !slices && runs.size() == 1 && step == 1 && stride == width_) {
    const S* first = x + runs[0].offset + begin * stride;
    return convert(first, first, to, (end - begin) * width_);
  }

  // Calls `copy(from, later, to, length)` for each run. Narrow slices notice every branch here.
  const auto each_run = [=](auto copy) FASTOPS_LAMBDA {
    T* next = to;
    const auto take = [&](Run run, const S* slice, const S* later) FASTOPS_LAMBDA {
      copy(slice + run.offset, later + run.offset, next, run.length);
      next += run.length;
    };
    int64_t k = begin;
    if (slices && runs.size() == 1) {
      const Run run = runs[0];
      for (const int64_t stop = std::min(end, last - kEntriesAhead); k < stop; ++k) {
        take(run, x + slices[k] * stride, x + slices[k + kEntriesAhead] * stride);
      }
    }
    for (int64_t row = first_row; k < end; ++k) {
      while (is_row && rowptr[row + 1] <= k) {
        ++row;
      }
      const auto slice_of = [&](int64_t entry) FASTOPS_LAMBDA {
        return x + (is_row ? row : slices ? slices[entry] : entry) * stride;
      };
      const S *slice = slice_of(k), *later = slice_of(std::min(k + kEntriesAhead, last));
      for (const Run run : runs) {
        take(run, slice, later);
      }
    }
  };
  if (width_ == 1) {
    each_run([](const S* from, const S* later, T* to, int64_t) FASTOPS_LAMBDA {
      __builtin_prefetch(later, 0, 2);
      *to = static_cast<OpMath<S>>(*from);
    });
  } else if (step == 0) {
    each_run([](const S* from, const S* later, T* to, int64_t length) FASTOPS_LAMBDA {
      __builtin_prefetch(later, 0, 2);
      const Vec<T> repeated = splat<T>(static_cast<OpMath<S>>(*from));
      for (int64_t i = 0; i < length; i += kWidth<T>) {
        store(to + i, repeated);
      }
    });
  } else if (step == 1) {
    each_run([](auto... run) FASTOPS_LAMBDA { convert(run...); });
  } else {
    each_run([=](const S* from, const S*, T* to, int64_t length) FASTOPS_LAMBDA {
      for (int64_t i = 0; i < length; ++i) {
        to[i] = static_cast<OpMath<S>>(from[i * step]);
      }
    });
  }
}

template <class T>
void Evaluator<T>::compute(const Instruction& instruction, T* to, int64_t length) const {
  using V = Vec<T>;
  const auto [first, second, third] = instruction.args;
  const Value a = values_[first], b = values_[second], c = values_[third];
  const auto each = [&](auto function) FASTOPS_LAMBDA {
    for (int64_t i = 0; i < length; i += kInterleave * kWidth<T>) {
      const auto results = interleaved([&](int k) FASTOPS_LAMBDA {
        const auto at = [&](Value value) FASTOPS_LAMBDA {
          return load(value.at + (i & value.mask) + k * kWidth<T>);
        };
        if constexpr (std::is_invocable_v<decltype(function), V>) {
          return function(at(a));
        } else if constexpr (std::is_invocable_v<decltype(function), V, V>) {
          return function(at(a), at(b));
        } else {
          return function(at(a), at(b), at(c));
        }
      });
#pragma GCC unroll 4
      for (int k = 0; k < kInterleave; ++k) {
        store(to + i + k * kWidth<T>, results[k]);
      }
    }
  };
  const V one = splat<T>(1), constant = splat<T>(instruction.constant);
  switch (instruction.op) {
      // clang-format off
    case Op::kAbs:      return each([](V x) { return abs(x); });
    case Op::kExp:      return each([](V x) { return exp_of_any(x); });
    case Op::kLog:      return each([](V x) { return log_of_any(x); });
    case Op::kSqrt:     return each([](V x) { return sqrt(x); });
    case Op::kTanh:     return each([](V x) { return tanh(x); });
    case Op::kFloat16:  return each([](V x) { return rounded_to<Half>(x); });
    case Op::kBFloat16: return each([](V x) { return rounded_to<BFloat16>(x); });
    case Op::kAdd:      return each([](V x, V y) { return x + y; });
    case Op::kSub:      return each([](V x, V y) { return x - y; });
    case Op::kMul:      return each([](V x, V y) { return x * y; });
    case Op::kDiv:
    case Op::kDivRn:    return each([](V x, V y) { return x / y; });
    case Op::kMax:      return each([](V x, V y) { return x == x ? max(x, y) : x; });
    case Op::kMin:      return each([](V x, V y) { return x == x ? min(x, y) : x; });
    case Op::kLt:       return each([=](V x, V y) { return x < y ? one : V{}; });
    case Op::kLe:       return each([=](V x, V y) { return x <= y ? one : V{}; });
    case Op::kEq:       return each([=](V x, V y) { return x == y ? one : V{}; });
    case Op::kWhere:    return each([](V x, V y, V z) { return x != 0 ? y : z; });
    default:            return each([=](V) { return constant; });
      // clang-format on
  }
}

template class Evaluator<float>;
template class Evaluator<double>;

}  // namespace fastops
