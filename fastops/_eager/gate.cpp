// A gate stands in the dispatcher in place of one of torch's kernels. It offers each large call on
// plain tensors to Python, or replays what Python did for one like it, and passes every other on.
// In Python it would cost a small call several times as much as the call itself.
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Synchronized.h>
#include <torch/library.h>

#include <atomic>
#include <list>
#include <unordered_map>

#include "launch.h"
#include "replay.h"
#include "signature.h"

namespace fastops {
namespace {

// A call that was taken over in the hope that it will come again.
struct Known {
  Signature signature;  // the exact one
  bool is_recorded = false;
  std::optional<Replay> replay;  // unless recording failed
};

// What is known of the calls that have one rough hash.
struct Memory {
  // Whether they pay if each runs from Python, and if they are replayed.
  std::optional<bool> pays_from_python, pays_replayed;
  std::vector<Known> calls;
};

// Beyond so many, sizes change too often for a recording to be used.
constexpr size_t kMostKnown = 3;
constexpr size_t kMostMemories = 1 << 14;
// By the rough hash. A collision can cost time, but no result is wrong.
thread_local std::unordered_map<size_t, Memory> memories;
// It is part of each signature, so that a new one voids the memories of all threads.
std::atomic<int64_t> generation;
// While a call is taken over, the ops that it runs are torch's.
thread_local bool is_taken_over = false;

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
    // A worker must not wait for the GIL, which the thread that waits for it may hold.
    if (!is_large(arguments) || is_taken_over || !is_plain(keys) || at::in_parallel_region()) {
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
  bool is_large(Arguments arguments) const {
    bool is_found = false;
    for_each_tensor(arguments, [&](const at::Tensor& x) {
      is_found |= x.defined() && is_plain(x.key_set()) && x.numel() * x.itemsize() >= least_bytes_;
    });
    return is_found;
  }

  // None leaves the call to torch.
  IValue offer(Arguments arguments) {
    // The hash of an op is its address, and so tells it from every other.
    const Signature context{static_cast<int64_t>(std::hash<c10::OperatorHandle>()(offer_)),
                            generation.load(), c10::GradMode::is_enabled()};
    const std::optional<size_t> rough = rough_hash(context, arguments);
    if (!rough || !remembers_) {
      return rough ? call_python(arguments, false, can_replay()) : IValue();
    }
    if (memories.size() >= kMostMemories) {
      memories.clear();
    }
    Memory& memory = memories[*rough];
    if (memory.pays_replayed == false) {
      return {};
    }
    Signature exact = exact_signature(context, arguments);
    const auto known = std::ranges::find(memory.calls, exact, &Known::signature);
    if (known == memory.calls.end()) {
      if (can_replay() && memory.calls.size() < kMostKnown) {
        IValue result = judge(memory.pays_replayed, arguments, true);
        memory.calls.push_back({std::move(exact)});  // unless that raised, and gave no verdict
        return result;
      }
    } else if (known->replay) {
      return replay(*known->replay, arguments);
    } else if (!known->is_recorded) {  // only now, since at first the cost model ran ops too
      Recorder recorder(arguments);
      IValue result = call_python(arguments, true, true);
      known->replay = recorder.finish(result);
      known->is_recorded = true;
      return result;
    }
    return judge(memory.pays_from_python, arguments, false);
  }

  IValue judge(std::optional<bool>& pays, Arguments arguments, bool will_replay) const {
    if (pays.has_value()) {
      return *pays ? call_python(arguments, true, false) : IValue();
    }
    IValue result = call_python(arguments, false, will_replay);
    pays = !result.isNone();
    return result;
  }

  // A composite op makes an autograd node in Python, which no replay could.
  bool can_replay() const { return !is_composite_; }

  IValue call_python(Arguments arguments, bool pays, bool will_replay) const {
    c10::Stack stack{pays, will_replay};
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    return taking_over([&] {
      offer_.callBoxedForDispatchKey(DispatchKey::CPU, stack);
      return std::move(stack.back());
    });
  }

  IValue replay(const Replay& replay, Arguments arguments) const {
    try {
      return taking_over([&] { return replay.run(arguments); });
    } catch (const std::out_of_range&) {  // a CPU kernel checks its indices before it writes
      return {};
    }
  }

  template <typename Run>
  IValue taking_over(const Run& run) const {
    using Functions = at::impl::PythonTorchFunctionTLS;
    const auto restore = c10::make_scope_exit([before = Functions::get_disabled_state()] {
      Functions::set_disabled_state(before);
      is_taken_over = false;
    });
    Functions::set_disabled_state(at::impl::ALL_DISABLED);
    is_taken_over = true;
    // Autograd and autocast have dealt with the call already, unless the op is made of others.
    const c10::impl::ExcludeDispatchKeyGuard below(
        is_composite_
            ? DispatchKeySet()
            : c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    return run();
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

void abandon_recording() {
  Recorder::current->abandon();
}

// The calls that were taken over, by name. Counting is an op, so that replays count too.
auto& taken = *new c10::Synchronized<std::unordered_map<std::string, int64_t>>();

void count(const std::string& name) {
  taken.withLock([&](auto& counts) { ++counts[name]; });
}

c10::Dict<std::string, int64_t> counts() {
  c10::Dict<std::string, int64_t> copy;
  for (const auto& [name, calls] : taken.withLock([](const auto& counts) { return counts; })) {
    copy.insert(name, calls);
  }
  return copy;
}

}  // namespace

TORCH_LIBRARY(fastops_gate, m) {
  m.def("open", &open);
  m.def("close_all", &close_all);
  m.def("forget", &forget);
  m.def("launch", &launch);
  m.def("abandon_recording", &abandon_recording);
  m.def("count", &count);
  m.def("counts", &counts);
}

}  // namespace fastops
