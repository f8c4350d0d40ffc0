#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/parse.h"
#include "compiler/print/entry.h"
#include "compiler/print/print.h"

namespace hccl {
namespace {

// One long action must not push every other line's flow control off the screen.
constexpr size_t kWidestAlignedAction = 64;

}  // namespace

std::string Summarize(const Plan& plan, std::optional<int64_t> predicted_ns) {
  const Slicing& slicing = plan.slicing;
  std::string text = FormatText("%s by %s, rank %d of %d\n", FormatCall(plan.call), plan.algorithm,
                                plan.rank, plan.ranks);
  AppendText(
      &text, "slicing: %s of %s x %s a block, window %d\n",
      plan.call.kind == Kind::kAllToAllV ? "iterations" : Counted(slicing.iterations, "iteration"),
      Counted(slicing.parts, "part"), FormatBytes(slicing.slice * SizeOf(plan.call.type)),
      slicing.window);
  AppendText(&text, "scratch: %s\n", FormatBytes(plan.ScratchBytes()));
  if (Encodes(plan.call)) {
    const char* format = Name(plan.call.options.wire);
    AppendText(&text, "wire: :%s[bytes] is an encoded frame; q() is quantized, and not encoded\n",
               format);
  }
  if (predicted_ns) {
    AppendText(&text, "predicted: %.1f us (a model, not a measurement)\n",
               static_cast<double>(*predicted_ns) / 1e3);
  }
  return text;
}

std::string ChoiceAsText(const Choice& choice) {
  std::string text = FormatText("why: %s\n", choice.reason);
  for (const auto& [algorithm, ns, objection] : choice.candidates) {
    AppendText(&text, "  %-20s %s\n", algorithm,
               objection != nullptr ? FormatText("passed over: %s", objection)
                                    : FormatLatency(static_cast<double>(ns) * 1e3));
  }
  return text;
}

std::string PlanAsText(const Plan& plan, std::optional<int64_t> predicted_ns) {
  std::string text = Summarize(plan, predicted_ns);
  if (plan.entries.empty()) return text + "\nThis rank has nothing to do.\n";

  const size_t index_width = std::to_string(plan.entries.size() - 1).size();
  size_t opcode_width = 0;
  size_t action_width = 0;
  std::vector<std::string> actions;
  for (const Wqe& entry : plan.entries) {
    const size_t width = actions.emplace_back(FormatAction(plan, entry)).size();
    if (width <= kWidestAlignedAction) action_width = std::max(action_width, width);
    opcode_width = std::max(opcode_width, absl::string_view(Name(entry.opcode)).size());
  }
  for (size_t s = 0; s < plan.subgraphs.size(); ++s) {
    AppendText(&text, "\nsubgraph %d\n", s);
    for (uint32_t i = plan.subgraphs[s].begin; i < plan.subgraphs[s].end; ++i) {
      const Wqe& entry = plan.entries[i];
      AppendText(&text, "  #%-*d  %-*s  %-*s  %s", index_width, i, opcode_width, Name(entry.opcode),
                 action_width, actions[i], FormatFlowControl(entry));
      absl::StripTrailingAsciiWhitespace(&text);
      text += '\n';
    }
  }
  return text +
         "\n[offset+length xrows] in bytes, in the first iteration; peerN.C is the lane to rank N"
         " on\nchannel C; localN joins two subgraphs; ! may bypass the cache\n";
}

}  // namespace hccl
