#include "transport/verbs/library.h"

#include "base/shared_library.h"
#include "transport/memlock.h"

namespace hccl::verbs {

StatusOr<Library> LoadLibrary() {
  StatusOr<SharedLibrary> file = SharedLibrary::Open("libibverbs.so.1");
  if (!file.ok()) {
    return WithContext(file.status(), "cannot load libibverbs (install ibverbs-providers)");
  }
  Library library{};
  file->Find(library.is_fork_initialized, "ibv_is_fork_initialized");
  file->Find(library.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  file->Need(library.fork_init, "ibv_fork_init");
  file->Need(library.get_device_list, "ibv_get_device_list");
  file->Need(library.free_device_list, "ibv_free_device_list");
  file->Need(library.open_device, "ibv_open_device");
  file->Need(library.close_device, "ibv_close_device");
  file->Need(library.query_device, "ibv_query_device");
  file->Need(library.query_pkey, "ibv_query_pkey");
  file->Need(library.query_gid_ex, "_ibv_query_gid_ex");
  file->Need(library.get_async_event, "ibv_get_async_event");
  file->Need(library.ack_async_event, "ibv_ack_async_event");
  file->Need(library.alloc_pd, "ibv_alloc_pd");
  file->Need(library.dealloc_pd, "ibv_dealloc_pd");
  file->Need(library.reg_mr_iova2, "ibv_reg_mr_iova2");
  file->Need(library.dereg_mr, "ibv_dereg_mr");
  file->Need(library.create_comp_channel, "ibv_create_comp_channel");
  file->Need(library.destroy_comp_channel, "ibv_destroy_comp_channel");
  file->Need(library.create_cq, "ibv_create_cq");
  file->Need(library.destroy_cq, "ibv_destroy_cq");
  file->Need(library.get_cq_event, "ibv_get_cq_event");
  file->Need(library.ack_cq_events, "ibv_ack_cq_events");
  file->Need(library.create_srq, "ibv_create_srq");
  file->Need(library.destroy_srq, "ibv_destroy_srq");
  file->Need(library.create_qp, "ibv_create_qp");
  file->Need(library.modify_qp, "ibv_modify_qp");
  file->Need(library.destroy_qp, "ibv_destroy_qp");
  file->Need(library.wc_status_str, "ibv_wc_status_str");
  file->Need(library.event_type_str, "ibv_event_type_str");
  if (file->missing() != nullptr) {
    return Error(hcclSystemError, "libibverbs lacks %s: hccl needs rdma-core 32 or later",
                 file->missing());
  }
  return library;
}

Status PinningError(absl::string_view what, int error_number) {
  return WithMemlockAdvice(SystemError(what, error_number), error_number);
}

}  // namespace hccl::verbs
