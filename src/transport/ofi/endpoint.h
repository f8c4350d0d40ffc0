// The FI_EP_RDM endpoint of one NIC, which serves all peers, with its fabric, domain, address
// vector, completion queue and registered memory.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <list>
#include <map>
#include <span>
#include <string>

#include "base/fd.h"
#include "transport/network/registration.h"
#include "transport/ofi/library.h"

namespace hccl::ofi {

// It must outlive its registrations.
class Endpoint final : public network::Registrar {
 public:
  static StatusOr<std::unique_ptr<Endpoint>> Open(const Library& library, Info info);
  Endpoint(const Endpoint&) = delete;
  ~Endpoint() { Close(); }

  // Ends every operation, without completions, and all access to memory. libfabric has no way to
  // do that for one peer alone.
  void Close();
  // These two prepare for Close. The first returns true if the caller must poll completions until
  // its reads have ended. The caller must also poll for as long as the second returns true.
  bool InterruptReads();
  bool ShutDownIncoming();
  // Covers the connections that the provider has made so far.
  void CloseSocketsOnExec() const;
  bool closed() const { return objects_ == nullptr; }

  const Library& library() const { return library_; }
  const fi_info& info() const { return *info_; }
  const std::string& address() const { return address_; }
  // Returns whether a read may copy a peer's memory directly, without a check of its key.
  bool reads_ignore_keys() const { return reads_ignore_keys_; }
  // Negative if the provider has none that can be slept on.
  int wait_fd() const { return wait_fd_; }

  // These need an endpoint that has not closed.
  fid_fabric* fabric() const { return objects_->fabric.get(); }
  fid_cq* completions() const { return objects_->completions.get(); }
  fid_ep* get() const { return objects_->endpoint.get(); }
  StatusOr<fi_addr_t> Resolve(const std::string& address);

  StatusOr<network::Registration> Register(std::span<std::byte> memory,
                                           network::Access access) override;

 private:
  struct Objects {
    Fd shm_file;
    Owned<fid_fabric> fabric;
    Owned<fid_domain> domain;
    Owned<fid_av> addresses;
    Owned<fid_cq> completions;
    Owned<fid_ep> endpoint;
  };

  Endpoint(const Library& library, Info info) : library_(library), info_(std::move(info)) {}
  Status OpenObjects();
  Status OpenCompletions();
  Status ReadAddress();
  bool IsOf(absl::string_view provider) const { return provider == info_->fabric_attr->prov_name; }
  bool HasMode(int mode) const { return (info_->domain_attr->mr_mode & mode) != 0; }

  const Library library_;
  const Info info_;
  std::shared_ptr<Objects> objects_ = std::make_shared<Objects>();
  std::list<Owned<fid_mr>> registrations_;  // They are null once the endpoint has closed.
  // No peer is ever removed, because that would drop what a closed peer had sent.
  std::map<std::string, fi_addr_t, std::less<>> peers_;
  std::string address_;
  int wait_fd_ = -1;
  bool is_shm_ = false;
  bool reads_ignore_keys_ = false;
  bool listening_ = true;
};

}  // namespace hccl::ofi
