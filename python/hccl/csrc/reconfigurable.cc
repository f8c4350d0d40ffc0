#include "reconfigurable.h"

#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "driver.h"
#include "error.h"

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace hccl::pytorch {
namespace {

constexpr std::string_view kHandlePrefix = "hccl:";

// Sorting handles keeps the first ranks' order. The rest tells a rank from its own restart.
std::string NewHandle(int rank) {
  std::random_device random;
  const std::string number = std::to_string(std::max(rank, 0));
  return c10::str(kHandlePrefix, std::string(10 - number.size(), '0'), number, ":", random(), "-",
                  random());
}

std::vector<std::string> InRankOrder(const c10d::ReconfigureOptions& options) {
  auto handles = std::visit(
      [](const auto& given) { return std::vector<std::string>(given.begin(), given.end()); },
      options.handles);
  const std::set<std::string> sorted(handles.begin(), handles.end());
  HCCL_REQUIRE(!handles.empty(), "reconfigure needs at least one handle");
  HCCL_REQUIRE(sorted.size() == handles.size(), "the handles of reconfigure must be unique");
  for (const std::string& handle : handles) {
    HCCL_REQUIRE(handle.starts_with(kHandlePrefix), '"', handle, "\" is not a handle of hccl's");
  }
  if (options.handles.index() == 0) handles.assign(sorted.begin(), sorted.end());
  return handles;
}

}  // namespace

Reconfigurable::Reconfigurable(c10::intrusive_ptr<c10d::Store> store, int rank, int ranks,
                               Timeout timeout, bool like_gloo)
    : c10d::Backend(rank, ranks),
      store_(std::move(store)),
      options_(c10::make_intrusive<Options>("hccl", timeout)),
      like_gloo_(like_gloo),
      handle_(NewHandle(rank)) {
  options_->enable_reconfigure = true;
  init();
}

c10::intrusive_ptr<Backend> Reconfigurable::CurrentIfAny() const {
  const std::lock_guard lock(mutex_);
  return current_;
}

c10::intrusive_ptr<Backend> Reconfigurable::Current() const {
  auto current = CurrentIfAny();
  HCCL_REQUIRE(current,
               "the group is not initialized; with enable_reconfigure, call reconfigure()");
  return current;
}

Reconfigurable::Handle Reconfigurable::reconfigure(const c10d::ReconfigureOptions& options) {
  const std::vector<std::string> handles = InRankOrder(options);
  const auto own = std::ranges::find(handles, handle_);
  HCCL_REQUIRE(own != handles.end(), "this rank's handle is not among those given to reconfigure");
  HCCL_REQUIRE(used_uuids_.insert(options.uuid).second, "the uuid ", options.uuid,
               " was already used; each reconfigure needs a new one");
  // A peer may have yet to finish the last call, so a group that is idle and whole ends normally.
  if (const auto old = CurrentIfAny()) old->IsIdleAndWhole() ? old->shutdown() : old->abort();

  // Ranks that were given different members do not meet, and time out.
  const size_t members = std::hash<std::string>()(c10::Join(",", handles));
  c10d::PrefixStore store(c10::str("reconfigure/", options.uuid, "/", members), store_);
  auto made = c10::make_intrusive<pytorch::Backend>(store, own - handles.begin(), handles.size(),
                                                    options.timeout.value_or(options_->timeout),
                                                    like_gloo_);
  made->setTimeout(options_->timeout);
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [id, hook] : abort_hooks_) made->registerAbortHook(id, [hook] { (*hook)(); });
    rank_ = made->getRank();
    size_ = made->getSize();
    current_.swap(made);
  }
  const auto work =
      c10::make_intrusive<Work>(rank_, 0, Operation(c10d::OpType::UNKNOWN, "hccl:reconfigure", {}));
  work->Follow({});
  return work;
}

uint64_t Reconfigurable::getSequenceNumberForGroup() {
  const auto current = CurrentIfAny();
  return current ? current->getSequenceNumberForGroup() : 0;
}

void Reconfigurable::setTimeout(Timeout timeout) {
  options_->timeout = timeout;
  if (const auto current = CurrentIfAny()) current->setTimeout(timeout);
}

c10d::ErrorType Reconfigurable::getError() {
  const auto current = CurrentIfAny();
  return current ? current->getError() : c10d::ErrorType::SUCCESS;
}

void Reconfigurable::abort() {
  if (const auto current = CurrentIfAny()) current->abort();
}

void Reconfigurable::shutdown() {
  if (const auto current = CurrentIfAny()) current->shutdown();
}

// Copying a hook can take the GIL, so the backends share it.
void Reconfigurable::registerAbortHook(int64_t id, c10d::AbortHook hook) {
  auto shared = std::make_shared<c10d::AbortHook>(std::move(hook));
  if (const auto current = CurrentIfAny())
    current->registerAbortHook(id, [shared] { (*shared)(); });
  const std::lock_guard lock(mutex_);
  abort_hooks_[id].swap(shared);
}

void Reconfigurable::unregisterAbortHook(int64_t id) {
  if (const auto current = CurrentIfAny()) current->unregisterAbortHook(id);
  decltype(abort_hooks_)::node_type removed;
  const std::lock_guard lock(mutex_);
  removed = abort_hooks_.extract(id);
}

bool Reconfigurable::supportsCoalescing() const { return UsesCuda(); }

}  // namespace hccl::pytorch

#endif
