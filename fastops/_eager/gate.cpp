// A gate stands in the dispatcher in front of an op's kernels. It offers each large call on plain
// tensors, and passes every other on. It has the op's own C++ signature, since even to box the
// arguments would cost a small call a fifth of its time.
#include <ATen/Operators.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <pthread.h>
#include <torch/library.h>

#include <list>

#include "launch.h"
#include "offer.h"
#include "size.h"

namespace fastops {
namespace {

struct Settings {
  c10::OperatorHandle python;  // the op that offers a call to Python
  int64_t least_cpu_bytes, least_cuda_bytes;
  bool remembers;
};

template <typename Op, typename = typename Op::schema>
class Gate;

template <typename Op, typename Result, typename... Args>
class Gate<Op, Result(Args...)> {
  static constexpr bool kIsComposite = std::is_same_v<Op, at::_ops::cross_entropy_loss>;

 public:
  // BackendSelect is the last key before a device's own, and none of these ops uses it.
  static constexpr DispatchKey kKey =
      kIsComposite ? DispatchKey::CompositeImplicitAutograd : DispatchKey::BackendSelect;

  // They outlive the registration, since another thread may close the gate during a call.
  static inline std::optional<Settings> settings;

  static Result call(DispatchKeySet keys, Args... args) {
    Size size;
    (size.add(args), ...);
    const bool on_gpu = keys.has_backend(c10::BackendComponent::CUDABit);
    const int64_t least_bytes = on_gpu ? settings->least_cuda_bytes : settings->least_cpu_bytes;
    // A worker must not wait for the GIL, which the thread that waits for it may hold.
    if (size.bytes() >= least_bytes && is_plain(keys) && !is_taken_over &&
        !at::in_parallel_region()) {
      const Offer offer(settings->python, kIsComposite, settings->remembers);
      if (IValue result = offer(std::array{IValue(args)...}, size.bytes()); !result.isNone()) {
        if constexpr (std::is_reference_v<Result>) {
          return std::get<0>(std::tie(args...));
        } else {
          return std::move(result).toTensor();
        }
      }
    }
    if constexpr (kIsComposite) {
      return at::compositeimplicitautograd::cross_entropy_loss_symint(args...);
    } else {
      return Op::redispatch(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kKey), args...);
    }
  }
};

// Never destroyed, since other threads may still run ops while the process exits.
auto& registrations = *new std::list<torch::Library>();

// Torch warns when a kernel is replaced.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <typename Op>
bool open_if_named(const c10::OperatorName& name, const Settings& settings) {
  if (name.name != Op::name || name.overload_name != Op::overload_name) {
    return false;
  }
  Gate<Op>::settings = settings;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  registrations.emplace_back(torch::Library::IMPL, "aten", Gate<Op>::kKey, __FILE__, __LINE__)
      .impl(c10::toString(name).c_str(), TORCH_FN(Gate<Op>::call));
  return true;
}

template <typename... Ops>
void open_among(const c10::OperatorName& name, const Settings& settings) {
  TORCH_CHECK((open_if_named<Ops>(name, settings) || ...), name, " has no gate");
}

void open(const std::string& name, const std::string& overload, const std::string& offer,
          int64_t least_cpu_bytes, int64_t least_cuda_bytes, bool remembers) {
  using namespace at::_ops;
  const auto python = c10::Dispatcher::singleton().findSchemaOrThrow(offer.c_str(), "");
  open_among<_softmax, _softmax_backward_data, _log_softmax, _log_softmax_backward_data, logsumexp,
             linalg_vector_norm, sum_dim_IntList, add_Tensor, index_add, index_add_, scatter_add,
             scatter_add_, scatter_reduce_two, scatter_reduce__two, _index_put_impl_,
             embedding_dense_backward, index_select, gather, index_Tensor, cross_entropy_loss>(
      {name, overload}, {python, least_cpu_bytes, least_cuda_bytes, remembers});
}

void close_all() {
  registrations.clear();
}

void forget() {
  with_memory(&Memory::clear);
}

void abandon_recording() {
  Recorder::current->abandon();
}

// The calls that were taken over, by name. Counting is an op, so that replays count too.
auto& taken = *new std::unordered_map<std::string, int64_t>();

void count(const std::string& name) {
  const std::lock_guard locked(memory_lock);
  ++taken[name];
}

c10::Dict<std::string, int64_t> counts() {
  const std::lock_guard locked(memory_lock);
  c10::Dict<std::string, int64_t> copy;
  for (const auto& [name, calls] : taken) {
    copy.insert(name, calls);
  }
  return copy;
}

}  // namespace

TORCH_LIBRARY(fastops_gate, m) {
  // A DataLoader's worker must not inherit the lock from a thread that it does not have.
  const auto unlock = [] { memory_lock.unlock(); };
  pthread_atfork([] { memory_lock.lock(); }, unlock, unlock);
  m.def("open", &open);
  m.def("close_all", &close_all);
  m.def("forget", &forget);
  m.def("launch", &launch);
  m.def("abandon_recording", &abandon_recording);
  m.def("count", &count);
  m.def("counts", &counts);
}

}  // namespace fastops
