// Descriptions in JSON.
#pragma once

#include <string>

#include "topology/description.h"
#include "topology/json_file.h"

namespace hccl {

StatusOr<Description> ReadDescriptionFile(const std::string& path);

// From an object's "bandwidth" and "latency", and its "message" and "count" if it has them.
StatusOr<LinkSpec> ReadLink(const JsonValue& object);

}  // namespace hccl
