#include "control/diagnosis.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace hccl {
namespace {

using Ranks = std::vector<int32_t>;

constexpr size_t kMostNamed = 4;
// Once the culprit is known, a silent rank is only worth waiting for in case it is dying too.
constexpr std::chrono::milliseconds kShortPatience{300};
constexpr std::chrono::milliseconds kWaitForCalls{1000};

bool Has(const Ranks& ranks, int rank) { return std::count(ranks.begin(), ranks.end(), rank) > 0; }

class Analysis {
 public:
  Analysis(Symptom symptom, const Answers& answers, std::span<const Contact> contacts)
      : contacts_(contacts), symptom_(std::move(symptom)), patience_(symptom_.patience_ms) {
    const Ranks silent_before = symptom_.silent_before;
    Ranks gone;
    for (int rank = 0; rank < std::ssize(contacts); ++rank) {
      if (answers[rank].state == Answer::State::kGone) {
        gone.push_back(rank);
      } else if (auto rank_report = Unpack<RankReport>(answers[rank].statement)) {
        Merge(rank, *std::move(rank_report));
      } else {
        silent_.push_back(rank);
        newly_silent_ |= !Has(silent_before, rank);
      }
    }
    std::erase_if(symptom_.peers, [&](int peer) { return !IsRank(peer); });
    // Once ranks have begun to leave, a leave message may be lost with the rank that heard it.
    leave_messages_may_be_lost_ = !departed_.empty();
    const bool needs_witness = leave_messages_may_be_lost_ || symptom_.leaving;
    if (symptom_.kind == Symptom::Kind::kFault) departed_.insert(symptom_.rank);
    for (const int rank : gone) {
      const bool left = departed_.contains(rank) || (needs_witness && !lost_.contains(rank));
      (left ? left_ : dead_).push_back(rank);
    }
  }

  std::optional<Diagnosis> Conclude(std::chrono::milliseconds elapsed) const {
    const bool explained =
        !dead_.empty() || symptom_.kind >= Symptom::Kind::kMismatch || !Needed().empty();
    if (!silent_.empty() && elapsed < (explained || !newly_silent_ ? kShortPatience : patience_)) {
      return std::nullopt;
    }
    if (!dead_.empty()) {
      // An error message names only a few ranks, so those that others waited for come first.
      Ranks named = dead_;
      std::stable_partition(named.begin(), named.end(),
                            [&](int rank) { return Has(symptom_.peers, rank); });
      const char* ended = leave_messages_may_be_lost_ ? " died or exited" : " died";
      return Diagnosis{
          hcclRemoteError,
          NameRanks(named.size() > kMostNamed ? named : dead_, contacts_, ended) + When(), dead_};
    }
    if (symptom_.kind == Symptom::Kind::kFault) return OfFault();
    if (symptom_.kind == Symptom::Kind::kMismatch) return OfMismatch(elapsed >= kWaitForCalls);
    if (const Ranks needed = Needed(); !needed.empty()) {
      return Diagnosis{hcclRemoteError,
                       NameRanks(needed, contacts_, " has left") + ", but was needed" + When(),
                       needed};
    }
    if (std::optional<Diagnosis> diagnosis = OfBrokenPaths()) return diagnosis;
    return symptom_.kind == Symptom::Kind::kStall ? OfStall() : OfLoss();
  }

 private:
  bool IsRank(int rank) const { return rank >= 0 && rank < std::ssize(contacts_); }
  Diagnosis AsNoticed() const { return Diagnosis::Of(DecodeError(symptom_.error)); }

  void Merge(int rank, RankReport rank_report) {
    departed_.insert(rank_report.departed.begin(), rank_report.departed.end());
    lost_.insert(rank_report.lost.begin(), rank_report.lost.end());
    if (rank_report.symptom.kind == Symptom::Kind::kFault)
      departed_.insert(rank_report.symptom.rank);
    if (rank_report.symptom.kind > symptom_.kind) symptom_ = rank_report.symptom;
    rank_reports_[rank] = std::move(rank_report);
  }

  // Returns the ranks that left on purpose while an operation still needed them.
  Ranks Needed() const {
    Ranks needed = left_;
    std::erase_if(needed, [&](int rank) { return !Has(symptom_.peers, rank); });
    return needed;
  }

  // Names the earliest operation that has not ended on every rank.
  std::string When() const {
    const Pending* first = nullptr;
    const RankReport* furthest = nullptr;
    for (const auto& [rank, rank_report] : rank_reports_) {
      for (const Pending& each : rank_report.pending) {
        // Operations without a number come last.
        if (first == nullptr || each.collective - 1 < first->collective - 1) first = &each;
      }
      if (furthest == nullptr || rank_report.collectives > furthest->collectives) {
        furthest = &rank_report;
      }
    }
    if (first != nullptr) return " during " + first->operation;
    return furthest != nullptr && !furthest->last_finished.empty()
               ? " after " + furthest->last_finished
               : " before the first operation";
  }

