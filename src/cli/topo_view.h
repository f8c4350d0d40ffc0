// Shows a network as text or as a picture. Long rows of groups are cut short.
#pragma once

#include <string>

#include "cli/network.h"

namespace hccl {

std::string NetworkAsText(const Network& network);
std::string NetworkAsSvg(const Network& network);

// Returns a line for each of a preset's figures.
std::string FiguresAsText(const Description& description);

}  // namespace hccl
