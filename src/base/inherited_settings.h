// Variables that were set for NCCL. Each is read as NCCL reads it, and translated into the syntax
// of hccl's own setting. None of them can fail start-up.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/settings.h"

namespace hccl {

// NCCL's variables: those of the environment, and then those of its configuration files.
class NcclVariables {
 public:
  struct Value {
    std::string text;
    std::string source;  // "NCCL_IB_HCA", or "/etc/nccl.conf's NCCL_IB_HCA".
  };

  NcclVariables();
  std::optional<Value> Find(const char* name) const;

 private:
  std::map<std::string, Value> from_files_;
};

// The translators for Setting::translate.

// NCCL reads a number in any of C's bases, and takes a negative one to mean its default.
Translation TranslateNumber(absl::string_view text);
// The same for a count, of which more than `most` becomes `most`.
Translation TranslateCount(absl::string_view text, int most);
template <int kMost>
Translation TranslateCount(absl::string_view text) {
  return TranslateCount(text, kMost);
}
Translation TranslateRelaxedOrdering(absl::string_view text);
Translation TranslateInterfaces(absl::string_view text);
Translation TranslateFamily(absl::string_view text);
Translation TranslateLogLevel(absl::string_view text);

// Obeys the variables that forbid a transport or a path, such as NCCL_IB_DISABLE. A setting of
// hccl's own that names one takes precedence.
void ApplyProhibitions(const NcclVariables& variables, Settings& settings);

}  // namespace hccl
