// A strict mock of libfabric. It uses every freedom that the man pages give a provider, and
// fails the test that breaks one of their rules.
//
// Messages overtake each other and are read from their source late. Completions come in any order.
// Requests are refused at random until the completion queue is read. An RMA read needs its target's
// progress. Contexts are overwritten. The wait descriptor signals only after fi_trywait. Nothing
// that is sent to a closed endpoint ever completes.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "transport/ofi/library.h"

namespace hccl::ofi::mock {

// One result of fi_getinfo.
struct Offer {
  std::string provider = "efa";
  std::string fabric = "efa";
  std::string domain = "rdmap0s6-rdm";
  std::string ipv6;  // Its source address, if that is IPv6.
};

// By default, the modes of both of EFA's fabrics together.
struct Traits {
  uint32_t version = FI_VERSION(1, 17);
  std::vector<Offer> offers = {{}};
  uint64_t mode = FI_CONTEXT2;
  int mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  size_t key_bytes = 4;
  size_t largest_message = SIZE_MAX;
  size_t queue_size = 6;
  bool has_wait_fd = true;
};

// A test may change these between calls.
struct Faults {
  bool refuse_for_ever = false;
  int next_send_error = 0;
  int next_receive_error = 0;
  bool errors_lack_context = false;
  size_t most_registered_bytes = SIZE_MAX;
  std::function<void(std::span<std::byte> message)> alter;
};

struct Counts {
  int objects = 0;
  int refusals = 0;
  int sends = 0;
  int overtakings = 0;
  size_t bytes_read = 0;
  size_t registered_bytes = 0;
};

// Starts afresh. No object of the last use may be left.
void Reset(const Traits& traits = {});
Library TheLibrary();
Faults& faults();
const Counts& counts();

}  // namespace hccl::ofi::mock
