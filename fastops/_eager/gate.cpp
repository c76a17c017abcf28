// A gate stands in the dispatcher in place of one of torch's kernels. It offers each large call on
// plain tensors to Python, and passes every other on. In Python it would cost a small call several
// times as much as the call itself.
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>
#include <unordered_map>

namespace fastops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;

// Any other key belongs to a subclass, a layout, a transform or a mode, which must see torch's ops.
constexpr DispatchKeySet kPlain =
    DispatchKeySet({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::BackendSelect}) |
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

// While Python has a call, the ops that it runs are torch's.
thread_local bool is_in_offer = false;
// By a call's signature, whether it pays. A collision can cost time, but no result is wrong.
thread_local std::unordered_map<size_t, bool> verdicts;
constexpr size_t kMostVerdicts = 1 << 16;
// It is part of each signature, so that a new one voids the verdicts of all threads.
std::atomic<size_t> generation;

bool is_plain(DispatchKeySet keys) {
  return (keys | kPlain) == kPlain;
}

bool is_large(const IValue& argument, size_t least_bytes) {
  if (argument.isList()) {
    return std::ranges::any_of(argument.toListRef(),
                               [&](const IValue& item) { return is_large(item, least_bytes); });
  }
  if (!argument.isTensor()) {
    return false;
  }
  const at::Tensor& x = argument.toTensor();
  return x.defined() && is_plain(x.key_set()) && x.numel() * x.itemsize() >= least_bytes;
}

// Sizes that change a little at each step must not take every step to Python.
uint64_t leading_bits(uint64_t size) {
  return size & ~((std::bit_floor(size | 4) >> 2) - 1);
}

// Adds all of `argument` but its data to `signature`. Returns whether it is plain.
bool describe(const IValue& argument, size_t& signature) {
  const auto add = [&](const auto&... parts) { signature = c10::get_hash(signature, parts...); };
  if (argument.isTensor() && argument.toTensor().defined()) {
    const at::Tensor& x = argument.toTensor();
    if (!is_plain(x.key_set()) || x._fw_grad(0).defined()) {
      return false;
    }
    add(x.scalar_type(), x.device(), x.requires_grad(), x.is_contiguous());
    for (int64_t axis = 0; axis < x.dim(); ++axis) {
      add(leading_bits(x.size(axis)), leading_bits(x.stride(axis)));
    }
  } else if (argument.isList()) {
    add(argument.toListRef().size());
    return std::ranges::all_of(argument.toListRef(),
                               [&](const IValue& item) { return describe(item, signature); });
  } else if (argument.isInt() || argument.isDouble() || argument.isBool() || argument.isString()) {
    add(IValue::hash(argument));
  } else {
    add(argument.isNone());
  }
  return true;
}

class Gate final : public c10::OperatorKernel {
 public:
  Gate(c10::SafeKernelFunction original, c10::OperatorHandle offer, bool is_composite,
       size_t least_bytes, bool remembers)
      : original_(std::move(original)),
        offer_(offer),
        is_composite_(is_composite),
        least_bytes_(least_bytes),
        remembers_(remembers) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
    const auto large = [&](const IValue& argument) { return is_large(argument, least_bytes_); };
    if (!std::ranges::any_of(arguments, large) || is_in_offer || !is_plain(keys)) {
      return original_.callBoxed(op, keys, stack);
    }
    // Another thread may close the gate while Python has the call.
    const auto self = c10::intrusive_ptr<Gate>::reclaim_copy(this);
    IValue result = offer(arguments);
    if (result.isNone()) {
      return original_.callBoxed(op, keys, stack);
    }
    torch::jit::drop(*stack, count);
    stack->push_back(std::move(result));
  }

 private:
  IValue offer(c10::ArrayRef<IValue> arguments) {
    size_t signature = c10::get_hash(offer_, c10::GradMode::is_enabled(), generation.load());
    const auto plain = [&](const IValue& argument) { return describe(argument, signature); };
    // A worker must not wait for the GIL, which the thread that waits for it may hold.
    if (at::in_parallel_region() || !std::ranges::all_of(arguments, plain)) {
      return {};
    }
    const auto verdict = remembers_ ? verdicts.find(signature) : verdicts.end();
    const bool is_known = verdict != verdicts.end();
    if (is_known && !verdict->second) {
      return {};
    }
    c10::Stack stack{is_known};
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    IValue result = call_python(std::move(stack));
    if (!is_known && remembers_) {
      if (verdicts.size() >= kMostVerdicts) {
        verdicts.clear();
      }
      verdicts[signature] = !result.isNone();
    }
    return result;
  }

  IValue call_python(c10::Stack stack) const {
    using Functions = at::impl::PythonTorchFunctionTLS;
    const auto restore = c10::make_scope_exit([before = Functions::get_disabled_state()] {
      Functions::set_disabled_state(before);
      is_in_offer = false;
    });
    Functions::set_disabled_state(at::impl::ALL_DISABLED);
    is_in_offer = true;
    // Autograd and autocast have dealt with the call already, unless the op is made of others.
    const c10::impl::ExcludeDispatchKeyGuard below(
        is_composite_
            ? DispatchKeySet()
            : c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    offer_.callBoxedForDispatchKey(DispatchKey::CPU, stack);
    return std::move(stack.back());
  }

  const c10::SafeKernelFunction original_;
  const c10::OperatorHandle offer_;
  const bool is_composite_;
  const size_t least_bytes_;
  const bool remembers_;
};

// Never destroyed, since other threads may still run ops while the process exits.
auto& registrations = *new std::list<torch::Library>();

// Torch warns when a kernel is replaced.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void open(const std::string& name, const std::string& overload, const std::string& offer,
          const std::string& key_name, int64_t least_bytes, bool remembers) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name.c_str(), overload.c_str());
  const DispatchKey key = c10::parseDispatchKey(key_name);
  const bool is_composite = key == DispatchKey::CompositeImplicitAutograd;
  auto gate = std::make_unique<Gate>(
      op.getComputedKernelForDispatchKey(is_composite ? DispatchKey::CPU : key),
      dispatcher.findSchemaOrThrow(offer.c_str(), ""), is_composite, least_bytes, remembers);
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  registrations.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__)
      .impl(c10::toString(op.operator_name()).c_str(),
            torch::CppFunction::makeFromBoxedFunctor(std::move(gate)));
}

void close_all() {
  registrations.clear();
}

void forget() {
  ++generation;
}

}  // namespace

TORCH_LIBRARY(fastops_gate, m) {
  m.def("open", &open);
  m.def("close_all", &close_all);
  m.def("forget", &forget);
}

}  // namespace fastops
