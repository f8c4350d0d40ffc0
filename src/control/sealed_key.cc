#include "control/sealed_key.h"

#include <unistd.h>

#include <chrono>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "control/message.h"
#include "control/munge.h"
#include "control/private_file.h"

namespace hccl {
namespace {

// The token ties the key to one rendezvous.
struct SealedContent {
  Token token;
  RendezvousKey key;
};

constexpr char kKeyFilePrefix[] = ".hccl-key-";
constexpr std::chrono::hours kLongestStartUp{24};

// The name is random, so that no NFS client has cached the file's absence.
std::string KeyFileIn(const std::string& folder, uint64_t name) {
  return FormatText("%s/%s%016x", folder, kKeyFilePrefix, name);
}

// A process that is killed during start-up, as by scancel, cannot remove its own.
void RemoveOldKeyFiles(const std::string& folder) {
  namespace fs = std::filesystem;
  const fs::file_time_type oldest = fs::file_time_type::clock::now() - kLongestStartUp;
  std::error_code error;
  for (fs::directory_iterator each(folder, error), end; each != end; each.increment(error)) {
    const fs::path& path = each->path();
    if (path.filename().native().starts_with(kKeyFilePrefix) &&
        fs::file_size(path, error) == sizeof(SealedContent) &&
        fs::last_write_time(path, error) < oldest && !error) {
      unlink(path.c_str());
    }
  }
}

std::string HomeFolder() { return EnvironmentValue("HOME").value_or(""); }

std::string WorkingFolder() {
  std::error_code error;
  return std::filesystem::current_path(error);
}

}  // namespace

SealedKey::SealedKey(const RendezvousId& rendezvous_id) {
  const std::string content = BytesOf(SealedContent{rendezvous_id.token, rendezvous_id.key});
  const StatusOr<std::string> credential = EncodeWithMunge(content);
  uint64_t name = 0;
  if (getentropy(&name, sizeof(name)) != 0) name = rendezvous_id.token[0];
  bytes_ = BytesOf(name) + credential.value_or("");
  // The working folder is for containers, which have no MUNGE and often no home.
  for (const std::string& folder : {HomeFolder(), credential.ok() ? "" : WorkingFolder()}) {
    if (folder.empty()) continue;
    RemoveOldKeyFiles(folder);
    const std::string path = KeyFileIn(folder, name);
    if (WritePrivateFile(path, content)) files_.push_back(path);
  }
}

SealedKey::~SealedKey() {
  for (const std::string& path : files_) unlink(path.c_str());
}

StatusOr<RendezvousKey> Unseal(absl::string_view bytes, const Token& token) {
  const auto key_in = [&](absl::string_view text) {
    const std::optional<SealedContent> content = Take<SealedContent>(text);
    return content && content->token == token ? std::optional(content->key) : std::nullopt;
  };
  const uint64_t name = Take<uint64_t>(bytes).value_or(0);
  const StatusOr<std::string> decoded = bytes.empty()
                                            ? Error(hcclSystemError, "that host has no MUNGE")
                                            : DecodeWithMunge(std::string(bytes));
  if (const auto key = key_in(decoded.value_or(""))) return *key;
  for (const std::string& folder : {HomeFolder(), WorkingFolder()}) {
    if (const auto key = key_in(ReadPrivateFile(KeyFileIn(folder, name), sizeof(SealedContent))))
      return *key;
  }
  return Error(hcclInvalidUsage,
               "it shares neither a home folder, a working folder nor MUNGE with the job's first "
               "host%s; export one secret HCCL_TOKEN to all ranks",
               decoded.ok() ? "" : absl::StrCat(" (", decoded.status().message(), ")"));
}

}  // namespace hccl
