#include "topology/json_file.h"

#include <iconv.h>

#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>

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

std::string Trimmed(absl::string_view text) {
  return std::string(absl::StripAsciiWhitespace(text));
}

std::string MemberPath(const std::string& object, const std::string& key) {
  return object.empty() ? key : absl::StrCat(object, ".", key);
}

// Checks the text before a tree is built from it. nlohmann-json has no limits of its own, and of
// repeated keys it silently keeps the last. Its parser callback could do this in the same pass, but
// takes quadratic time on a list of objects.
class JsonChecker final : public nlohmann::json::json_sax_t {
 public:
  explicit JsonChecker(size_t most_values) : most_values_(most_values) {}

  const std::string& error() const { return error_; }

  bool null() override {
    if (open_.empty() || !open_.back().is_list) return CountValue();
    return Stop("a list has a null in it: " + Path());
  }
  bool boolean(bool /*value*/) override { return CountValue(); }
  bool number_integer(number_integer_t /*value*/) override { return CountValue(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return CountValue(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return CountValue();
  }
  bool string(string_t& /*text*/) override { return CountValue(); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(/*is_list=*/false); }
  bool start_array(size_t /*size*/) override { return Open(/*is_list=*/true); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }
  bool key(string_t& text) override {
    Level& object = open_.back();
    object.key = Trimmed(text);
    if (object.key.size() > kMaxKeyBytes) {
      return Stop(absl::StrCat("a key is longer than ", kMaxKeyBytes, " bytes"));
    }
    return object.keys.insert(absl::AsciiStrToLower(object.key)).second ||
           Stop(Path() + ": is given twice");
  }
  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const absl::string_view text = error.what();
    return Stop(std::string(text.substr(text.find("] ") + 2, 300)));
  }

 private:
  struct Level {
    bool is_list = false;
    size_t finished = 0;  // How many of its values have ended.
    std::string key;
    std::set<std::string> keys;
  };

  bool Stop(std::string why) {
    error_ = std::move(why);
    return false;
  }
  std::string Path() const {
    std::string path;
    for (const Level& level : open_) {
      path =
          level.is_list ? FormatText("%s[%d]", path, level.finished) : MemberPath(path, level.key);
    }
    return path;
  }
  bool CountValue() {
    if (!open_.empty()) ++open_.back().finished;
    return ++values_ <= most_values_ ||
           Stop(absl::StrCat("it has more than ", most_values_, " values"));
  }
  bool Open(bool is_list) {
    open_.push_back({.is_list = is_list});
    return open_.size() <= kMaxDepth ||
           Stop(absl::StrCat("it nests more than ", kMaxDepth, " deep"));
  }
  bool Close() {
    open_.pop_back();
    return CountValue();
  }

  const size_t most_values_;
  size_t values_ = 0;
  std::vector<Level> open_;
  std::string error_;
};

}  // namespace

bool JsonRef::is_list() const { return value_->is_array(); }

bool JsonRef::is_object() const { return value_->is_object(); }

std::string JsonRef::place() const {
  return path_.empty() ? file_ : absl::StrCat(file_, ": ", path_);
}

std::string JsonRef::Text() const {
  if (value_->is_string()) return Trimmed(value_->get_ref<const std::string&>());
  // Some programs write every number as a float, so 2.0 must read as the integer 2.
  if (value_->is_number_float()) return FormatText("%.15g", value_->get<double>());
  return value_->is_structured() ? "" : value_->dump();
}

JsonRef JsonRef::Member(const std::string& key, const nlohmann::json& value) const {
  JsonRef member({value_, &value}, file_);
  member.key_ = Trimmed(key);
  member.path_ = MemberPath(path_, member.key_);
  return member;
}

std::vector<JsonRef> JsonRef::Items() const {
  std::vector<JsonRef> items;
  if (is_object()) {
    for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
      if (!value.is_null()) items.push_back(Member(key, value));
    }
  } else if (is_list()) {
    for (const nlohmann::json& value : *value_) {
      JsonRef element({value_, &value}, file_);
      element.path_ = FormatText("%s[%d]", path_, items.size());
      items.push_back(std::move(element));
    }
  }
  return items;
}

std::optional<JsonRef> JsonRef::Find(const char* name) const {
  if (!is_object()) return std::nullopt;
  if (const auto exact = value_->find(name); exact != value_->end() && !exact->is_null()) {
    return Member(name, *exact);
  }
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    if (!value.is_null() && ParseChoice(key, {&name, 1}).ok()) return Member(key, value);
  }
  return std::nullopt;
}

StatusOr<JsonRef> JsonRef::Get(const char* name) const {
  std::optional<JsonRef> value = Find(name);
  if (!value) return Refuse(FormatText("\"%s\" is missing", name));
  return *std::move(value);
}

Status JsonRef::ExpectKeys(std::initializer_list<const char*> names) const {
  if (!is_object()) return Refuse("must be an object, in { }");
  std::set<size_t> seen;
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    if (value.is_null()) continue;
    const StatusOr<size_t> index = ParseChoice(Trimmed(key), names);
    if (!index.ok()) return WithContext(index.status(), place());
    // The parser has let through keys that differ in more than case, such as "band_width".
    if (!seen.insert(*index).second) return Member(key, value).Refuse("is given twice");
  }
  return OkStatus();
}

Status JsonRef::Refuse(absl::string_view why) const {
  return Error(hcclInvalidArgument, "%s: %s", place(), why);
}

StatusOr<JsonRef> ReadJsonFile(const std::string& path, int version, size_t most_bytes) {
  HCCL_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, most_bytes));
  return ParseJson(AsUtf8(std::move(bytes)), path, version, most_bytes / 16);
}

StatusOr<JsonRef> ParseJson(const std::string& text, const std::string& name, int version,
                            size_t most_values) {
  using nlohmann::json;
  JsonChecker checker(most_values);
  if (!json::sax_parse(text, &checker, json::input_format_t::json, /*strict=*/true,
                       /*ignore_comments=*/true)) {
    return Error(hcclInvalidArgument, "%s: %s", name, checker.error());
  }
  JsonRef root(std::make_shared<json>(json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false,
                                                  /*ignore_comments=*/true)),
               name);
  const std::optional<JsonRef> found = root.Find("version");
  if (!found) return root.Refuse(FormatText("it must be an object with \"version\": %d", version));
  if (found->Text() != absl::StrCat(version)) {
    return found->Refuse(
        FormatText("is \"%s\", but this hccl reads version %d", found->Text(), version));
  }
  return root;
}

std::string JsonString(absl::string_view text) {
  return nlohmann::json(std::string(text))
      .dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

}  // namespace hccl
