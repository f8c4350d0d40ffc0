// Declares flags with CLI11, and parses their values with base/parse.h, so that a value means the
// same here as in a setting. CLI11's own conversions would read 010 as octal, and its sizes take no
// fractions. Whatever is wrong throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace hccl::perf {

class CommandLine {
 public:
  CommandLine(const std::string& program, const char* description, const char* footer);
  ~CommandLine();

  // The arguments that are no flags go to `words`.
  void TakeWords(const char* name, std::vector<std::string>& words, const char* help);
  // Flags that are made from now on stand under this title in the help.
  CommandLine& Section(const char* title);
  // Returns false if it has printed the help.
  bool Parse(int argc, char** argv);

 private:
  friend class Flag;

  std::unique_ptr<CLI::App> app_;
};

class Flag {
 public:
  // `value` names its value in the help. A value in brackets may be left out.
  Flag(CommandLine& line, const char* names, const char* value, const char* initial,
       const char* help);
  // Declares a flag that takes no value.
  Flag(CommandLine& line, const char* names, const char* help);

  bool given() const;
  std::string text() const;

  [[noreturn]] void Refuse(const std::string& why) const;
  template <typename T>
  T Take(StatusOr<T> value) const {
    if (!value.ok()) Refuse(std::string(value.status().message()));
    return *value;
  }
  int Integer(int min, int max) const;
  uint64_t Bytes() const;
  bool Bool() const;
  // Parses a truth value, or a whole number up to `max`.
  int Level(int max) const;
  // Parses a number from 0 to `max`, which `unit` may follow.
  double Number(double max, absl::string_view unit = "") const;
  double Seconds() const;

 private:
  CLI::Option* option_;
};

void RefuseIf(bool wrong, const char* why);

}  // namespace hccl::perf
