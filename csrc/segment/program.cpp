// Reads the text of a program, which may come from a file and so is not trusted.
#include "segment/program.h"

#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <charconv>

namespace fastops {
namespace {

struct Spelling {
  std::string_view name;
  int arity;
};

// In the order of `Op`.
constexpr Spelling kSpellings[] = {
    {"edge", 1},     {"row", 1}, {"shared", 1}, {"gather", 2}, {"wrap", 2}, {"const", 0},
    {"abs", 1},      {"exp", 1}, {"log", 1},    {"sqrt", 1},   {"tanh", 1}, {"float16", 1},
    {"bfloat16", 1}, {"add", 2}, {"sub", 2},    {"mul", 2},    {"div", 2},  {"div_rn", 2},
    {"max", 2},      {"min", 2}, {"lt", 2},     {"le", 2},     {"eq", 2},   {"where", 3},
};

// Removes the text up to the separator, and returns it.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

template <class Number>
bool read(std::string_view word, Number& number) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc{} && end == word.data() + word.size();
}

}  // namespace

std::vector<Instruction> parse(std::string_view text, int64_t operands, int64_t indices) {
  std::vector<Instruction> program;
  std::vector<int> loads(operands);
  while (!text.empty()) {
    const std::string_view line = take(text, ';');
    std::string_view words = line;
    const auto* spelling = std::ranges::find(kSpellings, take(words, ' '), &Spelling::name);
    STD_TORCH_CHECK(spelling != std::end(kSpellings), "fastops: bad instruction ", line);
    Instruction next{.op = Op(spelling - kSpellings), .arity = spelling->arity};
    bool is_good = next.op != Op::kConst || read(take(words, ' '), next.constant);
    for (int i = 0; i < next.arity; ++i) {
      const int64_t limit = !next.is_load() ? std::ssize(program) : i == 0 ? operands : indices;
      is_good &= read(take(words, ' '), next.args[i]) && next.args[i] >= 0 && next.args[i] < limit;
    }
    STD_TORCH_CHECK(is_good && words.empty(), "fastops: bad instruction ", line);
    if (next.is_load()) {
      ++loads[next.args[0]];
    }
    program.push_back(next);
  }
  STD_TORCH_CHECK(operands > 0 && std::ranges::count(loads, 1) == operands,
                  "fastops: a program must load each operand once");
  return program;
}

}  // namespace fastops
