// The rendezvous is the server through which ranks find each other, like NCCL's bootstrap root. It
// runs on the control thread of the process that made the unique id.
//
// Ranks form a binary tree in the order in which they arrive. Each is told its parent, attaches to
// it and hangs up, so the rendezvous holds few connections, and yet every rank is watched from the
// moment that it registers. Once all are in, their table goes down the tree.
#pragma once

#include <chrono>
#include <string>

#include "control/message.h"

namespace hccl {

// Opens a rendezvous on a free port of `address`, with a new key. All on one address share a
// listener, since a unique id may be used at any later time or never.
StatusOr<RendezvousId> OpenRendezvous(const Address& address);
// Opens a rendezvous with exactly this id. A caller who lacks its key is sent `sealed_key`, if
// there is one.
Status OpenRendezvous(const RendezvousId& rendezvous_id, const std::string& sealed_key);

// Closes a rendezvous of this process whose id will never be handed out.
void CloseRendezvous(const RendezvousId& rendezvous_id);

// A rank that cannot even connect, as when it has no descriptor left, calls this on the control
// thread. If this process holds the rendezvous, the other ranks get `error` and need not wait.
void DeclineAtOwnRendezvous(const RendezvousId& rendezvous_id, const Registration& caller,
                            const Status& error);

// Returns why the rendezvous gave up, if it was this process's and could not tell its callers.
Status FailureOfOwnRendezvous(const RendezvousId& rendezvous_id);

// If this process holds the rendezvous, this waits until it has answered every rank. A process
// whose start-up failed is about to exit, and the ranks yet to come should learn the cause.
void LingerForRendezvous(const RendezvousId& rendezvous_id, std::chrono::milliseconds longest);

}  // namespace hccl
