// Reads a versioned JSON file into a plain tree, whose values know their place for error messages.
// nlohmann-json parses it. That library's own tree would not do: it has no limits of size or depth,
// and silently keeps the last of two equal keys.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "base/status.h"

namespace hccl {

struct JsonValue {
  enum class Type : uint8_t { kScalar, kList, kObject };

  Type type = Type::kScalar;
  std::string text;   // A string, number or truth value, without spaces around it.
  std::string key;    // In the object that holds it.
  std::string place;  // "cluster.json: tiers[1].bandwidth".
  std::vector<JsonValue> items;

  // Keys match in any case. A null value counts as absent.
  const JsonValue* Find(const char* name) const;
  StatusOr<const JsonValue*> Get(const char* name) const;
  // Fails unless it is an object with no other keys, each at most once.
  Status ExpectKeys(std::initializer_list<const char*> names) const;
  Status Refuse(absl::string_view why) const;

  // Parses the scalar under `name` into `into`. If the key is absent, `into` keeps its value.
  template <typename Parser, typename T>
  Status Read(const char* name, const Parser& parse, T& into) const {
    const JsonValue* value = Find(name);
    if (value == nullptr) return OkStatus();
    if (value->type != Type::kScalar) return value->Refuse("must be one value");
    const auto parsed = parse(value->text);
    if (parsed.ok()) into = static_cast<T>(*parsed);
    return WithContext(parsed.status(), value->place);
  }
};

// The file is UTF-8, or UTF-16 with a byte-order mark, and may have comments. It may nest 8 levels
// deep, and hold one value for every 16 bytes of `most_bytes`.
StatusOr<JsonValue> ReadJsonFile(const std::string& path, int version,
                                 size_t most_bytes = 16 << 20);
// Parses text that has already been read. Errors call it `name`.
StatusOr<JsonValue> ParseJson(const std::string& text, const std::string& name, int version,
                              size_t most_values = SIZE_MAX);

// `text` in quotes, as JSON.
std::string JsonString(absl::string_view text);

}  // namespace hccl
