#include "fuzz/targets.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <numeric>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "cli/trace_set.h"
#include "control/diagnosis.h"
#include "control/membership.h"
#include "plot.h"
#include "topology/calibration.h"
#include "topology/description_file.h"
#include "topology/scratch_file.h"
#include "topology/shapes.h"
#include "transport/transports.h"

namespace hccl::fuzz {
namespace {

using Seeds = std::vector<std::string>;

// Larger ones are no different, only slower.
constexpr int kMostRanksPlaced = 64;

// The same file each time.
std::string FileWith(const std::string& bytes) {
  static const test::ScratchFile file("");
  std::ofstream(file.path(), std::ios::binary) << bytes;
  return file.path();
}

// Over loopback. They close with a reset, so that no port lingers.
std::array<Fd, 2> SocketPair() {
  static const int listener = socket(AF_INET, SOCK_STREAM, 0);
  static const Address address = [] {
    const Address any = Address::OfHost("127.0.0.1", AF_INET).value()[0];
    HCCL_CHECK(bind(listener, any.get(), any.length()) == 0 && listen(listener, 1) == 0);
    return Address::OfSocket(listener).value();
  }();
  Fd near = Fd::Receive([] { return socket(AF_INET, SOCK_STREAM, 0); });
  HCCL_CHECK(connect(near.get(), address.get(), address.length()) == 0);
  const linger reset = {1, 0};
  setsockopt(near.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
  return {std::move(near),
          Fd::Receive([] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK); })};
}

void SendAndHangUp(const Fd& socket, const std::string& bytes) {
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(socket.get(), SHUT_WR);
}

std::string Drain(const Fd& socket) {
  std::string bytes(1 << 16, '\0');
  bytes.resize(std::max<ssize_t>(recv(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT), 0));
  return bytes;
}

constexpr Token kFuzzToken = {1, 2, 3, 4};

Seeds HandshakeSeeds() {
  const auto message = [](MessageType type, const std::string& body) {
    return BytesOf(type) + Pack(body);
  };
  return {BytesOf(kFuzzToken) + message(MessageType::kAttach, BytesOf(Contact{})) +
          message(MessageType::kReady, "")};
}

// Without the token, nothing is delivered and nothing is said.
bool Handshake(const std::string& input) {
  static const std::shared_ptr<EventLoop>& loop = *new auto(EventLoop::Get().value());
  std::array<Fd, 2> sockets = SocketPair();
  SendAndHangUp(sockets[0], input);
  std::promise<void> ended;
  int messages = 0;
  Connection::Ptr connection;
  loop->Run([&] {
    connection = Connection::Answer(*loop, std::move(sockets[1]), kFuzzToken);
    connection->SetHandlers(
        [&](const auto& /*from*/, Message& /*message*/) { ++messages; },
        [&](const auto& /*from*/, const Status& /*why*/) { ended.set_value(); });
  });
  ended.get_future().wait();
  loop->Run([&] { connection.reset(); });
  HCCL_CHECK(messages == 0 || input.starts_with(BytesOf(kFuzzToken)));
  HCCL_CHECK(Drain(sockets[0]).empty());
  return messages > 0;
}

// All that reaches a leader.
struct BallotInput {
  BallotMessage call;
  Answers answers;

