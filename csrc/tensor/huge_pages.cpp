// A large result is usually fresh from the operating system, and faulting it in 4 KiB at a time
// takes several times as long as filling it. But a virtual machine may hand free huge pages back to
// its host, and they then take longer than small ones. So every fault is timed. A result whose
// huge pages are losing gets small ones for its rest, and while such losses add up, so do all.
#include "tensor/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

#include "tensor/tensor.h"

namespace fastops {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr uintptr_t kHugePage = 2 << 20;
// A quicker write has found its page mapped already.
constexpr Seconds kLeastFault{10e-6};

Seconds time_to_touch(char* first, size_t bytes, size_t step) {
  const auto start = Clock::now();
  for (size_t at = 0; at < bytes; at += step) {
    *static_cast<volatile char*>(first + at) = 0;
  }
  return Clock::now() - start;
}

// What the small pages of one huge page take to fault in, from a sample.
Seconds time_of_small_pages() {
  constexpr size_t kSample = kHugePage / 16;
  Seconds least{1};
  for (int i = 0; i < 3; ++i) {
    void* at = mmap(nullptr, kSample, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    STD_TORCH_CHECK(at != MAP_FAILED, "fastops: not enough memory");
    least = std::min(least, time_to_touch(static_cast<char*>(at), kSample, getpagesize()));
    munmap(at, kSample);
  }
  return least * (kHugePage / kSample);
}

// The time that huge pages may yet lose. It grows by a hundredth of the time that passes.
class Budget {
 public:
  bool is_spent() {
    const std::lock_guard lock(mutex_);
    const auto now = Clock::now();
    left_ = std::min(left_ + Seconds(now - std::exchange(last_, now)) / 100, kMost);
    return left_ <= Seconds{};
  }

  void add(Seconds saved) {
    const std::lock_guard lock(mutex_);
    left_ = std::min(left_ + saved, kMost);
  }

 private:
  static constexpr Seconds kMost{0.1};
  std::mutex mutex_;
  Seconds left_ = kMost;
  Clock::time_point last_ = Clock::now();
};

}  // namespace

void prefer_huge_pages(void* data, size_t bytes) {
  static Budget budget;
  if (bytes < 2 * kHugePage || budget.is_spent()) {
    return;
  }
  static const Seconds small_pages = time_of_small_pages();
  const auto address = reinterpret_cast<uintptr_t>(data);
  char* const first = static_cast<char*>(data) + -address % kHugePage;
  const int64_t pages = (bytes - -address % kHugePage) / kHugePage;
  madvise(first, pages * kHugePage, MADV_HUGEPAGE);

  std::atomic<double> saved = 0;
  parallel_for(0, pages, 1, [&](int64_t begin, int64_t end) {
    // One slow page should not decide, so they may lose this much of what small ones would take.
    const Seconds most_lost = small_pages * (end - begin) / 32;
    Seconds own{};
    int64_t page = begin;
    for (; page < end && own >= -most_lost; ++page) {
      const Seconds taken = time_to_touch(first + page * kHugePage, 1, 1);
      own += taken < kLeastFault ? Seconds{} : small_pages - taken;
    }
    if (page < end) {
      madvise(first + page * kHugePage, (end - page) * kHugePage, MADV_NOHUGEPAGE);
    }
    saved += own.count();
  });
  budget.add(Seconds(saved) / std::min<int64_t>(pages, get_num_threads()));
}

}  // namespace fastops
