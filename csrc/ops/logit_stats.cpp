// The CPU kernel of the statistics of logits, and its checks of what it reads. Its schema is in
// fastops/_ops/loss/stats.py.
#include <torch/csrc/stable/library.h>

#include <stdexcept>

#include "logits/row.h"

namespace fastops {
namespace {

using Optional = std::optional<Tensor>;

// The position of each in `numbers`. The first four may be multiplied by `factors`.
enum Number {
  kSlope,
  kCap,
  kTeacherSlope,
  kTeacherCap,
  kScale,
  kSoftScale,
  kTeacherScale,
  kNumbers
};

void check_rows(const Tensor& tensor, const Tensor& x, int64_t classes) {
  STD_TORCH_CHECK(tensor.dim() == 2 && tensor.size(0) == x.size(0) && 0 < classes &&
                      classes <= tensor.size(1) && (tensor.stride(1) == 1 || tensor.size(1) == 1),
                  "fastops: the logits and what goes with them must be rows of all the classes");
}

// A vector as a table of one line.
template <class T>
Table<T> line(const Optional& vector, int64_t length) {
  return {vector ? Optional(torch::stable::unsqueeze(*vector, 0)) : std::nullopt, vector ? 1 : 0,
          length};
}

void check_labels(const Table<int64_t>& labels, int64_t row, int64_t lines, int64_t classes) {
  for (int64_t line = 0; line < lines; ++line) {
    if (const int64_t label = labels.at(line, row); uint64_t(label) >= uint64_t(classes)) {
      throw std::out_of_range("fastops: target " + std::to_string(label) + " is out of range for " +
                              std::to_string(classes) + " classes");
    }
  }
}

template <class T>
const T* keys_of(const Tensor& logits, int64_t row, int64_t n, Keys keys, std::vector<T>& scratch) {
  const T* found = nullptr;
  dispatch(logits.scalar_type(), [&]<class S>(S) {
    if constexpr (std::is_same_v<OpMath<S>, T>) {
      found = read_keys(data<S>(logits) + row * logits.stride(0), n, keys, scratch);
    }
  });
  return found;
}

template <class T>
void write_row(const Tensor& out, int64_t row, int64_t n, auto write) {
  dispatch(out.scalar_type(), [&]<class S>(S) {
    if constexpr (std::is_same_v<OpMath<S>, T>) {
      S* to = mutable_data<S>(out) + row * out.stride(0);
      std::fill(write(to) ? to + n : to, to + out.size(1), S(0));
    }
  });
}

void logit_pass_(Tensor x, Optional other, int64_t classes, std::vector<double> numbers,
                 Optional factors, Optional share, Optional live, std::string stat_names,
                 Optional picks, Tensor stats, Optional argmax, bool reduces,
                 std::string grad_names, Optional grads, Optional spikes, Optional out,
                 bool /* zeroes */) {
  const Names of_stats(reduces ? stat_names : ""), of_grads(grad_names);
  const Names needed(reduces && !stat_names.empty() ? stat_names + " " + grad_names : grad_names);
  const ScalarType math = opmath_dtype(x.scalar_type());
  const bool has_teacher = needed.has_any(kTeacherMax, kTeacherMixtureKl);
  const bool has_weights = needed.has_any(kWeightSum, kWeightedLogProbs);
  STD_TORCH_CHECK(x.dim() == 2 && numbers.size() == kNumbers, "fastops: bad logits or numbers");
  for (const Optional& tensor : {Optional(x), other, out}) {
    if (tensor) {
      check_rows(*tensor, x, classes);
      STD_TORCH_CHECK(opmath_dtype(tensor->scalar_type()) == math, "fastops: unlike dtypes");
    }
  }
  STD_TORCH_CHECK((other || !(has_teacher || has_weights)) && !(has_teacher && has_weights) &&
                      (share || !needed.has_any(kMixtureKl, kTeacherMixtureKl)),
                  "fastops: the statistics need a teacher or weights, and a mixture its share");
  const int64_t rows = x.size(0), picks_per_row = of_stats.counts[kLogProb] + of_stats.counts[kKey];
  const bool non_temporal = out && out->const_data_ptr() != x.const_data_ptr() &&
                            exceeds_cache(*out) && classes >= kMinNonTemporalBytes;

  const auto run = [&]<class T>(T) {
    const Table<T> results(reduces ? Optional(stats) : std::nullopt, of_stats.lines.size(), rows);
    const Table<T> gradients(grads, of_grads.lines.size(), rows), shares = line<T>(share, rows);
    const Table<int64_t> picked(reduces ? picks : std::nullopt, picks_per_row, rows);
    const Table<int64_t> spiked(spikes, of_grads.counts[kLogProb], rows);
    const Table<int64_t> winners = line<int64_t>(argmax, rows);
    const Table<bool> is_live = line<bool>(live, rows);
    const Table<T> varying = line<T>(factors, kScale);
    for (int i = 0; factors && i < kScale; ++i) {
      numbers[i] = numbers[i] == 0 ? 0 : numbers[i] * varying.at(0, i);
    }
    const Keys keys{numbers[kSlope], numbers[kCap]};
    const Keys other_keys{numbers[kTeacherSlope], numbers[kTeacherCap]};

    for (int64_t row = 0; row < rows; ++row) {
      if (!live || is_live.at(0, row)) {
        check_labels(picked, row, picks_per_row, classes);
        check_labels(spiked, row, of_grads.counts[kLogProb], classes);
      }
    }

    // Rows are dealt out in turns, since the ones without work lie side by side.
    const int64_t tasks = std::clamp<int64_t>(rows * classes / kGrainSize, 1, get_num_threads());
    parallel_for(0, tasks, 1, [&](int64_t first_task, int64_t last_task) {
      Row<T> r(classes, needed,
               {T(numbers[kScale]), T(numbers[kSoftScale]), T(numbers[kTeacherScale])});
      std::vector<T> scratch, other_scratch;
      std::vector<Spike> row_spikes;
      for (int64_t task = first_task; task < last_task; ++task) {
        for (int64_t row = task; row < rows; row += tasks) {
          const bool counts = !live || is_live.at(0, row);
          std::array<double, kStats> row_grads{};
          bool trains = false;
          row_spikes.clear();
          for (size_t i = 0, k = 0; counts && i < of_grads.lines.size(); ++i) {
            const double grad = gradients.at(i, row);
            trains |= grad != 0;
            if (of_grads.lines[i] != kLogProb) {
              row_grads[of_grads.lines[i]] += grad;
            } else if (const int64_t label = spiked.at(k++, row); grad != 0) {
              row_spikes.push_back({label, grad});
            }
          }
          if (counts && (reduces || trains)) {
            r.reduce(keys_of(x, row, classes, keys, scratch),
                     other ? keys_of(*other, row, classes, other_keys, other_scratch) : nullptr,
                     share ? shares.at(0, row) : 0);
          }
          for (size_t i = 0, k = 0; i < of_stats.lines.size(); ++i) {
            const Stat stat = of_stats.lines[i];
            results.at(i, row) = !counts ? 0
                                 : stat == kLogProb || stat == kKey
                                     ? r.value_at(stat, picked.at(k++, row))
                                     : r.value(stat);
          }
          if (argmax && reduces) {
            winners.at(0, row) = counts ? r.argmax() : 0;
          }
          if (out) {
            write_row<T>(*out, row, classes, [&](auto* to) {
              if (trains) {
                r.write_gradient(to, row_grads, row_spikes, keys, non_temporal);
              }
              return trains;
            });
          }
        }
      }
    });
  };
  dispatch(x.scalar_type(), [&]<class S>(S) { run(OpMath<S>{}); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_logit_pass_", TORCH_BOX(&logit_pass_));
}

}  // namespace fastops
