// libibverbs as a table of functions, filled at run time so that hccl loads where it is missing.
// Tests fill the table with a mock.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "base/status.h"

namespace hccl::verbs {

// The data path and the query of a port are not here, since they are reached through the context.
struct Library {
  decltype(&ibv_fork_init) fork_init;
  ibv_fork_status (*is_fork_initialized)();  // Null before rdma-core 35.
  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  decltype(&ibv_query_pkey) query_pkey;
  decltype(&_ibv_query_gid_ex) query_gid_ex;
  decltype(&ibv_get_async_event) get_async_event;
  decltype(&ibv_ack_async_event) ack_async_event;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  decltype(&ibv_reg_mr_iova2) reg_mr_iova2;  // The one that takes optional flags.
  // Null before rdma-core 34.
  ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, uint64_t offset, size_t, uint64_t iova, int fd, int access);
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_srq) create_srq;
  decltype(&ibv_destroy_srq) destroy_srq;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_wc_status_str) wc_status_str;
  decltype(&ibv_event_type_str) event_type_str;
};

// The system's libibverbs, which stays loaded.
StatusOr<Library> LoadLibrary();

// A verbs object with the function that destroys it.
template <typename T>
struct Destroyer {
  int (*destroy)(T*) = nullptr;
  void operator()(T* object) const { destroy(object); }
};
template <typename T>
using Owned = std::unique_ptr<T, Destroyer<T>>;

// SystemError, with advice on the memlock limit.
Status PinningError(absl::string_view what, int error_number = errno);

// Takes the result of a call that has just made an object, or has set errno.
template <typename T>
StatusOr<Owned<T>> Own(T* object, int (*destroy)(T*), absl::string_view what) {
  if (object == nullptr) return PinningError(what);
  return Owned<T>(object, {destroy});
}

}  // namespace hccl::verbs
