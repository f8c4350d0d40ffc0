#include "absl/strings/str_replace.h"
#include "base/format.h"
#include "compiler/print/entry.h"
#include "compiler/print/print.h"
#include "ir/relations.h"

namespace hccl {
namespace {

// A DOT string whose lines are flush left.
std::string Quote(const std::string& text) {
  return '"' + absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\l"}}) + '"';
}

const char* ColorOf(const Wqe& entry) {
  if (IsSignal(entry)) return "#fce8b2";             // Signals.
  return entry.sources > 1 ? "#c8e6c9" : "#dbe9f7";  // Reductions, and the rest.
}

void AppendSubgraph(const Plan& plan, size_t number, std::string& dot) {
  const Subgraph& subgraph = plan.subgraphs[number];
  AppendText(&dot, "  subgraph cluster_%d {\n    label=\"subgraph %d\";\n", number, number);
  for (uint32_t i = subgraph.begin; i < subgraph.end; ++i) {
    const Wqe& entry = plan.entries[i];
    const std::string label = FormatText("#%d %s  %s\n%s\n", i, Name(entry.opcode),
                                         FormatFlowControl(entry), FormatAction(plan, entry));
    AppendText(&dot, "    e%d [label=%s, fillcolor=\"%s\"];\n", i, Quote(label), ColorOf(entry));
    const std::vector<uint32_t> awaited = AwaitedBy(plan, subgraph, i);
    for (const uint32_t earlier : awaited) {
      AppendText(&dot, "    e%d -> e%d;\n", earlier, i);
    }
    if (i > subgraph.begin && (awaited.empty() || awaited.back() != i - 1)) {
      AppendText(&dot, "    e%d -> e%d [style=dotted];\n", i - 1, i);
    }
  }
  dot += "  }\n";
}

}  // namespace

std::string PlanAsDot(const Plan& plan, std::optional<int64_t> predicted_ns) {
  std::string dot = FormatText(
      "digraph plan {\n"
      "  graph [label=%s, labelloc=t, labeljust=l, fontname=monospace, ranksep=0.3];\n"
      "  node [shape=box, style=\"rounded,filled\", fontname=monospace, fontsize=11];\n",
      Quote(Summarize(plan, predicted_ns) +
            "solid: completes before; dotted: starts before; red: signal\n"));
  for (size_t number = 0; number < plan.subgraphs.size(); ++number) {
    AppendSubgraph(plan, number, dot);
  }
  for (size_t set = 0; set < plan.entries.size(); ++set) {
    if (plan.entries[set].opcode != Opcode::kSet) continue;
    for (size_t wait = 0; wait < plan.entries.size(); ++wait) {
      const Wqe& entry = plan.entries[wait];
      if (entry.opcode == Opcode::kWait && entry.signal == plan.entries[set].signal) {
        AppendText(&dot, "  e%d -> e%d [color=red];\n", set, wait);
      }
    }
  }
  return dot + "}\n";
}

}  // namespace hccl
