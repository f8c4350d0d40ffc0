// Extends chains of messages through one subgraph of a rank, in the search for a critical path.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "compiler/cost.h"

namespace hccl::chains {

// What one message takes.
struct Hop {
  int64_t latency_ps = 0;
  int64_t message_ps = 0;
  Wide wire_time = 0;
};

// Where a schedule sends or receives.
struct Message {
  bool sends;
  int peer;
  int channel;
  int subgraph;
  int slowest_link = 0;
  int read_cost = 1;     // See Path.
  bool repeats = false;  // A send whose bytes an earlier one of its multicast has written.
  bool matched = false;  // A receive has been paired with this send.
  // For a receive: this rank's send that is most like it, if there is one.
  const Message* counterpart = nullptr;
  // For a send: the receive that brought its data, if that is in an earlier subgraph.
  const Message* cause = nullptr;
  Hop hop;
  Chain chain;  // The longest chain that ends with this message, once its subgraph has got here.
};

// The wire times at which one of a rank's links has carried a subgraph's sends so far.
struct LinkProgress {
  int link;
  Wide wire_time = 0;
  Wide unicast_wire_time = 0;
};

// How far the chains have been followed through the messages of one subgraph.
struct Progress {
  int begin;
  int next;
  int end;
  bool waits = false;  // For another subgraph's send.
  Chain received;      // The longest so far that ends with a receive.
  Chain sent;          // The longest so far that ends with a send.
  // Of the current round, which is some sends and then some receives.
  bool is_receiving = false;
  Wide first_arrival_ps = kNeverPs;
  Wide receiving_ps = 0;
  const Message* last_send = nullptr;
  absl::InlinedVector<LinkProgress, 2> links;
};

template <typename Number>
void Raise(Number& most, std::type_identity_t<Number> other) {
  most = std::max(most, other);
}

void Raise(Chain& longest, const Chain& other);

// Pairs a rank's receives with its own sends on the same channel and of the same distance, in
// order.
void FindCounterparts(std::vector<Message>& messages);

// Finds the causes of a rank's sends, as its messages are added in order.
class Causes {
 public:
  // `data` is what the message is sent from, or received into.
  void Add(Message& message, const Chunks& data);

 private:
  struct Received {
    const Message* message;
    int end;  // The part after its last.
  };
  std::map<std::pair<int, int>, Received> output_;  // By block and first part.
};

// These take a subgraph past its next message. `chain` is that of the matching send.
void PassSend(Progress& subgraph, Message& send);
void PassReceive(Progress& subgraph, Message& receive, Chain chain);

}  // namespace hccl::chains
