// The descriptions hold no text of the user's, and nothing that needs quoting.
#include "compiler/print/graph.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/format.h"
#include "compiler/print/print.h"

namespace hccl {

std::string GraphAsText(std::span<const GraphCall> calls) {
  std::string text = FormatText("graph of %d calls\n", calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    const GraphCall& call = calls[index];
    AppendText(&text, "\ncall %d: %s%s%s\n", index, call.description,
               call.after.empty() ? "" : ", after ", absl::StrJoin(call.after, ", "));
    if (call.plan == nullptr) continue;
    for (const absl::string_view line :
         absl::StrSplit(PlanAsText(*call.plan), '\n', absl::SkipEmpty())) {
      AppendText(&text, "    %s\n", line);
    }
  }
  return text;
}

std::string GraphAsJson(std::span<const GraphCall> calls) {
  const auto append = [](std::string* text, const GraphCall& call) {
    AppendText(text, R"({"call": "%s", "after": [%s], "plan": %s})", call.description,
               absl::StrJoin(call.after, ", "),
               call.plan != nullptr ? PlanAsJson(*call.plan) : "null");
  };
  return FormatText("{\"format\": \"hccl-graph\", \"version\": 1, \"calls\": [\n%s\n]}\n",
                    absl::StrJoin(calls, ",\n", append));
}

std::string GraphAsDot(std::span<const GraphCall> calls) {
  std::string text = "digraph calls {\n  node [shape=box];\n";
  for (size_t index = 0; index < calls.size(); ++index) {
    const GraphCall& call = calls[index];
    AppendText(&text, "  call%d [label=\"%d: %s", index, index, call.description);
    if (call.plan != nullptr) {
      AppendText(&text, "\\n%s, %d entries", call.plan->algorithm, call.plan->entries.size());
    }
    text += "\"];\n";
    for (const uint32_t earlier : call.after) {
      AppendText(&text, "  call%d -> call%d;\n", earlier, index);
    }
  }
  return text + "}\n";
}

}  // namespace hccl