  Diagnosis OfFault() const {
    Diagnosis diagnosis = AsNoticed();
    if (!IsRank(symptom_.rank)) return diagnosis;
    const Ranks culprit = {symptom_.rank};
    absl::StrAppend(&diagnosis.message, "; ", NameRanks(culprit, contacts_), " stopped", When());
    if (symptom_.leaving || Has(left_, symptom_.rank)) diagnosis.failed = culprit;
    diagnosis.suspect = symptom_.rank;
    absl::string_view error = symptom_.error;
    diagnosis.on_request = Take<int32_t>(error) == hcclAborted;
    return diagnosis;
  }

  std::optional<Diagnosis> OfMismatch(bool out_of_time) const {
    std::map<std::string, Ranks> callers;
    for (const auto& [rank, rank_report] : rank_reports_) {
      callers[rank_report.counterpart].push_back(rank);
    }
    const size_t undecided = symptom_.about_call ? callers[""].size() : 0;
    callers.erase("");
    std::vector<std::pair<std::string, Ranks>> groups(callers.begin(), callers.end());
    std::stable_sort(groups.begin(), groups.end(), [](const auto& a, const auto& b) {
      return a.second.size() > b.second.size();
    });
    if (groups.size() < 2) return AsNoticed();
    const Ranks& most = groups[0].second;
    if (!out_of_time && undecided > 0 && most.size() <= groups[1].second.size() + undecided) {
      return std::nullopt;
    }
    if (most.size() == groups[1].second.size()) return AsNoticed();

    std::string message = symptom_.call.number == 0 ? "ranks disagree on a captured collective: "
                                                    : absl::StrCat("ranks disagree on collective #",
                                                                   symptom_.call.number, ": ");
    Ranks minority;
    for (size_t i = 1; i < groups.size(); ++i) {
      const auto& [call, ranks] = groups[i];
      if (i <= kMostNamed) absl::StrAppend(&message, "rank ", ranks[0], " called ", call, ", ");
      minority.insert(minority.end(), ranks.begin(), ranks.end());
    }
    std::sort(minority.begin(), minority.end());
    absl::StrAppend(&message, "but ", most.size(), " ranks called ", groups[0].first,
                    "; the minority is ", NameRanks(minority, contacts_),
                    "; all ranks must make the same calls in the same order");
    return Diagnosis{hcclMismatch, message};
  }

  // Two ranks that both answer the leader, but have no path to each other, cannot both stay.
  std::optional<Diagnosis> OfBrokenPaths() const {
    std::set<std::pair<int, int>> pairs;
    for (const auto& [rank, rank_report] : rank_reports_) {
      for (const int peer : rank_report.unreachable) {
        if (peer != rank && rank_reports_.contains(peer)) pairs.emplace(std::minmax(rank, peer));
      }
    }
    if (pairs.empty() || !silent_.empty()) return std::nullopt;
    const Ranks first = {pairs.begin()->first, pairs.begin()->second};
    Ranks dropped;
    while (!pairs.empty()) {
      // The rank with the most broken paths is dropped first, and in a tie the highest. So if two
      // hosts are cut off from each other, all the dropped ranks are on the same host.
      std::map<int, int> counts;
      for (const auto& [low, high] : pairs) {
        ++counts[low];
        ++counts[high];
      }
      const int worst =
          std::max_element(counts.rbegin(), counts.rend(), [](const auto& a, const auto& b) {
            return a.second < b.second;
          })->first;
      dropped.push_back(worst);
      std::erase_if(pairs,
                    [&](const auto& pair) { return pair.first == worst || pair.second == worst; });
    }
    std::sort(dropped.begin(), dropped.end());
    return Diagnosis{
        hcclRemoteError,
        absl::StrCat(NameRanks(first, contacts_), " cannot reach each other", When(), ", so rank ",
                     absl::StrJoin(dropped, " and rank "), " cannot stay: ", AsNoticed().message),
        dropped};
  }

  // Whether the loss is that of a silent rank, or was noticed by one.
  bool SilenceExplainsLoss() const {
    Ranks involved = symptom_.peers;
    involved.push_back(symptom_.rank);
    for (const auto& [rank, rank_report] : rank_reports_) {
      involved.insert(involved.end(), rank_report.unreachable.begin(),
                      rank_report.unreachable.end());
    }
    return std::find_first_of(involved.begin(), involved.end(), silent_.begin(), silent_.end()) !=
           involved.end();
  }

  Diagnosis OfLoss() const {
    Diagnosis diagnosis = AsNoticed();
    if (SilenceExplainsLoss()) {
      diagnosis.failed = silent_;
      diagnosis.message = absl::StrCat(NameRanks(silent_, contacts_), " stopped answering", When(),
                                       ": ", diagnosis.message);
    } else if (!symptom_.peers.empty()) {
      absl::StrAppend(&diagnosis.message, "; ", NameRanks(symptom_.peers, contacts_), " is alive");
      diagnosis.suspect = IsRank(symptom_.rank) ? std::max(symptom_.rank, symptom_.peers[0]) : -1;
    }
    return diagnosis;
  }

