// Shows one rank's plan to people, to programs and to Graphviz.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/plan.h"

namespace hccl {

// `predicted_ns` is the cost model's time for the call, where there is one.
std::string PlanAsText(const Plan& plan, std::optional<int64_t> predicted_ns = std::nullopt);
std::string PlanAsJson(const Plan& plan, std::optional<int64_t> predicted_ns = std::nullopt);
std::string PlanAsDot(const Plan& plan, std::optional<int64_t> predicted_ns = std::nullopt);

// Why a plan has its algorithm.
struct Choice {
  struct Candidate {
    const char* algorithm;
    int64_t predicted_ns;
    const char* objection;  // Null if it could be chosen.
  };
  std::string reason;
  std::vector<Candidate> candidates;
};
std::string ChoiceAsText(const Choice& choice);
// The first plan, with the choice in more fields. A second plan is the receive that goes with a
// send.
std::string ChosenPlanAsJson(std::span<const Plan> plans, std::optional<int64_t> predicted_ns,
                             const Choice& choice);

// The lines that head the text and the graph: the call, the slicing, the scratch, the wire format
// and the time.
std::string Summarize(const Plan& plan, std::optional<int64_t> predicted_ns);

}  // namespace hccl
