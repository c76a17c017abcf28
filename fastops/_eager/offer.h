// Offers a call to Python, or replays what Python did for one like it.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <functional>
#include <mutex>

#include "memory.h"

namespace fastops {

// All threads share it, since a server may start one for each request. Like the lock, it is never
// destroyed.
inline Memory& shared_memory = *new Memory;
inline std::mutex& memory_lock = *new std::mutex;

template <typename Method, typename... Args>
auto with_memory(Method method, Args&&... args) {
  const std::lock_guard locked(memory_lock);
  return std::invoke(method, shared_memory, std::forward<Args>(args)...);
}

// While a call is taken over, the ops that it runs are torch's.
inline thread_local bool is_taken_over = false;

class Offer {
 public:
  Offer(c10::OperatorHandle python, bool is_composite, bool remembers)
      : python_(python), is_composite_(is_composite), remembers_(remembers) {}

  // None leaves the call to torch.
  IValue operator()(Arguments arguments, int64_t bytes) const {
    // The hash of an op is its address, and so tells it from every other.
    const Signature context{static_cast<int64_t>(std::hash<c10::OperatorHandle>()(python_)),
                            c10::GradMode::is_enabled()};
    const std::optional<size_t> rough_hash = hash_of(context, arguments, LeadingBits());
    if (!rough_hash) {
      return {};
    }
    // A composite op makes an autograd node in Python, which no replay could.
    const Call call{context, arguments, *rough_hash, bytes, !is_composite_};
    return remembers_ ? follow(with_memory(&Memory::advise, call), call)
                      : call_python(call, false, call.can_replay);
  }

 private:
  IValue follow(const Advice& advice, const Call& call) const {
    switch (advice.action) {
      case Action::kJudge:
      case Action::kJudgeAsReplay: {
        const bool as_replay = advice.action == Action::kJudgeAsReplay;
        IValue result = call_python(call, false, as_replay);
        with_memory(&Memory::note_verdict, call, as_replay, !result.isNone());
        return result;
      }
      case Action::kRun:
        return call_python(call, true, false);
      case Action::kRecord: {
        Recorder recorder(call.arguments);
        IValue result = call_python(call, true, true);
        with_memory(&Memory::note_recording, call, recorder.finish(result));
        return result;
      }
      case Action::kReplay:
        return replay(*advice.replay, call.arguments);
      default:
        return {};
    }
  }

  IValue call_python(const Call& call, bool pays, bool will_replay) const {
    c10::Stack stack{pays, will_replay, call.bytes};
    stack.insert(stack.end(), call.arguments.begin(), call.arguments.end());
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