  Diagnosis OfStall() const {
    Diagnosis diagnosis = AsNoticed();
    diagnosis.failed = silent_;
    if (silent_.empty()) {
      diagnosis.message += Blame();
    } else {
      absl::StrAppend(&diagnosis.message, " for ", NameRanks(silent_, contacts_),
                      ", from which no answer comes: the process is frozen, or its host or "
                      "network is down");
    }
    return diagnosis;
  }

  const Pending* WaitOf(int rank) const {
    const auto found = rank_reports_.find(rank);
    if (found == rank_reports_.end()) return nullptr;
    for (const Pending& each : found->second.pending) {
      if (each.stalled_ms > 0) return &each;
    }
    return nullptr;
  }

  bool HasMadeCall(int rank) const {
    return symptom_.about_call && symptom_.call.number != 0 &&
           static_cast<int32_t>(rank_reports_.at(rank).collectives - symptom_.call.number) >= 0;
  }

  // The ranks on which the stalled operation depends, directly or through others that wait.
  std::set<int> Awaited() const {
    std::set<int> reached;
    Ranks next = symptom_.peers;
    for (const auto& [rank, rank_report] : rank_reports_) {
      if (symptom_.about_call && symptom_.call.number != 0 && !HasMadeCall(rank))
        next.push_back(rank);
    }
    while (!next.empty()) {
      const int rank = next.back();
      next.pop_back();
      if (!rank_reports_.contains(rank) || !reached.insert(rank).second) continue;
      for (const Pending& each : rank_reports_.at(rank).pending) {
        if (each.stalled_ms > 0) next.insert(next.end(), each.peers.begin(), each.peers.end());
      }
    }
    return reached;
  }

  // Completes "allreduce has waited 30 s", when every rank answers.
  std::string Blame() const {
    Ranks absent;
    Ranks held_back;
    Ranks elsewhere;
    for (const int rank : Awaited()) {
      if (WaitOf(rank) == nullptr) {
        (HasMadeCall(rank) ? held_back : absent).push_back(rank);
      } else if (!HasMadeCall(rank) && rank != symptom_.rank) {
        elsewhere.push_back(rank);
      }
    }
    if (!absent.empty()) {
      const std::string& last = rank_reports_.at(absent[0]).last_finished;
      return absl::StrCat(
          " for ", NameRanks(absent, contacts_),
          absent.size() == 1 ? ", which is alive but has" : ", which are alive but have",
          " not made the call", absent.size() > 1 || last.empty() ? "" : "; its last was " + last);
    }
    if (!elsewhere.empty()) {
      return absl::StrCat(" for ", NameRanks(std::span(elsewhere).first(1), contacts_),
                          ", which itself waits in ", WaitOf(elsewhere[0])->operation);
    }
    if (!held_back.empty()) {
      return absl::StrCat(" for ", NameRanks(held_back, contacts_),
                          ", where the call was made but is not running: earlier work may hold up "
                          "its stream");
    }
    return symptom_.peers.empty() ? "" : " for " + NameRanks(symptom_.peers, contacts_);
  }

  const std::span<const Contact> contacts_;
  Symptom symptom_;
  const std::chrono::milliseconds patience_;
  std::map<int, RankReport> rank_reports_;
  std::set<int> departed_;
  std::set<int> lost_;
  Ranks dead_;
  Ranks left_;
  Ranks silent_;
  bool newly_silent_ = false;
  bool leave_messages_may_be_lost_ = false;
};

}  // namespace

std::optional<Diagnosis> Diagnose(const Symptom& symptom, const Answers& answers,
                                  std::span<const Contact> contacts,
                                  std::chrono::milliseconds elapsed) {
  return Analysis(symptom, answers, contacts).Conclude(elapsed);
}

Diagnosis AsSeenBy(int rank, int ranks, Diagnosis diagnosis) {
  Ranks others;
  const std::set<int> failed(diagnosis.failed.begin(), diagnosis.failed.end());
  for (int each = 0; each < ranks; ++each) {
    if (!failed.contains(each)) others.push_back(each);
  }
  const bool could_go_on = others.size() + (failed.contains(0) ? 0 : 1) > failed.size();
  if (!failed.contains(rank) || could_go_on) return diagnosis;
  diagnosis.failed = std::move(others);
  diagnosis.message +=
      "; the ranks that found this are no majority, so this one gives them up in turn";
  return diagnosis;
}

std::string NameRanks(std::span<const int32_t> ranks, std::span<const Contact> contacts,
                      absl::string_view verb) {
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMostNamed))) {
    absl::StrAppend(&text, text.empty() ? "" : " and ", "rank ", rank, verb, " (",
                    contacts[rank].Whereabouts(), ")");
  }
  if (ranks.size() > kMostNamed)
    absl::StrAppend(&text, " and ", ranks.size() - kMostNamed, " more");
  return text;
}

}  // namespace hccl
