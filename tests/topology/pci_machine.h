// A made-up host with PCI switches, GPUs and NICs, in hwloc's XML.
#pragma once

#include <string>

#include "absl/strings/str_format.h"

namespace hccl::test {

// Package 0 has the NUMA nodes and CPUs 0 and 1, and package 1 has node and CPU 2. Each NIC is
// named for where it is from the GPU on bus 1. The GPU on bus 2 is in package 1, and that on bus 3
// in no known node. `allowed_cpus` is the cgroup's mask.
inline std::string PciMachineXml(int allowed_cpus = 7) {
  const auto sets = [](int mask) {
    return absl::StrFormat(
        R"(cpuset="%1$#x" complete_cpuset="%1$#x" nodeset="%1$#x" complete_nodeset="%1$#x")", mask);
  };
  int next_bus = 0x10;
  const auto pci = [](int bus, const char* kind) {
    return absl::StrFormat(R"(pci_busid="0000:%02x:00.0" pci_type="%s [0000:0000] [0000:0000] 00")",
                           bus, kind);
  };
  const auto name = [](const char* text) {
    return absl::StrFormat(R"(<object type="OSDev" name="%s" osdev_type="3"/>)", text);
  };
  const auto gpu = [&](int bus) {
    return absl::StrFormat(R"(<object type="PCIDev" %s/>)", pci(bus, "0302"));
  };
  const auto nic = [&](const char* text) {
    return absl::StrFormat(R"(<object type="PCIDev" %s>%s</object>)", pci(next_bus++, "0207"),
                           name(text));
  };
  const auto bridge = [](const std::string& attributes, const std::string& below) {
    return absl::StrFormat(R"(<object type="Bridge" %s bridge_pci="0000:[00-ff]">%s</object>)",
                           attributes, below);
  };
  const auto host = [&](const std::string& below) { return bridge(R"(bridge_type="0-1")", below); };
  const auto port = [&](const std::string& below) {
    return bridge(R"(bridge_type="1-1" )" + pci(next_bus++, "0604"), below);
  };
  const auto pci_switch = [&](const std::string& a, const std::string& b) {
    return port(port(a) + port(b));
  };
  const auto node = [&](const char* type, int index, const std::string& below) {
    return absl::StrFormat(
        R"(<object type="%1$s" %2$s><object type="NUMANode" os_index="%3$d" %2$s/>
<object type="PU" os_index="%3$d" %2$s/>%4$s</object>)",
        type, sets(1 << index), index, below);
  };
  const std::string switches = pci_switch(pci_switch(gpu(1), nic("switch")), nic("switches"));
  return absl::StrFormat(
      R"(<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0"><object type="Machine" %s allowed_cpuset="%#x" allowed_nodeset="0x7">
<object type="Package" %s>%s%s</object>%s%s</object></topology>)",
      sets(7), allowed_cpus, sets(3),
      node("Group", 0, host(port(switches) + port(nic("bridge"))) + host(port(nic("node")))),
      node("Group", 1, host(port(nic("package")))),
      node("Package", 2, host(port(gpu(2))) + host(port(nic("beyond")))),
      host(port(gpu(3))) + host(port(nic("nowhere"))) + name("virtual"));
}

}  // namespace hccl::test
