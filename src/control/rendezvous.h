// The place where ranks meet. It runs on the control thread of the process that made the unique id.
//
// Ranks form a binary tree in the order in which they arrive. Each is told its parent, attaches to
// it and hangs up, so the rendezvous holds few connections, and yet every rank is watched from the
// moment that it registers. Once all are in, their table goes down the tree.
#pragma once

#include <chrono>
#include <string>

#include "control/message.h"

namespace hccl {

// Opens one on a free port of `address`, with a new key. All that wait on one address share a
// listener, since a unique id may be used at any later time or never.
StatusOr<Meeting> OpenRendezvous(const Address& address);
// Opens one exactly as given. A caller who lacks its key is sent `sealed_key`, if there is one.
Status OpenRendezvous(const Meeting& meeting, const std::string& sealed_key);

// Gives up a rendezvous of this process's that nobody is going to be told of.
void CloseRendezvous(const Meeting& meeting);

// On the control thread, for a rank that cannot even call, as when it has no descriptor left. If
// this process holds the meeting's rendezvous, the other ranks get `error` and need not wait.
void DeclineAtOwnRendezvous(const Meeting& meeting, const Registration& caller,
                            const Status& error);

// Why the meeting's rendezvous gave up, if it was this process's and could not tell its callers.
Status FailureOfOwnRendezvous(const Meeting& meeting);

// If this process holds the meeting's rendezvous, waits until it has answered every rank. A process
// whose start-up failed is about to exit, and the ranks yet to come should learn the cause.
void LingerForRendezvous(const Meeting& meeting, std::chrono::milliseconds longest);

}  // namespace hccl
