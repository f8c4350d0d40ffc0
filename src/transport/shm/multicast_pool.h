// The buffers in which one worker writes a frame once for several peers on its host.
//
// They lie in one memfd, which the peers map read-only. The lanes' credits say when a buffer has
// been read, so the readers write nothing else. A frame outlives its sender, as in a lane's own
// buffers.
#pragma once

#include <optional>
#include <vector>

#include "base/mapping.h"
#include "transport/link.h"

namespace hccl {

class ShmLane;

// Makes a file of shared memory that cannot shrink, since touching a page that has gone raises
// SIGBUS.
StatusOr<Fd> CreateSharedFile(size_t bytes);

class MulticastPool final : public Multicast {
 public:
  // One lane can have `slots` frames in flight, and a batch needs half as many again.
  static size_t BuffersFor(const LinkShape& shape) { return size_t{2} * shape.slots; }
  static size_t BytesFor(const LinkShape& shape);

  explicit MulticastPool(const LinkShape& shape);

  std::byte* Find(const Key& key) override;
  std::byte* Acquire(const Key& key) override;

  // Returns the number of the buffer that starts at `data`, if one does.
  std::optional<size_t> NumberOf(const std::byte* data) const;
  // The buffer is in use until the lane's peer has released that many frames.
  void AddReader(size_t buffer, ShmLane& lane, uint64_t frames) {
    buffers_[buffer].readers.push_back({&lane, frames});
  }
  // Makes room for that many readers of each buffer.
  void Reserve(size_t readers);
  // The lane is closing. Its peer may still read, so the buffers that it was sent are never reused.
  void Forget(ShmLane& lane);
  int file() const { return file_.get(); }

 private:
  struct Reader {
    ShmLane* lane;
    uint64_t frames;
  };
  struct Buffer {
    bool IsFree();

    Key key{};
    std::vector<Reader> readers;
    bool retired = false;
  };

  bool Map();

  const size_t stride_;
  std::vector<Buffer> buffers_;
  size_t next_ = 0;
  uint64_t last_run_ = 0;
  // These are made on first use. If that fails, each peer is sent a copy of its own.
  Fd file_;
  Mapping memory_;
  bool unavailable_ = false;
};

}  // namespace hccl
