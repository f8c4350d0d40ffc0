// A strict mock of libfabric. It uses every freedom that the man pages give a provider, and
// fails the test that breaks one of their rules.
//
// Messages overtake each other and are read from their source late. Completions come in any order.
// Requests are refused at random until the completion queue is read. An RMA read needs its target's
// progress. Contexts are overwritten. The wait descriptor signals only after fi_trywait. Nothing
// that is sent to a closed endpoint ever completes. Every NIC reaches every other, unless it is
// cut.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "transport/ofi/library.h"

namespace hccl::ofi::mock {

// One result of fi_getinfo.
struct Offer {
  std::string provider = "mock";
  std::string fabric = "mock";
  std::string domain = "nic0";
  std::string ipv6;     // Its source address, if that is IPv6.
  size_t gigabits = 0;  // With 0, it describes no NIC.
};

enum class Wait : uint8_t {
  kNone,
  kDescriptor,
  // FI_WAIT_FD is granted only in a domain without shared memory. fi_trywait does not clear the
  // descriptor, so it stays readable from the first completion on.
  kDescriptorNeverCleared,
};

// By default, a provider that demands every mode that EFA's two fabrics have.
struct Traits {
  uint32_t version = FI_VERSION(1, 17);
  std::vector<Offer> offers = {{}};
  std::string broken_domain;  // It is offered, but cannot be opened.
  uint64_t mode = FI_CONTEXT2;
  int mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  size_t key_bytes = 4;
  size_t largest_message = SIZE_MAX;
  size_t queue_size = 6;
  Wait wait = Wait::kDescriptor;
  bool refuses_receives = true;  // If not, it does so only when its queue is full.
  size_t inject_bytes = 0;
  size_t address_bytes = 8;
  // If the application asks for this API version or later, a read needs its target's progress only
  // for the first handshake between the two.
  uint32_t device_reads_since = UINT32_MAX;
  // Further reads that would wait for a handshake are refused.
  size_t most_reads_before_handshake = SIZE_MAX;
};

// The efa provider of this version of libfabric, on the device 0xefa1.
Traits Efa(uint32_t version);

enum class Cut : uint8_t {
  kSilent,   // Transfers wait for the repair, as on TCP, and then go on.
  kFailing,  // Transfers end with an error, as when a NIC's retries run out.
};

// A test may change these between calls.
struct Faults {
  std::map<std::string, Cut> cuts;  // By domain. They affect transfers from it and to it.
  bool refuse_for_ever = false;
  bool holds_messages = false;  // Sends complete, but no receive does.
  int next_send_error = 0;
  int next_receive_error = 0;
  bool errors_lack_context = false;
  size_t most_registered_bytes = SIZE_MAX;
  std::function<void(std::span<std::byte> message)> alter;
};

struct Counts {
  uint32_t api_version = 0;  // The one that fi_getinfo was last asked for.
  int objects = 0;
  int domains_with_shm = 0;
  int refusals = 0;
  int sends = 0;
  int overtakings = 0;
  int registrations = 0;
  std::string last_reader;  // The domain on which the last read was posted.
  size_t bytes_read = 0;
  std::map<std::string, size_t> bytes_read_by;  // By the reader's domain.
  size_t registered_bytes = 0;
};

// Starts afresh. No object of the last use may be left.
void Reset(const Traits& traits = {});
Library TheLibrary();
Faults& faults();
const Counts& counts();

}  // namespace hccl::ofi::mock
