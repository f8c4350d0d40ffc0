#include "control/munge.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/settings.h"
#include "base/shared_library.h"

namespace hccl {
namespace munge {
namespace {

// These declare the part of MUNGE's ABI that hccl uses.
constexpr int kSocketOption = 8;
constexpr int kUidRestrictionOption = 9;
constexpr int kExpired = 15;
constexpr int kReplayed = 17;

struct Client {
  void* (*create_context)();
  void (*destroy_context)(void*);
  int (*set_option)(void*, int, ...);
  int (*encode)(char**, void*, const void*, int);
  int (*decode)(const char*, void*, void**, int*, uid_t*, gid_t*);
  const char* (*error_string)(int);
  std::shared_ptr<void> context;
};

// From a line such as "AuthInfo=cred_expire=300,socket=/run/munge/b". Empty for the default.
std::string SocketOfSlurm() {
  std::ifstream file(EnvironmentValue("SLURM_CONF").value_or("/etc/slurm/slurm.conf"));
  for (std::string line; std::getline(file, line);) {
    constexpr absl::string_view kKey = "AuthInfo=";
    if (!absl::StartsWithIgnoreCase(line, kKey)) continue;
    for (absl::string_view option :
         absl::StrSplit(absl::string_view(line).substr(kKey.size()), absl::ByAnyChar(", \t\"#"))) {
      absl::ConsumePrefix(&option, "socket=");
      if (absl::StartsWith(option, "/")) return std::string(option);
    }
  }
  return "";
}

StatusOr<Client> Load() {
  StatusOr<SharedLibrary> file = SharedLibrary::Open("libmunge.so.2");
  if (!file.ok()) return Error(hcclSystemError, "libmunge.so.2 cannot be loaded");
  Client client{};
  file->Need(client.create_context, "munge_ctx_create");
  file->Need(client.destroy_context, "munge_ctx_destroy");
  file->Need(client.set_option, "munge_ctx_set");
  file->Need(client.encode, "munge_encode");
  file->Need(client.decode, "munge_decode");
  file->Need(client.error_string, "munge_strerror");
  if (file->missing() != nullptr) {
    return Error(hcclSystemError, "libmunge.so.2 lacks %s", file->missing());
  }
  void* context = client.create_context();
  if (context == nullptr) throw std::bad_alloc();
  client.context = {context, client.destroy_context};
  if (const std::string socket = SocketOfSlurm(); !socket.empty()) {
    client.set_option(context, kSocketOption, socket.c_str());
  }
  return client;
}

}  // namespace
}  // namespace munge

StatusOr<std::string> EncodeWithMunge(const std::string& payload) {
  HCCL_ASSIGN_OR_RETURN(const munge::Client client, munge::Load());
  char* credential = nullptr;
  int result = client.set_option(client.context.get(), munge::kUidRestrictionOption, geteuid());
  if (result == 0) {
    result = client.encode(&credential, client.context.get(), payload.data(),
                           static_cast<int>(payload.size()));
  }
  const std::unique_ptr<void, void (*)(void*)> owned(credential, std::free);
  if (result != 0) return Error(hcclSystemError, "MUNGE: %s", client.error_string(result));
  return std::string(credential);
}

StatusOr<std::string> DecodeWithMunge(const std::string& credential) {
  HCCL_ASSIGN_OR_RETURN(const munge::Client client, munge::Load());
  void* payload = nullptr;
  int length = 0;
  uid_t author = 0;
  const int result =
      client.decode(credential.c_str(), client.context.get(), &payload, &length, &author, nullptr);
  const std::unique_ptr<void, void (*)(void*)> owned(payload, std::free);
  // A replayed or expired credential is accepted, because all ranks of a host decode the same one,
  // and some start late.
  if (result != 0 && (result < munge::kExpired || result > munge::kReplayed)) {
    return Error(hcclSystemError, "MUNGE: %s", client.error_string(result));
  }
  if (author != geteuid()) return Error(hcclSystemError, "user %d made the credential", author);
  return std::string(static_cast<const char*>(payload), length);
}

}  // namespace hccl
