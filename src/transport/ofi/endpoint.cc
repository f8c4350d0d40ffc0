#include "transport/ofi/endpoint.h"

#include <rdma/fi_cm.h>

#include <optional>
#include <utility>

#include "base/parse.h"
#include "base/process.h"
#include "transport/memlock.h"
#include "transport/ofi/in_process_endpoints.h"
#include "transport/ofi/scoped_variable.h"
#include "transport/ofi/shm_files.h"
#include "transport/ofi/sockets.h"

namespace hccl::ofi {
namespace {

constexpr size_t kLongestAddress = 256;
constexpr int kKeysTried = 16;

// Runs a call that makes an object, and keeps the object.
template <typename T, typename Call>
int MakeObject(Owned<T>& owner, const Call& call) {
  T* object = nullptr;
  const int result = call(&object);
  if (result == 0) owner.reset(object);
  return result;
}

}  // namespace

StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(const Library& library, Info info) {
  std::unique_ptr<Endpoint> endpoint(new Endpoint(library, std::move(info)));
  const ProcessGuard guard;
  HCCL_RETURN_IF_ERROR(guard.CheckNotExiting());
  // When verbs;ofi_rxm closes a connection that has a message unread, it posts a receive on the
  // queue pair that it has just freed (libfabric 1.14 to 2.6). A shared receive queue avoids that
  // crash.
  std::optional<ScopedVariable> shared_queue;
  if (endpoint->IsOf("verbs;ofi_rxm")) shared_queue.emplace(guard, "FI_OFI_RXM_USE_SRX=1");
  HCCL_RETURN_IF_ERROR(endpoint->OpenObjects());
  HCCL_RETURN_IF_ERROR(endpoint->ReadAddress());
  if (endpoint->IsOf("shm")) {
    endpoint->objects_->shm_file = LockShmFile(endpoint->address_);
    RemoveAbandonedShmFiles();
    PerProcess<InProcessEndpoints>().Add(endpoint->address_);
    endpoint->is_shm_ = true;
  }
  // With FI_LOCAL_COMM, efa hands the peers on its host to the shm provider.
  endpoint->reads_ignore_keys_ =
      endpoint->is_shm_ || (endpoint->IsOf("efa") && (endpoint->info().caps & FI_LOCAL_COMM) != 0);
  endpoint->CloseSocketsOnExec();
  return endpoint;
}

Status Endpoint::OpenObjects() {
  Objects& made = *objects_;
  const auto make = [this](const char* name, auto& owner, const auto& call) {
    return Check(library_, name, MakeObject(owner, call));
  };
  HCCL_RETURN_IF_ERROR(make("fi_fabric", made.fabric, [&](fid_fabric** out) {
    return library_.fabric(info_->fabric_attr, out, nullptr);
  }));
  HCCL_RETURN_IF_ERROR(make("fi_domain", made.domain, [&](fid_domain** out) {
    return fi_domain(fabric(), info_.get(), out, nullptr);
  }));
  HCCL_RETURN_IF_ERROR(make("fi_av_open", made.addresses, [&](fid_av** out) {
    fi_av_attr attributes{.type = FI_AV_TABLE};
    return fi_av_open(made.domain.get(), &attributes, out, nullptr);
  }));
  HCCL_RETURN_IF_ERROR(OpenCompletions());
  HCCL_RETURN_IF_ERROR(make("fi_endpoint", made.endpoint, [&](fid_ep** out) {
    return fi_endpoint(made.domain.get(), info_.get(), out, nullptr);
  }));
  if (IsOf("shm")) {
    std::string name = NewShmAddress();
    HCCL_RETURN_IF_ERROR(
        Check(library_, "fi_setname", fi_setname(&get()->fid, name.data(), name.size() + 1)));
  }
  HCCL_RETURN_IF_ERROR(Check(library_, "fi_ep_bind", fi_ep_bind(get(), &made.addresses->fid, 0)));
  HCCL_RETURN_IF_ERROR(
      Check(library_, "fi_ep_bind", fi_ep_bind(get(), &completions()->fid, FI_TRANSMIT | FI_RECV)));
  const Status enabled = Check(library_, "fi_enable", fi_enable(get()));
  if (enabled.ok() || !IsOf("verbs;ofi_rxm")) {
    return enabled;
  }
  return Error(hcclSystemError,
               "%s (it needs more than 64 MiB of `ulimit -l`, and on a device with small queues, "
               "FI_UNIVERSE_SIZE set to the number of ranks)",
               enabled.message());
}

Status Endpoint::OpenCompletions() {
  const auto open = [this](fi_wait_obj wait) {
    fi_cq_attr attributes{.size = info_->tx_attr->size + info_->rx_attr->size,
                          .format = FI_CQ_FORMAT_MSG,
                          .wait_obj = wait};
    return MakeObject(objects_->completions, [&](fid_cq** out) {
      return fi_cq_open(objects_->domain.get(), &attributes, out, nullptr);
    });
  };
  // From libfabric 2.5 on, efa has a descriptor, but only a blocking fi_cq_sread clears it. After
  // fi_trywait it would stay readable, and so the rank would never sleep.
  if (!IsOf("efa") && open(FI_WAIT_FD) == 0 &&
      fi_control(&completions()->fid, FI_GETWAIT, &wait_fd_) == 0) {
    return OkStatus();
  }
  wait_fd_ = -1;
  objects_->completions.reset();
  return Check(library_, "fi_cq_open", open(FI_WAIT_NONE));
}

Status Endpoint::ReadAddress() {
  size_t length = kLongestAddress;
  address_.resize(length);
  HCCL_RETURN_IF_ERROR(
      Check(library_, "fi_getname", fi_getname(&get()->fid, address_.data(), &length)));
  address_.resize(length);
  return OkStatus();
}

// Before libfabric 1.18, the tcp provider frees a read twice if it is closed with half of the reply
// received. It handles end-of-file correctly, so this shuts the sockets down first.
bool Endpoint::InterruptReads() {
  if (!IsOf("tcp;ofi_rxm") || library_.version() >= FI_VERSION(1, 18)) return false;
  ShutDownConnectionsTo([this](std::string_view address) { return peers_.contains(address); });
  return true;
}

void Endpoint::CloseSocketsOnExec() const {
  if (IsOf("tcp;ofi_rxm") || IsOf("tcp"))
    SetCloseOnExec(address_, [this](std::string_view address) { return peers_.contains(address); });
}

// When the tcp provider closes, it leaks connections whose handshake is under way. It does free
// those that have ended, so this ends them first.
bool Endpoint::ShutDownIncoming() {
  if (!IsOf("tcp;ofi_rxm") && !IsOf("tcp")) return false;
  if (std::exchange(listening_, false)) ShutDownListener(address_);
  return ShutDownAccepted(address_);
}

void Endpoint::Close() {
  if (closed()) return;
  const auto lock = LockLibrary();
  // EFA keeps a registration while a receive uses it, and cxi an endpoint while one is bound to it.
  if (!is_shm_ && get() != nullptr) {
    fid_ep* endpoint = objects_->endpoint.release();
    if (fi_close(&endpoint->fid) == -FI_EBUSY) objects_->endpoint.reset(endpoint);
  }
  for (Owned<fid_mr>& registration : registrations_) registration.reset();
  if (is_shm_) PerProcess<InProcessEndpoints>().Retire(address_, std::move(objects_));
  objects_.reset();
  if (is_shm_) RemoveAbandonedShmFiles();
}

StatusOr<fi_addr_t> Endpoint::Resolve(const std::string& address) {
  const auto lock = LockLibrary();
  if (is_shm_ && !PerProcess<InProcessEndpoints>().Join(address_, address)) {
    return Error(hcclRemoteError, "the peer has closed its endpoint");
  }
  if (const auto known = peers_.find(address); known != peers_.end()) return known->second;
  // The provider takes no length, so it would read past the end of a short address.
  if (address.empty() || (info_->addr_format != FI_ADDR_STR && address.size() != address_.size())) {
    return Error(hcclRemoteError, "the peer's address has %d bytes, and this end's has %d",
                 address.size(), address_.size());
  }
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  const int inserted =
      fi_av_insert(objects_->addresses.get(), address.c_str(), 1, &peer, 0, nullptr);
  HCCL_RETURN_IF_ERROR(
      Check(library_, "fi_av_insert", inserted == 0 ? -FI_EADDRNOTAVAIL : inserted));
  peers_[address] = peer;
  return peer;
}

StatusOr<network::Registration> Endpoint::Register(std::span<std::byte> memory,
                                                   network::Access access) {
  network::Registration registration;
  network::Registration::OnNic& keys = registration.nics.emplace_back();
  if (closed() || (!access.remote_read && !HasMode(FI_MR_LOCAL))) return registration;
  const uint64_t flags = FI_SEND | (access.local_write ? FI_RECV | FI_READ : 0) |
                         (access.remote_read ? FI_REMOTE_READ : 0);
  const auto lock = LockLibrary();
  const size_t key_bytes = info_->domain_attr->mr_key_size;
  const uint64_t largest_key =
      UINT64_MAX >> (key_bytes > 0 && key_bytes < 8 ? 64 - 8 * key_bytes : 1);
  Owned<fid_mr> object;
  int result = -FI_ENOKEY;  // The key is taken.
  for (int tries = 0; result == -FI_ENOKEY && tries < kKeysTried; ++tries) {
    const uint64_t key = HasMode(FI_MR_PROV_KEY) ? 0 : RandomNumber() & largest_key;
    result = MakeObject(object, [&](fid_mr** out) {
      return fi_mr_reg(objects_->domain.get(), memory.data(), memory.size(), flags, 0, key, 0, out,
                       nullptr);
    });
  }
  if (result == 0 && HasMode(FI_MR_ENDPOINT)) {
    result = fi_mr_bind(object.get(), &get()->fid, 0);
    if (result == 0) result = fi_mr_enable(object.get());
  }
  if (result != 0) {
    const std::string what = "cannot register " + FormatBytes(memory.size()) + " with libfabric";
    return WithMemlockAdvice(Check(library_, what, result), -result);
  }
  if (!HasMode(FI_MR_VIRT_ADDR)) registration.origin = reinterpret_cast<uintptr_t>(memory.data());
  keys.local_key = reinterpret_cast<uintptr_t>(fi_mr_desc(object.get()));
  keys.remote_key = fi_mr_key(object.get());
  const auto entry = registrations_.insert(registrations_.end(), std::move(object));
  keys.handle = std::shared_ptr<void>(this, [this, entry](void* /*unused*/) {
    const auto held = LockLibrary();
    registrations_.erase(entry);
  });
  return registration;
}

}  // namespace hccl::ofi
