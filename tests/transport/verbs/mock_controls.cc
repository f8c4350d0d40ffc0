// What a test does to the mock: it installs devices, reads their counters, and cuts and mends them.
#include <arpa/inet.h>

#include "transport/verbs/mock_state.h"

namespace hccl::verbs::mock {

ibv_gid ParseGid(const std::string& address) {
  ibv_gid gid{};
  HCCL_CHECK(inet_pton(AF_INET6, address.c_str(), gid.raw) == 1);
  return gid;
}

DeviceSpec RoceDevice(std::string name, int host) {
  const std::string local = absl::StrFormat("fe80::%x", host);
  const std::string routed = absl::StrFormat("::ffff:192.0.2.%d", host);
  const PortSpec port{.gids = {{0, {local, IBV_GID_TYPE_ROCE_V1}},
                               {1, {local}},
                               {3 + host, {routed, IBV_GID_TYPE_ROCE_V1}},
                               {4 + host, {routed}}}};
  return {.name = std::move(name), .ports = {port}};
}

DeviceSpec InfinibandDevice(std::string name, int host) {
  const PortSpec port{.link_layer = IBV_LINK_LAYER_INFINIBAND,
                      .lid = static_cast<uint16_t>(host),
                      .gids = {{0, {absl::StrFormat("fe80::%x", host), IBV_GID_TYPE_IB}}}};
  return {.name = std::move(name), .ports = {port}};
}

DeviceSpec LikeMlx5(DeviceSpec device) {
  device.max_inline = 512;
  device.has_peer_memory = true;
  device.has_implicit_odp = true;
  return device;
}

DeviceSpec LikeBnxtRe(DeviceSpec device) {
  device.max_inline = 96;
  device.chains_empty_requests = false;
  device.hides_flushed_receives = true;
  return device;
}

DeviceSpec LikeIrdma(DeviceSpec device) {
  device.max_inline = 101;
  device.max_receive_queue = 0;
  device.provider_has_srq = false;
  return device;
}

void Install(std::vector<DeviceSpec> devices) {
  HCCL_CHECK(OpenDevices() == 0);
  const auto lock = Lock();
  Fabric& fabric = TheFabric();
  fabric.devices.clear();
  fabric.gpu_memory.clear();
  fabric.delayed_writes.clear();
  fabric.fork_safe = fabric.held = fabric.at_once = false;
  fabric.corrupt = nullptr;
  for (DeviceSpec& spec : devices) {
    Device& device = fabric.devices.emplace_back();
    spec.name.copy(device.name, sizeof device.name - 1);
    spec.sysfs_folder.copy(device.ibdev_path, sizeof device.ibdev_path - 1);
    device.transport_type = spec.transport;
    device.spec = std::move(spec);
  }
}

int OpenDevices() {
  const auto lock = Lock();
  return static_cast<int>(TheFabric().contexts.size());
}

void AddGpuMemory(std::span<std::byte> addresses, int file) {
  const auto lock = Lock();
  TheFabric().gpu_memory.push_back({addresses, file});
}

const Counters& CountersOf(int device) {
  return std::next(TheFabric().devices.begin(), device)->counters;
}

ibv_qp_attr LastAttributesOf(int device) {
  const auto lock = Lock();
  return std::next(TheFabric().devices.begin(), device)->last_attributes;
}

void Raise(int device, ibv_event_type event) {
  const auto lock = Lock();
  ibv_async_event raised{.event_type = event};
  if (event == IBV_EVENT_PORT_ERR || event == IBV_EVENT_PORT_ACTIVE) raised.element.port_num = 1;
  for (Context* context : TheFabric().contexts) {
    if (&context->owner().counters == &CountersOf(device)) Raise(*context, raised);
  }
}

void Cut(int device, bool down) {
  {
    const auto lock = Lock();
    Device& which = *std::next(TheFabric().devices.begin(), device);
    which.cut = true;
    if (!down) return;
    which.spec.ports[0].state = IBV_PORT_DOWN;
  }
  Raise(device, IBV_EVENT_PORT_ERR);
}

void CutAtFlush(int device) {
  const auto lock = Lock();
  std::next(TheFabric().devices.begin(), device)->cut_at_flush = true;
}

void Mend(int device) {
  {
    const auto lock = Lock();
    Device& which = *std::next(TheFabric().devices.begin(), device);
    PortSpec& port = which.spec.ports[0];
    which.cut = false;
    if (std::exchange(port.state, IBV_PORT_ACTIVE) == IBV_PORT_ACTIVE) return;
    for (auto& [index, gid] : std::exchange(port.gids, {})) {
      port.gids[(index + 2) % kGidTableSize] = gid;
    }
    which.moved_gids = true;
  }
  Raise(device, IBV_EVENT_PORT_ACTIVE);
}

}  // namespace hccl::verbs::mock
