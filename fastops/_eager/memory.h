// Remembers which calls pay, and their replays, so that few calls must go to Python.
//
// Calls of nearly the same sizes make a range, which is judged once. Those that differ only in
// their sizes, and by less than a power of two in their bytes, make a family. Its limits keep a
// program whose sizes always change from paying for ever more verdicts. Equal calls are treated
// alike, since a checkpoint's second run must give the bits of its first.
#pragma once

#include <memory>
#include <unordered_map>

#include "replay.h"
#include "signature.h"

namespace fastops {

struct Call {
  const Signature& context;  // its op, and what else the verdict depends on
  Arguments arguments;
  size_t rough_hash;
  int64_t bytes;
  bool can_replay;
};

enum class Action { kDecline, kJudge, kJudgeAsReplay, kRun, kRecord, kReplay };

struct Advice {
  Action action;
  std::shared_ptr<const Replay> replay = nullptr;
};

class Memory {
 public:
  void clear() { *this = {}; }

  Advice advise(const Call& call) {
    if (ranges_.size() >= kMostRanges) {
      clear();
    }
    Range& range = ranges_[call.rough_hash];
    if (const Known* known = range.find(call)) {
      if (known->replay) {
        return {Action::kReplay, known->replay};
      }
      if (!known->is_recorded) {  // only now, since at first the cost model ran ops too
        return {Action::kRecord};
      }
    } else if (!range.pays_from_python.has_value()) {
      const Family& family = family_of(call);
      if (family.refusals >= kMostRefusals) {
        range.pays_from_python = false;
      } else if (call.can_replay && family.known < kMostKnown) {
        if (range.known.empty()) {
          return {Action::kJudgeAsReplay};
        }
        note_verdict(call, true, true);
        return {Action::kRun};
      }
    }
    if (!range.pays_from_python.has_value()) {
      return {Action::kJudge};
    }
    return {*range.pays_from_python ? Action::kRun : Action::kDecline};
  }

  void note_verdict(const Call& call, bool as_replay, bool pays) {
    Range& range = ranges_[call.rough_hash];
    Family& family = family_of(call);
    family.refusals = pays ? 0 : family.refusals + 1;
    if (!as_replay || !pays) {
      range.pays_from_python = pays;
    } else if (!range.find(call)) {  // another thread may have been quicker
      range.known.push_back({exact_signature(call.context, call.arguments)});
      ++family.known;
    }
  }

  void note_recording(const Call& call, std::shared_ptr<const Replay> replay) {
    if (Known* known = ranges_[call.rough_hash].find(call)) {
      known->is_recorded = true;
      known->replay = std::move(replay);
    }
  }

 private:
  static constexpr int kMostKnown = 8, kMostRefusals = 8;
  static constexpr size_t kMostRanges = 1 << 16;

  // A call that was taken over in the hope that it will come again.
  struct Known {
    Signature signature;  // the exact one
    bool is_recorded = false;
    std::shared_ptr<const Replay> replay;  // unless recording failed
  };

  struct Range {
    Known* find(const Call& call) {
      if (known.empty()) {
        return nullptr;
      }
      const Signature exact = exact_signature(call.context, call.arguments);
      const auto found = std::ranges::find(known, exact, &Known::signature);
      return found == known.end() ? nullptr : &*found;
    }

    std::vector<Known> known;
    std::optional<bool> pays_from_python;  // for its other calls
  };

  struct Family {
    int known = 0;
    int refusals = 0;  // in a row
  };

  Family& family_of(const Call& call) {
    Signature context = call.context;
    context.push_back(std::bit_width<uint64_t>(call.bytes));
    return families_[*hash_of(std::move(context), call.arguments, NoSizes())];
  }

  // By their hashes. A collision can cost time, but no result is wrong.
  std::unordered_map<size_t, Range> ranges_;
  std::unordered_map<size_t, Family> families_;
};

}  // namespace fastops