  auto Fields() { return std::tie(call, answers); }
};

Seeds AgreementSeeds() {
  const Symptom stall = {.kind = Symptom::Kind::kStall,
                         .rank = 0,
                         .error = EncodeError(Error(hcclTimeout, "late")),
                         .peers = {1},
                         .about_call = true,
                         .call = {.number = 2}};
  const RankReport waits = {
      .collectives = 2, .pending = {{"a #2", 2, "", {1}, 5}}, .counterpart = "a"};
  const RankReport idles = {
      .collectives = 1, .counterpart = "b", .symptom = stall, .departed = {2}};
  const Reconfiguration reconfiguration = {Reconfiguration::Way::kRecover, {}, {1}, 3, 1000};
  const auto present = [](const auto& statement) {
    return Answer{0, Answer::State::kPresent, Pack(statement)};
  };
  const Answer gone = {1, Answer::State::kGone};
  const Answer requests = present(JoinRequest{reconfiguration});
  return {
      Pack(BallotInput{{.question = Pack(stall)}, {present(waits), present(idles), gone}}),
      Pack(BallotInput{{.question = Pack(reconfiguration)}, {requests, gone, requests, requests}})};
}

// Every agreement ends, and names only ranks that exist.
bool RunAgreement(const std::string& input) {
  const std::optional<BallotInput> ballot = Unpack<BallotInput>(input);
  if (!ballot || ballot->answers.size() < 3) return false;
  const Peers peers = {.contacts = std::vector<Contact>(3),
                       .spares = std::vector<Contact>(ballot->answers.size() - 3),
                       .places = {0, 1, 2}};
  const auto check = [](const std::vector<int32_t>& ranks) {
    for (const int rank : ranks) HCCL_CHECK(rank >= 0 && rank < 3);
    return true;
  };
  const auto forever = std::chrono::milliseconds::max();
  if (const auto symptom = Unpack<Symptom>(ballot->call.question)) {
    return check(Diagnose(*symptom, ballot->answers, peers.contacts, forever).value().failed);
  }
  const auto reconfiguration = Unpack<Reconfiguration>(ballot->call.question);
  return reconfiguration &&
         check(DecideMembership(*reconfiguration, ballot->answers, peers, forever).value().lost);
}

// A TCP link, and the bare socket of its peer.
struct Wire {
  static constexpr LinkShape kShape = {.lanes = 2, .slots = 4, .slot_bytes = 1 << 10};

  Wire() {
    HCCL_CHECK(
        link->Accept(transport->Open(/*peer=*/0, /*dialer=*/false).value()->greeting()).ok());
    HCCL_CHECK(link->Start(std::move(sockets[1])).ok());
  }

  std::unique_ptr<Transport> transport = MakeTcpTransport(kShape).value();
  std::unique_ptr<Link> link = transport->Open(/*peer=*/1, /*dialer=*/true).value();
  std::array<Fd, 2> sockets = SocketPair();
};

Seeds FrameSeeds() {
  const Wire wire;
  for (const size_t size : {0, 8, 300, 1, 16}) {
    Lane& lane = wire.link->lane(size % 2 == 0 ? 0 : 1);
    std::fill_n(lane.Reserve(size), size, std::byte{7});
    lane.Commit({.count = size}, size);
  }
  wire.transport->Flush();
  return {Drain(wire.sockets[0])};
}

bool ReadFrames(const std::string& input) {
  const Wire wire;
  SendAndHangUp(wire.sockets[0], input);
  size_t frames = 0;
  size_t bytes = 0;
  for (bool moved = true; moved; wire.transport->Flush()) {
    moved = wire.transport->Poll();
    for (int index = 0; index < Wire::kShape.lanes; ++index) {
      for (Lane& lane = wire.link->lane(index); const Frame* frame = lane.Peek(); lane.Release()) {
        HCCL_CHECK(frame->size <= Wire::kShape.slot_bytes);
        bytes += std::vector(frame->data, frame->data + frame->size).size();
        ++frames;
      }
    }
  }
  HCCL_CHECK(bytes <= input.size());
  return frames > 0;
}

bool TryToPlace(const StatusOr<Description>& description) {
  if (!description.ok() || description->ranks > kMostRanksPlaced) return false;
  const auto locations = SyntheticLocations(*description, description->ranks > 0 ? 0 : 6, 0);
  return locations.ok() && Place(*description, *locations).ok();
}

Seeds TopologySeeds() {
  return {R"({"version": 1, "tiers": [{"name": "rack", "bandwidth": "400Gb/s", "latency": "2us",
              "count": 8, "groups": {"r1": "0-2", "r2": [3, 4, 5]}},
              {"name": "zone", "bandwidth": "100 GB/s", "latency": "5us"}]})",
          R"({"version": 1, "torus": {"extents": [2, 3], "bandwidth": "50GB/s", "latency": "1us",
              "nodes": [0, 2, 4, 1, 3, 5]}})"};
}

