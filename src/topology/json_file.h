// Reads versioned JSON files with nlohmann-json, and names the file and the place in each error.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace hccl {

// Refers to one value of a parsed document, which it keeps alive.
class JsonRef {
 public:
  JsonRef(std::shared_ptr<const nlohmann::json> value, std::string file)
      : value_(std::move(value)), file_(std::move(file)) {}

  bool is_list() const;
  bool is_object() const;
  // The value's key, if an object holds it.
  const std::string& key() const { return key_; }
  // For example, "cluster.json: tiers[1].bandwidth".
  std::string place() const;

  // A string, number or boolean as trimmed text. It is empty for a list or an object.
  std::string Text() const;
  // The elements of a list, or the members of an object that are not null.
  std::vector<JsonRef> Items() const;

  // Keys match in any letter case. A null value counts as absent.
  std::optional<JsonRef> Find(const char* name) const;
  StatusOr<JsonRef> Get(const char* name) const;
  // Fails unless this is an object that has only these keys, each at most once.
  Status ExpectKeys(std::initializer_list<const char*> names) const;
  Status Refuse(absl::string_view why) const;

  // Parses the scalar under `name` into `into`. If the key is absent, `into` keeps its value.
  template <typename Parser, typename T>
  Status Read(const char* name, const Parser& parse, T& into) const {
    const std::optional<JsonRef> value = Find(name);
    if (!value) return OkStatus();
    if (value->is_list() || value->is_object()) return value->Refuse("must be one value");
    const auto parsed = parse(value->Text());
    if (parsed.ok()) into = static_cast<T>(*parsed);
    return WithContext(parsed.status(), value->place());
  }

 private:
  JsonRef Member(const std::string& key, const nlohmann::json& value) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string file_;
  std::string path_;  // From the root, as in "tiers[1].bandwidth".
  std::string key_;
};

// The file is UTF-8, or UTF-16 with a byte-order mark, and may have comments. It may nest 8 levels
// deep, and hold one value for every 16 bytes of `most_bytes`.
StatusOr<JsonRef> ReadJsonFile(const std::string& path, int version, size_t most_bytes = 16 << 20);
// Parses text that has already been read. Errors call it `name`.
StatusOr<JsonRef> ParseJson(const std::string& text, const std::string& name, int version,
                            size_t most_values = SIZE_MAX);

// `text` in quotes, as JSON.
std::string JsonString(absl::string_view text);

}  // namespace hccl
