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

class Diagnosis {
 public:
  Diagnosis(Cause cause, const Roll& roll, std::span<const Contact> contacts)
      : contacts_(contacts), cause_(std::move(cause)), patience_(cause_.patience_ms) {
    const Ranks silent_before = cause_.silent_before;
    Ranks gone;
    for (int rank = 0; rank < std::ssize(contacts); ++rank) {
      if (roll[rank].state == Answer::State::kGone) {
        gone.push_back(rank);
      } else if (auto testimony = Unpack<Testimony>(roll[rank].statement)) {
        Hear(rank, *std::move(testimony));
      } else {
        silent_.push_back(rank);
        newly_silent_ |= !Has(silent_before, rank);
      }
    }
    std::erase_if(cause_.peers, [&](int peer) { return !IsRank(peer); });
    // Once ranks have begun to leave, a goodbye may be lost with the rank that heard it.
    goodbyes_may_be_lost_ = !departed_.empty();
    const bool needs_witness = goodbyes_may_be_lost_ || cause_.leaving;
    if (cause_.kind == Cause::Kind::kFault) departed_.insert(cause_.rank);
    for (const int rank : gone) {
      const bool left = departed_.contains(rank) || (needs_witness && !lost_.contains(rank));
      (left ? left_ : dead_).push_back(rank);
    }
  }

  std::optional<Verdict> Conclude(std::chrono::milliseconds elapsed) const {
    const bool explained =
        !dead_.empty() || cause_.kind >= Cause::Kind::kMismatch || !Needed().empty();
    if (!silent_.empty() && elapsed < (explained || !newly_silent_ ? kShortPatience : patience_)) {
      return std::nullopt;
    }
    if (!dead_.empty()) {
      // A sentence names only a few, so those that were waited for come first.
      Ranks named = dead_;
      std::stable_partition(named.begin(), named.end(),
                            [&](int rank) { return Has(cause_.peers, rank); });
      const char* ended = goodbyes_may_be_lost_ ? " died or exited" : " died";
      return Verdict{
          hcclRemoteError,
          NameRanks(named.size() > kMostNamed ? named : dead_, contacts_, ended) + When(), dead_};
    }
    if (cause_.kind == Cause::Kind::kFault) return OfFault();
    if (cause_.kind == Cause::Kind::kMismatch) return OfMismatch(elapsed >= kWaitForCalls);
    if (const Ranks needed = Needed(); !needed.empty()) {
      return Verdict{hcclRemoteError,
                     NameRanks(needed, contacts_, " has left") + ", but was needed" + When(),
                     needed};
    }
    if (std::optional<Verdict> verdict = OfBrokenPaths()) return verdict;
    return cause_.kind == Cause::Kind::kStall ? OfStall() : OfLoss();
  }

 private:
  bool IsRank(int rank) const { return rank >= 0 && rank < std::ssize(contacts_); }
  Verdict AsNoticed() const { return Verdict::Of(DecodeError(cause_.error)); }

  void Hear(int rank, Testimony testimony) {
    departed_.insert(testimony.departed.begin(), testimony.departed.end());
    lost_.insert(testimony.lost.begin(), testimony.lost.end());
    if (testimony.cause.kind == Cause::Kind::kFault) departed_.insert(testimony.cause.rank);
    if (testimony.cause.kind > cause_.kind) cause_ = testimony.cause;
    testimonies_[rank] = std::move(testimony);
  }

  // Ranks that left on purpose, and are missed.
  Ranks Needed() const {
    Ranks needed = left_;
    std::erase_if(needed, [&](int rank) { return !Has(cause_.peers, rank); });
    return needed;
  }

