// What a build for Windows links in place of the transfer, as UCX does not exist there.
#include "base/error.h"
#include "transfer/transfer.h"

namespace warploom {
namespace {

[[noreturn]] void refuse() {
  throw InputError("--role needs UCX, which exists only on Linux; leave it out");
}

}  // namespace

struct Transfer::State {};

// NOLINTBEGIN(performance-unnecessary-value-param,readability-convert-member-functions-to-static)
Transfer::Transfer(const TransferOptions& /*options*/, Lender /*lender*/) { refuse(); }

Transfer::~Transfer() = default;

const std::string& Transfer::name() const { refuse(); }

const HostAndPort& Transfer::place() const { refuse(); }

Borrower Transfer::borrower_for(const Request& /*request*/, std::string /*giver*/) const {
  refuse();
}

TransferStats Transfer::stats() const { refuse(); }
// NOLINTEND(performance-unnecessary-value-param,readability-convert-member-functions-to-static)

}  // namespace warploom
