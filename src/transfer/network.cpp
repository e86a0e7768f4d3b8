// Everything is an active message. A piece goes by rendezvous, so its sender waits until the
// receiver has a buffer for it. UCX's callbacks only take notes, which `progress` then acts on.
#include "transfer/network.h"

#include <netinet/in.h>
#include <poll.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "transfer/ucx.h"

namespace warploom {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kLinkBuffers = Network::kBuffers / 4;
constexpr unsigned kHandler = 0;

// A message on its way in or out, or a link that is being closed.
struct Parcel {
  LinkId link = 0;
  bool is_incoming = false;
  WireHeader header;
  Message body;                // Unless it is a piece,
  std::span<std::byte> piece;  // which lies in a buffer.
  void* offer = nullptr;       // UCX's, of a piece that still waits for that buffer,
  size_t offered_bytes = 0;
  ucs_status_ptr_t request = nullptr;  // As UCX returned it: null if it was done at once.
  Clock::time_point start = Clock::now();
};

}  // namespace

class Network::State {
 public:
  State(std::span<std::byte> staging, Duration timeout)
      : timeout_(timeout), buffer_bytes_(staging.size() / kBuffers) {
    for (int i = 0; i < kBuffers; ++i) free_buffers_.push_back(&staging[i * buffer_bytes_]);

    ucp_config_t* config = nullptr;
    ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &config));
    ucx_.ucp_config_modify(config, "CM_REUSEADDR", "y");  // For a server that restarts.
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
    ucp_context_h context = nullptr;
    const ucs_status_t status =
        ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &features, config, &context);
    ucx_.ucp_config_release(config);
    ucx_.check(status);
    context_ = {context, ucx_.ucp_cleanup};

    const ucp_worker_params_t threads{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    ucx_.check(ucx_.ucp_worker_create(context, &threads, &worker));
    worker_ = {worker, ucx_.ucp_worker_destroy};
    ucx_.check(ucx_.ucp_worker_get_efd(worker, &events_));
    const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                       UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                       UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                         .id = kHandler,
                                         .cb = note_message,
                                         .arg = this};
    ucx_.check(ucx_.ucp_worker_set_am_recv_handler(worker, &handler));
  }

  ~State() {
    listener_.reset();
    while (!links_.empty()) close(links_.begin()->first, "");
    for (const auto end = Clock::now() + std::chrono::seconds(1);
         !parcels_.empty() && Clock::now() < end;) {
      ucx_.ucp_worker_progress(worker_.get());
      move_parcels(nullptr);
    }
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  int listen(const HostAndPort& place) {
    const SocketAddress address = SocketAddress::of(place);
    const auto note = [](ucp_conn_request_h request, void* self) {
      static_cast<State*>(self)->callers_.push_back(request);
    };
    const ucp_listener_params_t params{
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = for_ucx(address),
        .conn_handler = {note, this}};
    ucp_listener_h listener = nullptr;
    if (const ucs_status_t status = ucx_.ucp_listener_create(worker_.get(), &params, &listener)) {
      throw InputError("UCX cannot listen on {}: {}; choose another --kv-port", place.text(),
                       ucx_.ucs_status_string(status));
    }
    listener_ = {listener, ucx_.ucp_listener_destroy};
    ucp_listener_attr_t bound{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucx_.check(ucx_.ucp_listener_query(listener, &bound));
    return ntohs(reinterpret_cast<const sockaddr_in&>(bound.sockaddr).sin_port);  // Or IPv6's.
  }

  LinkId connect(const SocketAddress& address) {
    return open({.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                 .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                 .sockaddr = for_ucx(address)});
  }

  // UCX then ends the link's requests with an error, which frees their buffers.
  void close(LinkId id, const std::string& reason) {
    const auto link = links_.extract(id);
    if (!link) return;
    const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                    .flags = UCP_EP_CLOSE_FLAG_FORCE};
    parcels_.push_back({.request = ucx_.ucp_ep_close_nbx(link.mapped().endpoint, &force)});
    closed_.emplace_back(id, reason);
  }

  void send(LinkId link, const WireHeader& header, Message body) {
    if (!links_.contains(link)) return;
    Parcel& parcel = parcels_.emplace_back(link, false, header, std::move(body));
    post(parcel, parcel.body, UCP_AM_SEND_FLAG_EAGER);
  }

  bool send_piece(LinkId link, const WireHeader& header, size_t bytes,
                  const std::function<void(std::byte*)>& fill) {
    if (!links_.contains(link)) return true;
    if (!has_buffer(link)) return false;
    fill(free_buffers_.back());
    Parcel& parcel = parcels_.emplace_back(link, false, header);
    take_buffer(parcel, bytes);
    post(parcel, parcel.piece, UCP_AM_SEND_FLAG_RNDV);
    return true;
  }

  bool progress(Listener& listener) {
    bool moved = ucx_.ucp_worker_progress(worker_.get()) > 0;
    for (ucp_conn_request_h caller : std::exchange(callers_, {})) {
      listener.on_accept(
          open({.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller}));
    }
    moved = move_parcels(&listener) || moved;
    for (const auto& [link, status] : std::exchange(failed_, {})) {
      close(link, ucx_.ucs_status_string(status));
    }
    for (const auto& [link, reason] : std::exchange(closed_, {})) {
      listener.on_close(link, reason);
      moved = true;
    }
    return moved;
  }

  void sleep(Duration longest) {
    if (!closed_.empty() || ucx_.ucp_worker_arm(worker_.get()) != UCS_OK) return;
    const auto seconds = std::chrono::floor<std::chrono::seconds>(longest);
    const timespec time{seconds.count(), std::chrono::nanoseconds(longest - seconds).count()};
    pollfd events{.fd = events_, .events = POLLIN};
    ppoll(&events, 1, &time, nullptr);
  }

  void wake() { ucx_.ucp_worker_signal(worker_.get()); }

 private:
  struct Link {
    ucp_ep_h endpoint = nullptr;
    int buffers = 0;
  };

  static ucs_sock_addr_t for_ucx(const SocketAddress& address) {
    return {reinterpret_cast<const sockaddr*>(&address.storage), address.bytes};
  }

  LinkId link_of(ucp_ep_h endpoint) const {
    const auto found =
        std::ranges::find(links_, endpoint, [](const auto& link) { return link.second.endpoint; });
    return found == links_.end() ? 0 : found->first;
  }

  LinkId open(ucp_ep_params_t params) {
    const auto note = [](void* self, ucp_ep_h endpoint, ucs_status_t status) {
      auto& state = *static_cast<State*>(self);
      state.failed_.emplace_back(state.link_of(endpoint), status);
    };
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {note, this};
    const LinkId link = ++last_link_;
    ucp_ep_h endpoint = nullptr;
    if (const ucs_status_t status = ucx_.ucp_ep_create(worker_.get(), &params, &endpoint)) {
      closed_.emplace_back(link, ucx_.ucs_status_string(status));
    } else {
      links_[link] = {endpoint};
    }
    return link;
  }

  static ucs_status_t note_message(void* self, const void* header, size_t header_bytes, void* data,
                                   size_t bytes, const ucp_am_recv_param_t* from) {
    auto& state = *static_cast<State*>(self);
    const bool has_sender = (from->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
    const LinkId link = has_sender ? state.link_of(from->reply_ep) : 0;
    if (link == 0 || header_bytes != sizeof(WireHeader)) return UCS_OK;
    Parcel& parcel = state.parcels_.emplace_back(link, true);
    std::memcpy(&parcel.header, header, header_bytes);
    if ((from->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      parcel.body.assign(static_cast<std::byte*>(data), static_cast<std::byte*>(data) + bytes);
      return UCS_OK;
    }
    parcel.offer = data;
    parcel.offered_bytes = bytes;
    return UCS_INPROGRESS;
  }

  void post(Parcel& parcel, std::span<const std::byte> body, uint32_t protocol) {
    const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_AM_SEND_FLAG_REPLY | protocol};
    parcel.request = ucx_.ucp_am_send_nbx(links_.at(parcel.link).endpoint, kHandler, &parcel.header,
                                          sizeof(WireHeader), body.data(), body.size(), &params);
  }

  bool has_buffer(LinkId link) const {
    return !free_buffers_.empty() && links_.at(link).buffers < kLinkBuffers;
  }

  void take_buffer(Parcel& parcel, size_t bytes) {
    parcel.piece = {free_buffers_.back(), bytes};
    free_buffers_.pop_back();
    ++links_.at(parcel.link).buffers;
  }

  // UCS_INPROGRESS until UCX has done with it.
  ucs_status_t advance(Parcel& parcel) {
    if (parcel.offer != nullptr) {
      if (parcel.offered_bytes > buffer_bytes_ || !links_.contains(parcel.link)) {
        ucx_.ucp_am_data_release(worker_.get(), parcel.offer);
        return UCS_ERR_MESSAGE_TRUNCATED;
      }
      if (!has_buffer(parcel.link)) return UCS_INPROGRESS;
      take_buffer(parcel, parcel.offered_bytes);
      const ucp_request_param_t plain{};
      parcel.request =
          ucx_.ucp_am_recv_data_nbx(worker_.get(), std::exchange(parcel.offer, nullptr),
                                    parcel.piece.data(), parcel.piece.size(), &plain);
    }
    if (!UCS_PTR_IS_PTR(parcel.request)) return UCS_PTR_STATUS(parcel.request);
    const ucs_status_t status = ucx_.ucp_request_check_status(parcel.request);
    if (status != UCS_INPROGRESS) ucx_.ucp_request_free(parcel.request);
    return status;
  }

  bool move_parcels(Listener* listener) {
    bool moved = false;
    const Clock::time_point overdue = Clock::now() - timeout_;
    for (auto parcel = parcels_.begin(); parcel != parcels_.end();) {
      const ucs_status_t status = advance(*parcel);
      if (status == UCS_INPROGRESS) {
        if (parcel->start < overdue) close(parcel->link, "a message timed out");
        ++parcel;
        continue;
      }
      if (status != UCS_OK) close(parcel->link, ucx_.ucs_status_string(status));
      if (parcel->is_incoming && links_.contains(parcel->link)) deliver(*parcel, *listener);
      if (parcel->piece.data() != nullptr) {
        free_buffers_.push_back(parcel->piece.data());
        if (links_.contains(parcel->link)) --links_.at(parcel->link).buffers;
      }
      parcel = parcels_.erase(parcel);
      moved = true;
    }
    return moved;
  }

  void deliver(Parcel& parcel, Listener& listener) {
    try {
      listener.on_message(parcel.link, parcel.header,
                          parcel.piece.empty() ? parcel.body : parcel.piece);
    } catch (const Error& error) {
      close(parcel.link, error.what());
    }
  }

  template <typename T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  const Ucx ucx_;
  Duration timeout_;
  size_t buffer_bytes_;
  std::vector<std::byte*> free_buffers_;
  std::map<LinkId, Link> links_;
  LinkId last_link_ = 0;
  std::list<Parcel> parcels_;  // UCX points into them.
  std::vector<ucp_conn_request_h> callers_;
  std::vector<std::pair<LinkId, ucs_status_t>> failed_;
  std::vector<std::pair<LinkId, std::string>> closed_;  // The listener has yet to hear of them.

  // Last, as their callbacks use the rest.
  Owned<ucp_context> context_{nullptr, nullptr};
  Owned<ucp_worker> worker_{nullptr, nullptr};
  Owned<ucp_listener> listener_{nullptr, nullptr};
  int events_ = -1;
};

Network::Network(std::span<std::byte> staging, Duration timeout)
    : state_(std::make_unique<State>(staging, timeout)) {}

Network::~Network() = default;

int Network::listen(const HostAndPort& place) { return state_->listen(place); }

LinkId Network::connect(const SocketAddress& address) { return state_->connect(address); }

void Network::close(LinkId link, const std::string& reason) { state_->close(link, reason); }

void Network::send(LinkId link, const WireHeader& header, Message body) {
  state_->send(link, header, std::move(body));
}

bool Network::send_piece(LinkId link, const WireHeader& header, size_t bytes,
                         const std::function<void(std::byte*)>& fill) {
  return state_->send_piece(link, header, bytes, fill);
}

bool Network::progress(Listener& listener) { return state_->progress(listener); }

void Network::sleep(Duration longest) { state_->sleep(longest); }

void Network::wake() { state_->wake(); }

}  // namespace warploom