  // The earliest operation that has not ended everywhere.
  std::string When() const {
    const Pending* first = nullptr;
    const Testimony* furthest = nullptr;
    for (const auto& [rank, testimony] : testimonies_) {
      for (const Pending& each : testimony.pending) {
        // Operations without a number come last.
        if (first == nullptr || each.collective - 1 < first->collective - 1) first = &each;
      }
      if (furthest == nullptr || testimony.collectives > furthest->collectives) {
        furthest = &testimony;
      }
    }
    if (first != nullptr) return " during " + first->operation;
    return furthest != nullptr && !furthest->last_finished.empty()
               ? " after " + furthest->last_finished
               : " before the first operation";
  }

  Verdict OfFault() const {
    Verdict verdict = AsNoticed();
    if (!IsRank(cause_.rank)) return verdict;
    const Ranks culprit = {cause_.rank};
    absl::StrAppend(&verdict.sentence, "; ", NameRanks(culprit, contacts_), " stopped", When());
    if (cause_.leaving || Has(left_, cause_.rank)) verdict.failed = culprit;
    verdict.suspect = cause_.rank;
    absl::string_view error = cause_.error;
    verdict.on_request = Take<int32_t>(error) == hcclAborted;
    return verdict;
  }

  std::optional<Verdict> OfMismatch(bool out_of_time) const {
    std::map<std::string, Ranks> callers;
    for (const auto& [rank, testimony] : testimonies_) {
      callers[testimony.counterpart].push_back(rank);
    }
    const size_t undecided = cause_.about_call ? callers[""].size() : 0;
    callers.erase("");
    std::vector<std::pair<std::string, Ranks>> camps(callers.begin(), callers.end());
    std::stable_sort(camps.begin(), camps.end(), [](const auto& a, const auto& b) {
      return a.second.size() > b.second.size();
    });
    if (camps.size() < 2) return AsNoticed();
    const Ranks& most = camps[0].second;
    if (!out_of_time && undecided > 0 && most.size() <= camps[1].second.size() + undecided) {
      return std::nullopt;
    }
    if (most.size() == camps[1].second.size()) return AsNoticed();

    std::string sentence = cause_.call.number == 0 ? "ranks disagree on a captured collective: "
                                                   : absl::StrCat("ranks disagree on collective #",
                                                                  cause_.call.number, ": ");
    Ranks minority;
    for (size_t i = 1; i < camps.size(); ++i) {
      const auto& [call, ranks] = camps[i];
      if (i <= kMostNamed) absl::StrAppend(&sentence, "rank ", ranks[0], " called ", call, ", ");
      minority.insert(minority.end(), ranks.begin(), ranks.end());
    }
    std::sort(minority.begin(), minority.end());
    absl::StrAppend(&sentence, "but ", most.size(), " ranks called ", camps[0].first,
                    "; the minority is ", NameRanks(minority, contacts_),
                    "; all ranks must make the same calls in the same order");
    return Verdict{hcclMismatch, sentence};
  }

