// A program says how the message of each entry is computed. fastops/_ops/index/segment.py defines
// its text.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace fastops {

// clang-format off
enum class Op {
  kEdge, kRow, kShared, kGather, kWrap,  // the loads
  kConst,
  kAbs, kExp, kLog, kSqrt, kTanh, kFloat16, kBFloat16,
  kAdd, kSub, kMul, kDiv, kDivRn, kMax, kMin, kLt, kLe, kEq,
  kWhere,
};
// clang-format on

struct Instruction {
  Op op;
  // For a load, its operand and any index. For the others, earlier instructions.
  std::array<int, 3> args{};
  int arity = 0;
  double constant = 0;

  bool is_load() const { return op < Op::kConst; }
};

// Raises unless it is well formed, and loads each of the operands once.
std::vector<Instruction> parse(std::string_view text, int64_t operands, int64_t indices);

}  // namespace fastops
