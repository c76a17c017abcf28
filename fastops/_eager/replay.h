// Records the ops that Python runs for one call, and runs them again for later calls with the same
// exact signature. Unlike a CUDA graph, a replay allocates anew and takes any tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <exception>
#include <memory>
#include <unordered_map>
#include <vector>

#include "signature.h"

namespace fastops {

// A copy of `arguments`, with `replace(x)` for each tensor, in the order of `for_each_tensor`.
template <typename Replace>
c10::Stack map_tensors(Arguments arguments, const Replace& replace) {
  c10::Stack stack(arguments.begin(), arguments.end());
  for (IValue& argument : stack) {
    if (argument.isTensor()) {
      argument = replace(argument.toTensor());
    } else if (argument.isTensorList() || argument.isOptionalTensorList()) {
      c10::impl::GenericList list(argument.toList().elementType());
      for (IValue& item : map_tensors(argument.toListRef(), replace)) {
        list.push_back(std::move(item));
      }
      argument = std::move(list);
    }
  }
  return stack;
}

// Its tensors are numbered: first the call's arguments, and then the others as they appear.
class Replay {
 public:
  at::Tensor run(Arguments arguments) const {
    std::vector<at::Tensor> tensors = constants_;
    size_t given = 0;
    for_each_tensor(arguments, [&](const at::Tensor& x) { tensors[given++] = x; });
    for (const Step& step : steps_) {
      auto input = step.inputs.begin();
      c10::Stack stack = map_tensors(step.arguments, [&](auto&) { return tensors[*input++]; });
      step.op.callBoxed(stack);
      auto output = step.outputs.begin();
      for_each_tensor(stack, [&](const at::Tensor& x) { tensors[*output++] = x; });
      for (size_t number : step.last_uses) {
        tensors[number].reset();
      }
    }
    return std::move(tensors[result_]);
  }

 private:
  friend class Recorder;

  struct Step {
    c10::OperatorHandle op;
    c10::Stack arguments;  // whose tensors are undefined
    std::vector<size_t> inputs, outputs, last_uses;
  };

  std::vector<Step> steps_;
  std::vector<at::Tensor> constants_;  // for each number, and mostly undefined
  size_t result_ = 0;
};

// While it lives, it notes the outermost ops that its thread runs.
class Recorder {
 public:
  explicit Recorder(Arguments arguments)
      : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(on_enter, on_exit)
                                                 .scopes({at::RecordScope::FUNCTION})
                                                 .needsInputs(true)
                                                 .needsOutputs(true))) {
    for_each_tensor(arguments, [&](const at::Tensor& x) { add(x); });
    current = this;
  }

  Recorder(const Recorder&) = delete;

  ~Recorder() {
    current = nullptr;
    at::removeCallback(callback_);
  }

  // For work that it cannot see.
  void abandon() { is_whole_ = false; }

  std::shared_ptr<const Replay> finish(const IValue& result) {
    if (!result.isTensor()) {
      return nullptr;
    }
    replay_.result_ = number_of(result.toTensor());
    // A temporary is freed after its last use, so a replay takes no more memory than Python did.
    std::vector<bool> is_used_later(replay_.constants_.size());
    is_used_later[replay_.result_] = true;
    for (auto step = replay_.steps_.rbegin(); step != replay_.steps_.rend(); ++step) {
      for (const auto* numbers : {&step->inputs, &step->outputs}) {
        for (size_t number : *numbers) {
          if (!is_used_later[number]) {
            is_used_later[number] = true;
            step->last_uses.push_back(number);
          }
        }
      }
    }
    return is_whole_ ? std::make_shared<Replay>(std::move(replay_)) : nullptr;
  }

  static inline thread_local Recorder* current = nullptr;

 private:
  size_t add(const at::Tensor& x) {
    const size_t number = replay_.constants_.size();
    replay_.constants_.emplace_back();
    numbers_[x.unsafeGetTensorImpl()] = number;
    reserved_.emplace_back(x.getIntrusivePtr());
    return number;
  }

  size_t number_of(const at::Tensor& x) {
    if (const auto found = numbers_.find(x.unsafeGetTensorImpl()); found != numbers_.end()) {
      return found->second;
    }
    // Any other tensor that comes from outside may have changed by the next call.
    is_whole_ &= !x.defined() || x.unsafeGetTensorImpl()->is_wrapped_number();
    const size_t number = add(x);
    replay_.constants_[number] = x;
    return number;
  }

  void begin_step(const at::RecordFunction& call) {
    std::vector<size_t> inputs;
    c10::Stack arguments = map_tensors(call.inputs(), [&](const at::Tensor& x) {
      inputs.push_back(number_of(x));
      return at::Tensor();
    });
    auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
    // A finaliser or a signal handler may run any op meanwhile. One that draws would be noticed.
    is_whole_ &= !op->hasTag(at::Tag::nondeterministic_seeded);
    replay_.steps_.push_back({*op, std::move(arguments), std::move(inputs), {}, {}});
  }

  void end_step(const at::RecordFunction& call) {
    // Python may act on an error, or on a number from a tensor, and so differ at the next call.
    is_whole_ &= std::uncaught_exceptions() == exceptions_;
    Replay::Step& step = replay_.steps_.back();
    is_whole_ &= step.inputs.empty() || std::ranges::all_of(call.outputs(), &IValue::isTensor);
    for_each_tensor(call.outputs(), [&](const at::Tensor& x) { step.outputs.push_back(add(x)); });
  }

  // Torch would only warn of an exception here, and the replay would lack a step.
  void note(void (Recorder::*half)(const at::RecordFunction&), const at::RecordFunction& call) try {
    if (is_whole_) {
      (this->*half)(call);
    }
  } catch (const std::exception&) {
    abandon();
  }

  static std::unique_ptr<at::ObserverContext> on_enter(const at::RecordFunction& call) {
    if (current && call.operator_name() && current->depth_++ == 0) {
      current->note(&Recorder::begin_step, call);
    }
    return nullptr;
  }

  static void on_exit(const at::RecordFunction& call, at::ObserverContext*) {
    if (current && call.operator_name() && --current->depth_ == 0) {
      current->note(&Recorder::end_step, call);
    }
  }

  const at::RecordFunctionGuard enabled_;
  const at::CallbackHandle callback_;
  const int exceptions_ = std::uncaught_exceptions();
  Replay replay_;
  std::unordered_map<const c10::TensorImpl*, size_t> numbers_;
  // They keep a freed tensor's address from being used again, but do not keep its memory.
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> reserved_;
  int depth_ = 0;
  bool is_whole_ = true;
};

}  // namespace fastops