Seeds TraceSeeds() {
  return {BytesOf(TraceHeader{.ranks = 2, .name_bytes = 4}) + "name" + BytesOf(TraceEvent{}) +
          BytesOf(TraceEvent{})};
}

Seeds ResultSeeds() {
  return {R"({"version": 1, "hccl_version": "0.1.0", "command": "a/b c", "ranks": 2, "hosts": ["a"],
              "mpi_version": "MPI", "results": [
      {"collective": "reduce", "size_bytes": 0, "type": "half", "redop": "sum", "root": 1,
       "out_of_place": {"time_us": 1e-3, "busbw_gbps": 0, "wrong": 0, "p99_us": 2e3}},
      {"collective": "reduce", "size_bytes": 4096, "type": "half", "redop": "sum", "root": 1,
       "algorithm": "ring", "out_of_place": {"time_us": 9, "busbw_gbps": 2.5, "mpi_time_us": 7},
       "in_place": {"time_us": 8, "busbw_gbps": 1e2, "median_us": 7.5}}]})"};
}

// Whatever is accepted can be drawn, and its text stays text.
bool PlotResults(const std::string& input) try {
  const perf::Record record = perf::ReadRecord(FileWith(input));
  const std::string svg = perf::Plot("a.svg", {&record, 1});
  HCCL_CHECK(std::count(svg.begin(), svg.end(), '<') == std::count(svg.begin(), svg.end(), '>'));
  for (const absl::string_view line : absl::StrSplit(svg, '\n')) {
    const absl::string_view tag = line.substr(0, line.find('>'));
    HCCL_CHECK(!absl::StrContains(tag, "nan") && !absl::StrContains(tag, "inf"));
  }
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

// The first byte chooses the variable.
bool ReadSetting(const std::string& input) {
  if (input.empty()) return false;
  Settings settings;
  const std::span<const Setting> table = SettingsTable();
  return table[static_cast<uint8_t>(input[0]) % table.size()].parse(input.substr(1), settings).ok();
}

constexpr Target kTargets[] = {
    {"handshake", HandshakeSeeds, Handshake},
    {"agreement", AgreementSeeds, RunAgreement},
    {"frames", FrameSeeds, ReadFrames},
    {"topology", TopologySeeds,
     [](const std::string& input) { return TryToPlace(ReadDescriptionFile(FileWith(input))); }},
    {"shape",
     [] {
       return Seeds{"torus:2x3", "racks:2x4", "mtia300:2"};
     },
     [](const std::string& input) { return IsShape(input) && TryToPlace(ParseShape(input)); }},
    {"calibration",
     [] {
       return Seeds{CalibrationAsJson({.tiers = {{"host", {1'000'000, 1000, 1000}}}})};
     },
     [](const std::string& input) { return ReadCalibration(FileWith(input)).ok(); }},
    {"trace", TraceSeeds,
     [](const std::string& input) { return ReadTraces({FileWith(input)}).ok(); }},
    {"results", ResultSeeds, PlotResults},
    {"settings",
     [] {
       return Seeds{std::string("\0shm, tcp", 9), "\a1.5 min"};
     },
     ReadSetting},
};

const Target* chosen = nullptr;

}  // namespace

std::span<const Target> Targets() { return kTargets; }

// FUZZ_TARGET names the target. Its seeds go into the folder that is the last argument.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const std::string name = EnvironmentValue("FUZZ_TARGET").value_or("");
  for (const Target& target : kTargets) {
    if (name.empty()) std::puts(target.name);
    if (name == target.name) chosen = &target;
  }
  if (chosen == nullptr) std::exit(name.empty() ? 0 : 2);
  int number = 0;
  for (const std::string& seed : chosen->seeds()) {
    std::ofstream(absl::StrFormat("%s/seed%d", (*arguments)[*count - 1], ++number)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({data, data + size});
  return 0;
}

}  // namespace hccl::fuzz
