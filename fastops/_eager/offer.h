// Offers a call to Python, or replays what Python did for one like it.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <unordered_map>

#include "replay.h"
#include "signature.h"

namespace fastops {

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
inline thread_local std::unordered_map<size_t, Memory> memories;
// It is part of each signature, so that a new one voids the memories of all threads.
inline std::atomic<int64_t> generation;
// While a call is taken over, the ops that it runs are torch's.
inline thread_local bool is_taken_over = false;

class Offer {
 public:
  Offer(c10::OperatorHandle python, bool is_composite, bool remembers)
      : python_(python), is_composite_(is_composite), remembers_(remembers) {}

  // None leaves the call to torch.
  IValue operator()(Arguments arguments) const {
    // The hash of an op is its address, and so tells it from every other.
    const Signature context{static_cast<int64_t>(std::hash<c10::OperatorHandle>()(python_)),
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

 private:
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
      python_.callBoxedForDispatchKey(DispatchKey::CPU, stack);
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

  const c10::OperatorHandle python_;
  const bool is_composite_;
  const bool remembers_;
};

}  // namespace fastops
