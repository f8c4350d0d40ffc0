// What launchers' variables say about the hosts of a job.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "control/address.h"

namespace hccl {

// Returns the first and last hosts of a list. For "gpu[07-09,12],login1", they are gpu07 and
// login1.
std::string FirstSlurmHost(absl::string_view list);
std::string LastSlurmHost(absl::string_view list);

// The address or host name that Slurm has for a node of this job, whose own name need not resolve.
std::optional<std::string> AddressOfSlurmNode(const std::string& node);

// The addresses of the host on which mpirun itself runs. Only Open MPI 4 and earlier give them.
std::vector<Address> AddressesOfMpirun(int family);
bool RunsBesideMpirun();

// Returns addresses that are known to be on the job's network. The route to one of them shows which
// local interface is on it too.
std::vector<Address> AddressesOnJobNetwork(int family);

}  // namespace hccl
