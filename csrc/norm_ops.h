// The reduction ops of the norm family, each on any of the sums in powers.h.
#pragma once

#include "powers.h"

namespace fastops {

template <class Powers>
struct Norm : Powers {
  using Powers::Powers;
  using V = typename Powers::V;
  static constexpr bool kReduces = true;
  static constexpr bool kSharesTies = false;

  FASTOPS_INLINE V factor(V peak, V total, V) const { return this->norm(peak, total, V{} + 1); }
};

template <class Powers>
struct NormBackward : Powers {
  using Powers::Powers;
  using V = typename Powers::V;
  static constexpr bool kSharesTies = true;

  FASTOPS_INLINE V factor(V& peak, V total, V grad) const {
    peak = this->norm(peak, total, V{} + 1);
    return this->share(grad, total);
  }
  FASTOPS_INLINE V finish(V x, V, V norm, V weight) const { return this->slope(x, norm, weight); }
};

template <class Powers>
struct Normalize : Powers {
  using V = typename Powers::V;
  using T = Element<V>;
  static constexpr bool kIsRare = Powers::kHasPeak;
  static constexpr bool kSharesTies = false;

  Normalize(const Order& order, double eps) : Powers(order), eps(eps) {}
  FASTOPS_INLINE V factor(V& peak, V total, V) const {
    const V shrink =
        Powers::kHasPeak ? (abs(peak) > T(0x1p64) ? splat(T(0x1p-64)) : V{} + 1) : V{} + 1;
    return max(eps * shrink, this->norm(std::exchange(peak, shrink), total, shrink));
  }
  FASTOPS_INLINE V finish(V x, V, V shrink, V divisor) const {
    return (Powers::kHasPeak ? x * shrink : x) / divisor;
  }

  T eps;
};

// Takes each lane's norm. Sums grad * x, scaled as the terms of a 1-norm are.
template <class Powers>
struct NormalizeBackward : Powers {
  using V = typename Powers::V;
  using T = Element<V>;
  static constexpr bool kCancels = true;

  NormalizeBackward(const Order& order, double eps)
      : Powers({1, order.n, order.out_of_range}), powers(order), eps(eps) {}
  FASTOPS_INLINE V term(V x, V grad, V peak) const { return scaled(x, peak) * grad; }
  FASTOPS_INLINE auto underflows(V x, V grad) const {
    return (abs(x * grad) < Powers::kLeastTerm) & (x != 0) & (grad != 0);
  }
  FASTOPS_INLINE V factor(V& peak, V total, V norm) const {
    const V along_result = total / scaled(norm, std::exchange(peak, norm));
    return norm < eps ? V{} : along_result;
  }
  FASTOPS_INLINE V finish(V x, V grad, V norm, V along_result) const {
    return (grad - along_result * powers.slope(x, norm, V{} + 1)) / max(splat(eps), norm);
  }

  static FASTOPS_INLINE V scaled(V x, V peak) {
    return Powers::kHasPeak ? x * AnyPowers<T>::unit(peak) : x;
  }

  Powers powers;
  T eps;
};

template <template <class> class Op, int P>
struct OnPowers {
  template <class T, class Out>
  using Small = Op<SmallPowers<T, P>>;
};

template <template <class> class Op>
struct On {
  template <class T, class Out>
  using Extreme = Op<ExtremePowers<T, Op<AnyPowers<T>>::kSharesTies>>;
  template <class T, class Out>
  using Any = Op<AnyPowers<T>>;
};

template <template <class> class Op, Casts kCasts, class... Options>
Tensor reduce_extreme(const Operands& operands, double p, int64_t dim, Options... options) {
  return reduce<On<Op>::template Extreme, kCasts>(operands, dim, Order{p}, options...);
}

// For a finite p. If that is one of `kSmall`, the quick sum has the first try.
template <template <class> class Op, Casts kCasts, int... kSmall, class... Options>
Tensor reduce_powers(const Operands& operands, double p, int64_t dim, Options... options) {
  std::atomic<bool> out_of_range = false;
  const Order order{p, operands.x.size(dim), &out_of_range};
  const auto succeeds = [&]<int P>() {
    reduce<OnPowers<Op, P>::template Small, kCasts>(operands, dim, order, options...);
    return !out_of_range;
  };
  if (((p == kSmall && succeeds.template operator()<kSmall>()) || ...)) {
    return operands.out;
  }
  return reduce<On<Op>::template Any, kCasts>(operands, dim, order, options...);
}

}  // namespace fastops