  // Two ranks that both answer the leader, but have no path to each other, cannot both stay.
  std::optional<Verdict> OfBrokenPaths() const {
    std::set<std::pair<int, int>> pairs;
    for (const auto& [rank, testimony] : testimonies_) {
      for (const int peer : testimony.unreachable) {
        if (peer != rank && testimonies_.contains(peer)) pairs.emplace(std::minmax(rank, peer));
      }
    }
    if (pairs.empty() || !silent_.empty()) return std::nullopt;
    const Ranks first = {pairs.begin()->first, pairs.begin()->second};
    Ranks dropped;
    while (!pairs.empty()) {
      // The rank with the most broken paths goes first, and of several the highest. So where two
      // hosts are cut off from each other, all the ranks that go are on the same one.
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
    return Verdict{
        hcclRemoteError,
        absl::StrCat(NameRanks(first, contacts_), " cannot reach each other", When(), ", so rank ",
                     absl::StrJoin(dropped, " and rank "), " cannot stay: ", AsNoticed().sentence),
        dropped};
  }

  // Whether the loss is that of a silent rank, or was noticed by one.
  bool SilenceExplainsLoss() const {
    Ranks involved = cause_.peers;
    involved.push_back(cause_.rank);
    for (const auto& [rank, testimony] : testimonies_) {
      involved.insert(involved.end(), testimony.unreachable.begin(), testimony.unreachable.end());
    }
    return std::find_first_of(involved.begin(), involved.end(), silent_.begin(), silent_.end()) !=
           involved.end();
  }

  Verdict OfLoss() const {
    Verdict verdict = AsNoticed();
    if (SilenceExplainsLoss()) {
      verdict.failed = silent_;
      verdict.sentence = absl::StrCat(NameRanks(silent_, contacts_), " stopped answering", When(),
                                      ": ", verdict.sentence);
    } else if (!cause_.peers.empty()) {
      absl::StrAppend(&verdict.sentence, "; ", NameRanks(cause_.peers, contacts_), " is alive");
      verdict.suspect = IsRank(cause_.rank) ? std::max(cause_.rank, cause_.peers[0]) : -1;
    }
    return verdict;
  }

  Verdict OfStall() const {
    Verdict verdict = AsNoticed();
    verdict.failed = silent_;
    if (silent_.empty()) {
      verdict.sentence += Blame();
    } else {
      absl::StrAppend(&verdict.sentence, " for ", NameRanks(silent_, contacts_),
                      ", from which no answer comes: the process is frozen, or its host or "
                      "network is down");
    }
    return verdict;
  }

  const Pending* WaitOf(int rank) const {
    const auto found = testimonies_.find(rank);
    if (found == testimonies_.end()) return nullptr;
    for (const Pending& each : found->second.pending) {
      if (each.stalled_ms > 0) return &each;
    }
    return nullptr;
  }

  bool HasMadeCall(int rank) const {
    return cause_.about_call && cause_.call.number != 0 &&
           static_cast<int32_t>(testimonies_.at(rank).collectives - cause_.call.number) >= 0;
  }

  // The ranks on which the stalled operation depends, directly or through others that wait.
  std::set<int> Awaited() const {
    std::set<int> reached;
    Ranks next = cause_.peers;
    for (const auto& [rank, testimony] : testimonies_) {
      if (cause_.about_call && cause_.call.number != 0 && !HasMadeCall(rank)) next.push_back(rank);
    }
    while (!next.empty()) {
      const int rank = next.back();
      next.pop_back();
      if (!testimonies_.contains(rank) || !reached.insert(rank).second) continue;
      for (const Pending& each : testimonies_.at(rank).pending) {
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
      } else if (!HasMadeCall(rank) && rank != cause_.rank) {
        elsewhere.push_back(rank);
      }
    }
    if (!absent.empty()) {
      const std::string& last = testimonies_.at(absent[0]).last_finished;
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
    return cause_.peers.empty() ? "" : " for " + NameRanks(cause_.peers, contacts_);
  }

  const std::span<const Contact> contacts_;
  Cause cause_;
  const std::chrono::milliseconds patience_;
  std::map<int, Testimony> testimonies_;
  std::set<int> departed_;
  std::set<int> lost_;
  Ranks dead_;
  Ranks left_;
  Ranks silent_;
  bool newly_silent_ = false;
  bool goodbyes_may_be_lost_ = false;
};

}  // namespace

std::optional<Verdict> Diagnose(const Cause& cause, const Roll& roll,
                                std::span<const Contact> contacts,
                                std::chrono::milliseconds elapsed) {
  return Diagnosis(cause, roll, contacts).Conclude(elapsed);
}

Verdict AsSeenBy(int rank, int ranks, Verdict verdict) {
  Ranks others;
  const std::set<int> failed(verdict.failed.begin(), verdict.failed.end());
  for (int each = 0; each < ranks; ++each) {
    if (!failed.contains(each)) others.push_back(each);
  }
  const bool could_go_on = others.size() + (failed.contains(0) ? 0 : 1) > failed.size();
  if (!failed.contains(rank) || could_go_on) return verdict;
  verdict.failed = std::move(others);
  verdict.sentence +=
      "; the ranks that found this are no majority, so this one gives them up in turn";
  return verdict;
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
