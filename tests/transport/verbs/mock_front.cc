// Stands in for libibverbs.so.1, so that libhccl finds the mock. A test loads it by its path, and
// sets the table. Each function is looked up there when dlsym is asked for it.
#include "transport/verbs/library.h"

#pragma GCC visibility push(default)
extern "C" {

const hccl::verbs::Library* verbs_mock_table = nullptr;

using Function = void (*)();
#define FORWARD(field, symbol)                                                               \
  Function Resolve_##field() { return reinterpret_cast<Function>(verbs_mock_table->field); } \
  void Forward_##field() __asm__(symbol) __attribute__((ifunc("Resolve_" #field)));

FORWARD(is_fork_initialized, "ibv_is_fork_initialized")
FORWARD(reg_dmabuf_mr, "ibv_reg_dmabuf_mr")
FORWARD(fork_init, "ibv_fork_init")
FORWARD(get_device_list, "ibv_get_device_list")
FORWARD(free_device_list, "ibv_free_device_list")
FORWARD(open_device, "ibv_open_device")
FORWARD(close_device, "ibv_close_device")
FORWARD(query_device, "ibv_query_device")
FORWARD(query_pkey, "ibv_query_pkey")
FORWARD(query_gid_ex, "_ibv_query_gid_ex")
FORWARD(get_async_event, "ibv_get_async_event")
FORWARD(ack_async_event, "ibv_ack_async_event")
FORWARD(alloc_pd, "ibv_alloc_pd")
FORWARD(dealloc_pd, "ibv_dealloc_pd")
FORWARD(reg_mr_iova2, "ibv_reg_mr_iova2")
FORWARD(dereg_mr, "ibv_dereg_mr")
FORWARD(create_comp_channel, "ibv_create_comp_channel")
FORWARD(destroy_comp_channel, "ibv_destroy_comp_channel")
FORWARD(create_cq, "ibv_create_cq")
FORWARD(destroy_cq, "ibv_destroy_cq")
FORWARD(get_cq_event, "ibv_get_cq_event")
FORWARD(ack_cq_events, "ibv_ack_cq_events")
FORWARD(create_srq, "ibv_create_srq")
FORWARD(destroy_srq, "ibv_destroy_srq")
FORWARD(create_qp, "ibv_create_qp")
FORWARD(modify_qp, "ibv_modify_qp")
FORWARD(destroy_qp, "ibv_destroy_qp")
FORWARD(wc_status_str, "ibv_wc_status_str")
FORWARD(event_type_str, "ibv_event_type_str")
}
#pragma GCC visibility pop
