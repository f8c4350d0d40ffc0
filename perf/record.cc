#include "record.h"

#include <set>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "call.h"
#include "errors.h"
#include "timing.h"
#include "topology/json_file.h"

namespace hccl::perf {
namespace {

// This is enough for some 200,000 rows.
constexpr size_t kMostResultBytes = 128 << 20;

template <typename T>
T Require(StatusOr<T> value) {
  ThrowIfFailed<std::invalid_argument>(value.status());
  return *std::move(value);
}

[[noreturn]] void RefuseValue(const JsonValue& value, const char* why) {
  throw std::invalid_argument(std::string(value.Refuse(why).message()));
}

std::string TextIn(const JsonValue& object, const char* key, const std::string& otherwise) {
  const JsonValue* value = object.Find(key);
  return value != nullptr ? value->text : otherwise;
}

const std::string& TextIn(const JsonValue& object, const char* key) {
  return Require(object.Get(key))->text;
}

int64_t IntegerIn(const JsonValue& object, const char* key, int64_t least, int64_t most) {
  const JsonValue& value = *Require(object.Get(key));
  const StatusOr<int64_t> number = ParseInteger(value.text, least, most);
  if (!number.ok()) RefuseValue(value, std::string(number.status().message()).c_str());
  return *number;
}

double FigureOf(const JsonValue& value, bool is_time) {
  double figure = 0;
  if (!absl::SimpleAtod(value.text, &figure) || !(figure <= 1e18) ||
      (figure < 1e-18 && (is_time || figure != 0))) {
    RefuseValue(value, is_time ? "must be a time above 0" : "must be a number, at least 0");
  }
  return figure;
}

Reading ReadingIn(const JsonValue& object) {
  const auto time_under = [&](const char* key) -> std::optional<double> {
    const JsonValue* value = object.Find(key);
    if (value == nullptr) return std::nullopt;
    return FigureOf(*value, /*is_time=*/true);
  };
  return {FigureOf(*Require(object.Get("time_us")), /*is_time=*/true),
          FigureOf(*Require(object.Get("busbw_gbps")), /*is_time=*/false),
          time_under("median_us"),
          time_under("p99_us"),
          time_under("mpi_time_us"),
          object.Find("wrong") != nullptr
              ? static_cast<uint64_t>(IntegerIn(object, "wrong", 0, INT64_MAX))
              : 0};
}

Reading MedianOf(const std::vector<Reading>& readings) {
  const auto median = [&](auto Reading::*field) -> std::optional<double> {
    std::vector<double> values;
    for (const Reading& reading : readings) {
      if (const std::optional<double> value = reading.*field) values.push_back(*value);
    }
    if (values.empty()) return std::nullopt;
    return Median(values);
  };
  Reading all = {*median(&Reading::time_us), *median(&Reading::busbw_gbps),
                 median(&Reading::median_us), median(&Reading::p99_us),
                 median(&Reading::mpi_time_us)};
  for (const Reading& reading : readings) all.wrong = std::max(all.wrong, reading.wrong);
  return all;
}

// Unknown fields are ignored, and those that a file may leave out have defaults.
Record RecordIn(const JsonValue& root) {
  const JsonValue& rows = *Require(root.Get("results"));
  if (rows.type != JsonValue::Type::kList || rows.items.empty()) {
    RefuseValue(rows, "must be a list of hccl-perf's results");
  }
  Record record = {.hccl_version = TextIn(root, "hccl_version"),
                   .mpi_version = TextIn(root, "mpi_version", ""),
                   .command = TextIn(root, "command", ""),
                   .ranks = static_cast<int>(IntegerIn(root, "ranks", 1, INT32_MAX))};
  std::set<std::string> hosts;
  if (const JsonValue* list = root.Find("hosts")) {
    for (const JsonValue& host : list->items) hosts.insert(host.text);
  }
  record.hosts = static_cast<int>(hosts.size());
  const bool beside_mpi = !record.mpi_version.empty() && root.Find("compare") == nullptr;
  record.method = {{"hosts", absl::StrCat(record.hosts)},
                   {"compared with MPI", beside_mpi ? "true" : "false"}};
  for (const auto& [key, usual] : {std::pair{"blocking", "true"},
                                   {"launch", "call"},
                                   {"via", "send"},
                                   {"wire", "exact"},
                                   {"wire_tier", "all"},
                                   {"compare", "none"},
                                   {"device", "cpu"},
                                   {"registered", "false"},
                                   {"groups", "1"},
                                   {"agg_iters", "1"},
                                   {"graph_launches", "0"},
                                   {"average", "1"},
                                   {"barriers", "false"}}) {
    record.method[key] = TextIn(root, key, usual);
  }

  std::map<std::tuple<CaseKey, std::string, uint64_t>, std::vector<Reading>> runs;
  for (const JsonValue& row : rows.items) {
    CaseKey case_key = {TextIn(row, "collective"), TextIn(row, "type"), TextIn(row, "redop"),
                        static_cast<int>(IntegerIn(row, "root", -1, INT32_MAX)),
                        TextIn(row, "skew", "")};
    const uint64_t bytes = IntegerIn(row, "size_bytes", 0, INT64_MAX);
    Require(row.Get(kPlacementNames[0]));
    for (const bool in_place : {false, true}) {
      const JsonValue* placement = row.Find(kPlacementNames[in_place]);
      if (placement == nullptr) continue;
      case_key.in_place = in_place;
      runs[{case_key, TextIn(row, "algorithm", kLibraryChoice), bytes}].push_back(
          ReadingIn(*placement));
    }
  }
  for (const auto& [run, readings] : runs) {
    const auto& [case_key, algorithm, bytes] = run;
    record.readings[case_key][algorithm][bytes] = MedianOf(readings);
  }
  return record;
}

}  // namespace

std::string CaseKey::Describe() const {
  if (collective == Name(Kind::kBarrier)) return collective;
  return absl::StrCat(collective, " ", type, op == kNoOp.name ? "" : " " + op,
                      root < 0 ? "" : absl::StrCat(", root ", root),
                      skew.empty() ? "" : ", skew " + skew,
                      in_place ? ", in place" : ", out of place");
}

Record ReadRecord(const std::string& path) {
  const StatusOr<JsonValue> root = ReadJsonFile(path, kResultsVersion, kMostResultBytes);
  if (!root.ok()) {
    throw std::invalid_argument(
        absl::StrCat(root.status().message(), "; a result file is what --json writes"));
  }
  Record record = RecordIn(*root);
  record.name = path;
  return record;
}

Record ParseRecord(const std::string& json) {
  return RecordIn(Require(ParseJson(json, "the results", kResultsVersion)));
}

}  // namespace hccl::perf
