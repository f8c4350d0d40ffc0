// Ranks first gather how many entries each has, and then exchange the entries. The exchange uses a
// tag of its own, so it needs no place among the collectives that were submitted meanwhile.
#include "sparse.h"

#include <c10/util/hash.h>

#include "error.h"
#include "types.h"

namespace hccl::pytorch {
namespace {

class SparseSum {
 public:
  SparseSum(const at::Tensor& tensor, int rank, int ranks,
            std::shared_ptr<std::atomic<uint64_t>> started)
      : tensor_(tensor), rank_(rank), started_(std::move(started)), headers_(ranks) {
    const BelowAutograd guard;
    const at::Tensor mine = tensor.coalesce();
    own_indices_ = mine._indices().t().contiguous();
    own_values_ = mine._values().contiguous();
    const size_t form =
        c10::get_hash(mine.sizes().vec(), mine.sparse_dim(), static_cast<int>(mine.scalar_type()));
    headers_[rank] = {mine._nnz(), static_cast<int64_t>(form)};
  }

  hcclResult_t GatherHeaders(hcclComm_t comm, hcclStream_t stream) {
    tag_ = kFirstSparseTag + static_cast<int>((*started_)++ % kSparseTags);
    return hcclAllGather(&headers_[rank_], headers_.data(), sizeof(Header) / sizeof(int64_t),
                         hcclInt64, comm, stream);
  }

  hcclResult_t Exchange(hcclComm_t comm, hcclStream_t stream) {
    const BelowAutograd guard;
    std::vector<int64_t> entries;
    for (const Header& header : headers_) {
      HCCL_REQUIRE(header.form == headers_[rank_].form, "the sparse tensor of rank ",
                   entries.size(), " differs in shape or type from that of rank ", rank_,
                   ", which is ", tensor_.sizes(), " of ", tensor_.scalar_type());
      entries.push_back(header.entries);
    }
    const std::vector<at::Tensor> indices = MakeRoom(indices_, own_indices_, entries);
    const std::vector<at::Tensor> values = MakeRoom(values_, own_values_, entries);
    return Together([&] {
      for (int peer = 0; peer < std::ssize(headers_); ++peer) {
        if (peer == rank_) continue;
        Swap(own_indices_, indices[peer], peer, comm, stream);
        Swap(own_values_, values[peer], peer, comm, stream);
      }
    });
  }

  // All ranks hold the entries in the same order, and so get the same bits.
  void Add() {
    const BelowAutograd guard;
    tensor_.copy_(at::_sparse_coo_tensor_unsafe(indices_.t().contiguous(), values_, tensor_.sizes(),
                                                tensor_.options())
                      .coalesce());
  }

 private:
  struct Header {
    int64_t entries;
    int64_t form;  // A hash of the shape and type.
  };

  // Makes `all` hold every rank's rows, with this rank's filled in, and returns each rank's part.
  std::vector<at::Tensor> MakeRoom(at::Tensor& all, const at::Tensor& own,
                                   const std::vector<int64_t>& entries) const {
    std::vector<int64_t> shape = own.sizes().vec();
    shape[0] = c10::sum_integers(entries);
    all = at::empty(shape, own.options());
    std::vector<at::Tensor> parts = all.split_with_sizes(entries);
    parts[rank_].copy_(own);
    return parts;
  }

  void Swap(const at::Tensor& own, const at::Tensor& theirs, int peer, hcclComm_t comm,
            hcclStream_t stream) const {
    const Element element(own);
    hcclSendTagged(own.data_ptr(), element.Count(own.numel()), element.type, peer, tag_, comm,
                   stream);
    hcclRecvTagged(theirs.data_ptr(), element.Count(theirs.numel()), element.type, peer, tag_,
                   nullptr, comm, stream);
  }

  const at::Tensor tensor_;
  const int rank_;
  const std::shared_ptr<std::atomic<uint64_t>> started_;
  int tag_ = 0;
  std::vector<Header> headers_;
  // Each has a row for an entry.
  at::Tensor own_indices_, own_values_, indices_, values_;
};

}  // namespace

Operation SparseAllReduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int rank, int ranks,
                          std::shared_ptr<std::atomic<uint64_t>> started) {
  HCCL_REQUIRE(tensor.is_cpu(), "sparse tensors must be on the CPU, not on ", tensor.device());
  HCCL_REQUIRE(op.op_ == c10d::ReduceOp::SUM, "sparse tensors can only be summed");
  const auto sum = std::make_shared<SparseSum>(tensor, rank, ranks, std::move(started));
  Operation operation(c10d::OpType::_ALLREDUCE_SPARSE, "hccl:sparse_all_reduce", {tensor});
  operation.rounds = {std::bind_front(&SparseSum::GatherHeaders, sum),
                      std::bind_front(&SparseSum::Exchange, sum)};
  operation.conclude = std::bind_front(&SparseSum::Add, sum);
  operation.results = {tensor};
  return operation;
}

}  // namespace hccl::pytorch
