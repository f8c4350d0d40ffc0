// A send, receive or read that the provider has. It lies at the start of a pooled buffer, whose
// rest holds the message's body. libfabric cannot cancel it, so it may outlive its path and link.
#pragma once

#include <rdma/fabric.h>

#include <bit>

#include "transport/network/buffer_pool.h"
#include "transport/network/wire.h"
#include "transport/ofi/wire.h"

namespace hccl::ofi {

class OfiLink;

struct Operation {
  // An abandoned read into a buffer keeps that buffer, but one into place cannot be abandoned.
  enum class Use : uint8_t { kReceive, kSend, kSleepNotice, kRead, kReadIntoPlace };

  static Operation& Begin(network::Buffer buffer, Use use) {
    std::byte* const room = buffer->data;
    return *new (room) Operation{.storage = std::move(buffer), .use = use};
  }
  void End() { std::destroy_at(this); }

  bool is_read() const { return use >= Use::kRead; }
  std::byte* body() { return reinterpret_cast<std::byte*>(this + 1); }
  void* DescriptorOn(int nic) const {
    return std::bit_cast<void*>(storage->registration->nics[nic].local_key);
  }

  fi_context2 scratch{};  // The provider owns this until the operation completes.
  network::Buffer storage;
  network::Buffer abandoned_target;
  Use use;
  OfiLink* link = nullptr;  // It is null once the operation has been abandoned.
  network::Request request;
  Envelope envelope{};  // A read uses only its `path`.
};

}  // namespace hccl::ofi
