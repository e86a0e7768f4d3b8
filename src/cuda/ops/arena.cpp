#include "cuda/ops/arena.h"

#include <fmt/format.h>

#include <bit>

#include "cuda/gpu.h"
#include "cuda/ops/operations.h"

namespace warploom::cuda::ops {
namespace {

constexpr size_t kLedgerOffset = inbox_bytes(kMaxPeers);
constexpr size_t kHeadBytes = round_up<size_t>(kLedgerOffset + sizeof(Ledger), 1024);
constexpr double kMostBytes = 0x1p52;  // Also bounds an address, which a double then holds exactly.
constexpr uint32_t kPatience = 140;    // Ten minutes, as one process may be far behind another.

// On the host, as a tensor of int64.
struct Ticket {
  CUdeviceptr address;  // Past the head.
  CUipcMemHandle handle;
};

Ticket& ticket_of(Call& call) {
  call.set_size("words", sizeof(Ticket) / sizeof(int64_t));
  return *static_cast<Ticket*>(call.tensor("ticket", {Element::kInt64}, {"words"}).data);
}

void use_gpu(const Call& call) { Gpu::use(call.integer("gpu", 0, kMaxRows)); }

CUdeviceptr head_of(const Call& call, std::string_view name) {
  return static_cast<CUdeviceptr>(call.number(name, kHeadBytes, kMostBytes)) - kHeadBytes;
}

}  // namespace

Arena::Arena(Call& call) : call_(call) {
  links_.size = call.integer("ranks", 1, kMaxPeers);
  links_.index = call.integer("rank", 0, links_.size - 1);
  links_.patience = kPatience;
  for (int member = 0; member < links_.size; ++member) {
    links_.inboxes[member] = std::bit_cast<char*>(head_of(call, fmt::format("arena{}", member)));
  }
}

Link Arena::link() const {
  return {ranks(), rank(), reinterpret_cast<Ledger*>(links_.inboxes[rank()] + kLedgerOffset)};
}

void open_arena(Call& call) {
  call.integer("ranks", 1, kMaxPeers);
  const size_t bytes = kHeadBytes + static_cast<size_t>(call.number("num_bytes", 1, kMostBytes));
  Ticket& ticket = ticket_of(call);
  use_gpu(call);
  CUdeviceptr head = 0;
  const CUresult result = driver().cuMemAlloc(&head, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw InputError("the GPU has no room for {} bytes; lower num_bytes", bytes);
  }
  check(result);
  DeviceMemory memory(std::bit_cast<std::byte*>(head));
  Stream stream;
  stream.clear(memory.get(), kHeadBytes);
  stream.synchronize();
  check(driver().cuIpcGetMemHandle(&ticket.handle, head));
  ticket.address = address_of(memory.release()) + kHeadBytes;
}

// Rewrites the address of another process's ticket.
void map_arena(Call& call) {
  Ticket& ticket = ticket_of(call);
  use_gpu(call);
  CUdeviceptr head = 0;
  if (driver().cuIpcOpenMemHandle(&head, ticket.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) !=
      CUDA_SUCCESS) {
    throw InputError(
        "another rank's memory cannot be mapped; the ranks must be processes of one host, whose "
        "GPUs reach each other (see `nvidia-smi topo -p2p r`)");
  }
  ticket.address = head + kHeadBytes;
}

void unmap_arena(Call& call) {
  use_gpu(call);
  check(driver().cuIpcCloseMemHandle(head_of(call, "address")));
}

void close_arena(Call& call) {
  use_gpu(call);
  check(driver().cuMemFree(head_of(call, "address")));
}

// `memory` is the arena, and only says on which GPU.
void meet(Call& call) { Arena(call).meet(); }
void await_meeting(Call& call) { Arena(call).await(); }

}  // namespace warploom::cuda::ops
