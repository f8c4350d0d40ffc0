#include "topology/json_file.h"

#include <iconv.h>

#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/parse.h"

namespace hccl {
namespace {

constexpr size_t kMaxDepth = 8;
constexpr size_t kMaxKeyBytes = 128;

StatusOr<std::string> ReadFile(const std::string& path, size_t most_bytes) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string bytes;
  std::array<char, 1 << 14> buffer;
  while (file != nullptr && bytes.size() <= most_bytes) {
    const size_t got = std::fread(buffer.data(), 1, buffer.size(), file.get());
    if (got == 0) break;
    bytes.append(buffer.data(), got);
  }
  if (file == nullptr || std::ferror(file.get()) != 0) {
    return MakeError(hcclInvalidArgument,
                     std::string(SystemError("cannot read " + path).message()));
  }
  if (bytes.size() > most_bytes) {
    return Error(hcclInvalidArgument, "%s is larger than %s", path, FormatBytes(most_bytes));
  }
  return bytes;
}

// PowerShell and Notepad write UTF-16. What does not convert is left for the parser to refuse.
std::string AsUtf8(std::string bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return bytes;
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* into = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &into, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0 ? text : bytes;
}

// Unlike the library's own tree, this keeps the order of keys, and those that are repeated.
class TreeBuilder final : public nlohmann::json::json_sax_t {
 public:
  TreeBuilder(const std::string& path, size_t most_values)
      : path_(path), most_values_(most_values) {}

  StatusOr<JsonValue> Take() && {
    if (!error_.empty()) return Error(hcclInvalidArgument, "%s: %s", path_, error_);
    return std::move(root_);
  }

  bool null() override {
    return open_.empty() || open_.back()->type != JsonValue::Type::kList ||
           Stop("a list has a null in it: " + open_.back()->place);
  }
  bool boolean(bool value) override { return Scalar(value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return Scalar(absl::StrCat(value)); }
  bool number_unsigned(number_unsigned_t value) override { return Scalar(absl::StrCat(value)); }
  bool number_float(number_float_t value, const string_t& /*text*/) override {
    return Scalar(FormatText("%.15g", value));
  }
  bool string(string_t& text) override { return Scalar(text); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(JsonValue::Type::kObject); }
  bool start_array(size_t /*size*/) override { return Open(JsonValue::Type::kList); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }
  bool key(string_t& text) override {
    key_ = std::string(absl::StripAsciiWhitespace(text));
    return key_.size() <= kMaxKeyBytes ||
           Stop(absl::StrCat("a key is longer than ", kMaxKeyBytes, " bytes"));
  }
  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const absl::string_view text = error.what();
    return Stop(std::string(text.substr(text.find("] ") + 2, 300)));
  }

 private:
  bool Stop(std::string why) {
    error_ = std::move(why);
    return false;
  }

  JsonValue& Add() {
    ++values_;
    if (open_.empty()) return root_ = {.place = path_};
    JsonValue& parent = *open_.back();
    if (parent.type == JsonValue::Type::kList) {
      return parent.items.emplace_back(
          JsonValue{.place = absl::StrCat(parent.place, "[", parent.items.size(), "]")});
    }
    return parent.items.emplace_back(JsonValue{
        .key = key_, .place = absl::StrCat(parent.place, open_.size() == 1 ? ": " : ".", key_)});
  }
  bool HasRoom() {
    return values_ <= most_values_ ||
           Stop(absl::StrCat("it has more than ", most_values_, " values"));
  }
  bool Scalar(absl::string_view text) {
    Add().text = std::string(absl::StripAsciiWhitespace(text));
    return HasRoom();
  }
  bool Open(JsonValue::Type type) {
    if (open_.size() == kMaxDepth) {
      return Stop(absl::StrCat("it nests more than ", kMaxDepth, " deep"));
    }
    open_.push_back(&Add());
    open_.back()->type = type;
    return HasRoom();
  }
  bool Close() {
    open_.pop_back();
    return true;
  }

  const std::string& path_;
  const size_t most_values_;
  JsonValue root_;
  std::vector<JsonValue*> open_;
  std::string key_;
  size_t values_ = 0;
  std::string error_;
};

}  // namespace

const JsonValue* JsonValue::Find(const char* name) const {
  for (const JsonValue& item : items) {
    if (ParseChoice(item.key, {&name, 1}).ok()) return &item;
  }
  return nullptr;
}

StatusOr<const JsonValue*> JsonValue::Get(const char* name) const {
  const JsonValue* value = Find(name);
  if (value == nullptr) return Refuse(FormatText("\"%s\" is missing", name));
  return value;
}

Status JsonValue::ExpectKeys(std::initializer_list<const char*> names) const {
  if (type != Type::kObject) return Refuse("must be an object, in { }");
  for (const JsonValue& item : items) {
    HCCL_RETURN_IF_ERROR(WithContext(ParseChoice(item.key, names).status(), place));
    if (Find(item.key.c_str()) != &item) return item.Refuse("is given twice");
  }
  return OkStatus();
}

Status JsonValue::Refuse(absl::string_view why) const {
  return Error(hcclInvalidArgument, "%s: %s", place, why);
}

StatusOr<JsonValue> ReadJsonFile(const std::string& path, int version, size_t most_bytes) {
  HCCL_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, most_bytes));
  return ParseJson(AsUtf8(std::move(bytes)), path, version, most_bytes / 16);
}

StatusOr<JsonValue> ParseJson(const std::string& text, const std::string& name, int version,
                              size_t most_values) {
  TreeBuilder builder(name, most_values);
  nlohmann::json::sax_parse(text, &builder, nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
  HCCL_ASSIGN_OR_RETURN(JsonValue root, std::move(builder).Take());
  const JsonValue* found = root.Find("version");
  if (found == nullptr) {
    return Error(hcclInvalidArgument, "%s: it must be an object with \"version\": %d", name,
                 version);
  }
  if (found->text != absl::StrCat(version)) {
    return found->Refuse(
        FormatText("is \"%s\", but this hccl reads version %d", found->text, version));
  }
  return root;
}

std::string JsonString(absl::string_view text) {
  return nlohmann::json(std::string(text))
      .dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

}  // namespace hccl
