// Passes a rendezvous's random key to the other processes of the same user, over a connection that
// anybody may open. srun gives its tasks no secret, but it leaves them ways to share one: MUNGE,
// the home folder and the working folder. The key is sealed in each, and a caller needs only one.
#pragma once

#include <string>
#include <vector>

#include "control/rendezvous_id.h"

namespace hccl {

class SealedKey {
 public:
  explicit SealedKey(const RendezvousId& rendezvous_id);
  SealedKey(const SealedKey&) = delete;
  SealedKey& operator=(const SealedKey&) = delete;
  // Removes the files, so it must last until the rendezvous is over.
  ~SealedKey();

  // These bytes may be sent to any caller.
  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
  std::vector<std::string> files_;
};

// The key in `bytes`, if this user sealed it for the rendezvous with `token`.
StatusOr<RendezvousKey> Unseal(absl::string_view bytes, const Token& token);

}  // namespace hccl
