// What the C interface cannot bring about: callers of another version, or with a token that is
// nearly right.
#include "control/rendezvous.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <future>

#include "control/connection.h"
#include "control/environment.h"
#include "control/sealed_key.h"
#include "support/scratch_folder.h"

namespace hccl {
namespace {

RendezvousId OpenOnLoopback() {
  return OpenRendezvous(Address::OfHost("127.0.0.1", AF_INET).value()[0]).value();
}

// Registers as the only rank. Returns OK if the rendezvous accepts, or else what happened.
Status Register(const RendezvousId& rendezvous_id, int version) {
  const std::shared_ptr<EventLoop> loop = EventLoop::Get().value();
  std::promise<Status> answer;
  Connection::Ptr connection;
  loop->Run([&] {
    connection = Connection::Dial(*loop, rendezvous_id.address, rendezvous_id.token);
    connection->SetHandlers(
        [&](const Connection::Ptr& from, Message& message) {
          from->Detach();
          answer.set_value(message.type == MessageType::kParent ? OkStatus()
                                                                : DecodeError(message.body));
        },
        [&](const Connection::Ptr& /*ended*/, const Status& why) { answer.set_value(why); });
    connection->Send(
        MessageType::kRegister,
        BytesOf(rendezvous_id.key) + BytesOf(Registration{version, 1, 60'000, {.rank = 0}}));
  });
  Status status = answer.get_future().get();
  loop->Run([&] { connection.reset(); });
  return status;
}

TEST(Rendezvous, NamesADifferenceOfVersions) {
  const Status status = Register(OpenOnLoopback(), 990000);
  EXPECT_EQ(ResultOf(status), hcclInvalidUsage);
  EXPECT_EQ(status.message(), "rank 0 runs hccl version 990000, but the unique id is from " +
                                  std::to_string(HCCL_VERSION_CODE));
}

TEST(Rendezvous, EveryWordOfTheTokenCounts) {
  const RendezvousId rendezvous_id = OpenOnLoopback();
  for (size_t word = 0; word < rendezvous_id.token.size(); ++word) {
    RendezvousId nearly = rendezvous_id;
    nearly.token[word] ^= 1;
    EXPECT_EQ(ResultOf(Register(nearly, HCCL_VERSION_CODE)), hcclRemoteError);
  }
  EXPECT_EQ(Register(rendezvous_id, HCCL_VERSION_CODE), OkStatus());
}

TEST(Rendezvous, EveryWordOfTheKeyCounts) {
  const RendezvousId rendezvous_id = OpenOnLoopback();
  for (size_t word = 0; word < rendezvous_id.key.size(); ++word) {
    RendezvousId nearly = rendezvous_id;
    nearly.key[word] ^= 1;
    EXPECT_EQ(ResultOf(Register(nearly, HCCL_VERSION_CODE)), hcclRemoteError);
  }
  EXPECT_EQ(Register(rendezvous_id, HCCL_VERSION_CODE), OkStatus());
}

TEST(Rendezvous, AKeyIsUnsealedOnlyFromAPrivateFileForItsOwnRendezvous) {
  const test::ScratchFolder home;
  ClearJobVariables();
  SetVariables({"HOME=" + home.path()});
  const RendezvousId rendezvous_id = {.token = {1, 2, 3, 4}, .key = {0x1122334455667788, 6}};
  {
    const SealedKey sealed(rendezvous_id);
    EXPECT_EQ(sealed.bytes().find(BytesOf(rendezvous_id.key[0])), std::string::npos);
    // Without the credential of a MUNGE that this host may run, and without the working folder.
    const std::string name = sealed.bytes().substr(0, sizeof(uint64_t));
    const std::string file = home.Files("hccl-key").at(0);
    std::filesystem::remove(std::filesystem::path(file).filename());
    EXPECT_EQ(Unseal(name, rendezvous_id.token).value(), rendezvous_id.key);
    EXPECT_FALSE(Unseal(name, {1, 2, 3, 5}).ok());
    std::filesystem::permissions(file, std::filesystem::perms::others_write,
                                 std::filesystem::perm_options::add);
    EXPECT_FALSE(Unseal(name, rendezvous_id.token).ok());
  }
  EXPECT_TRUE(home.Files().empty());
}

TEST(SealedKey, RemovesOnlyTheOldFilesOfKilledJobs) {
  const test::ScratchFolder home;
  SetVariables({"HOME=" + home.path()});
  const auto leave = [&](const char* name, size_t size, int hours_ago) {
    const std::filesystem::path path = std::filesystem::path(home.path()) / name;
    std::ofstream(path) << std::string(size, 'k');
    last_write_time(path, last_write_time(path) - std::chrono::hours(hours_ago));
    return path;
  };
  constexpr size_t kKeyFileSize = sizeof(Token) + sizeof(RendezvousKey);
  const auto killed = leave(".hccl-key-0000000000000001", kKeyFileSize, 25);
  const auto starting = leave(".hccl-key-0000000000000002", kKeyFileSize, 1);
  const auto notes = leave(".hccl-key-notes", 7, 25);
  const auto other = leave("data", kKeyFileSize, 25);
  const SealedKey sealed(RendezvousId{});
  EXPECT_FALSE(exists(killed));
  EXPECT_TRUE(exists(starting) && exists(notes) && exists(other));
}

TEST(Rendezvous, AdmitsNobodyOnceClosed) {
  const RendezvousId closed = OpenOnLoopback();
  const RendezvousId open = OpenOnLoopback();
  CloseRendezvous(closed);
  CloseRendezvous(closed);
  EXPECT_FALSE(Register(closed, HCCL_VERSION_CODE).ok());
  EXPECT_EQ(Register(open, HCCL_VERSION_CODE), OkStatus());
}

}  // namespace
}  // namespace hccl
