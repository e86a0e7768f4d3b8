#include "engine/far_cache.h"

#include <vector>

namespace warploom {
namespace {

// It follows the port's index in a message. All but kClose are answered.
enum class Ask : uint8_t { kPassedLayers, kCopy, kClose };

class FarPort final : public CachePort {
 public:
  FarPort(Mesh& mesh, int rank, size_t index) : mesh_(mesh), rank_(rank), index_(index) {
    formats_.resize(MessageReader(answer()).next<size_t>());
    for (auto& [name, parts, kv_heads, part_bytes] : formats_) {
      MessageReader(answer()).read(name, parts, kv_heads, part_bytes);
    }
  }

  ~FarPort() override { ask(Ask::kClose); }

  std::vector<PageFormat> formats() const override { return formats_; }

  int64_t passed_layers() override {
    ask(Ask::kPassedLayers);
    return MessageReader(answer()).next<int64_t>();
  }

  void copy(const PageCopy& copy) override {
    const size_t runs = copy.pages.size() * formats_[copy.layer].parts;
    const size_t run_bytes = formats_[copy.layer].run_bytes();
    Message dense;
    if (copy.way == PageCopy::Way::kToCache) {
      dense.resize(runs * run_bytes);
      copy_on_host({dense.data(), run_bytes, copy.host, copy.stride, run_bytes, runs});
    }
    ask(Ask::kCopy, copy.way, copy.layer, copy.pages, dense);
    dense = answer();
    if (copy.way == PageCopy::Way::kToHost) {
      copy_on_host({copy.host, copy.stride, dense.data(), run_bytes, run_bytes, runs});
    }
  }

 private:
  void ask(const auto&... parts) {
    mesh_.send({0, rank_, Channel::kPages}, pack_message(index_, parts...));
  }
  Message answer() { return mesh_.receive({rank_, 0, Channel::kPages}); }

  Mesh& mesh_;
  int rank_;
  size_t index_;
  std::vector<PageFormat> formats_;
};

}  // namespace

CachePorts reach_cache(Mesh& mesh, int rank) {
  CachePorts ports(MessageReader(mesh.receive({rank, 0, Channel::kPages})).next<size_t>());
  for (size_t i = 0; i < ports.size(); ++i) ports[i] = std::make_unique<FarPort>(mesh, rank, i);
  return ports;
}

void serve_cache(Mesh& mesh, int rank, const CachePorts& ports) {
  const Address back{rank, 0, Channel::kPages};
  mesh.send(back, pack_message(ports.size()));
  std::vector<std::vector<PageFormat>> all_formats;
  for (const auto& port : ports) {
    mesh.send(back, pack_message(all_formats.emplace_back(port->formats()).size()));
    for (const auto& [name, parts, kv_heads, part_bytes] : all_formats.back()) {
      mesh.send(back, pack_message(name, parts, kv_heads, part_bytes));
    }
  }
  for (size_t open = ports.size(); open > 0;) {
    MessageReader message(mesh.receive({0, rank, Channel::kPages}));
    const auto index = message.next<size_t>();
    CachePort& port = *ports.at(index);
    const std::vector<PageFormat>& formats = all_formats[index];
    const auto ask = message.next<Ask>();
    if (ask == Ask::kClose) {
      --open;
      continue;
    }
    if (ask == Ask::kPassedLayers) {
      mesh.send(back, pack_message(port.passed_layers()));
      continue;
    }
    PageCopy::Way way{};
    int layer = 0;
    std::vector<PageId> pages;
    Message dense;
    message.read(way, layer, pages, dense);
    const size_t run_bytes = formats[layer].run_bytes();
    dense.resize(pages.size() * formats[layer].parts * run_bytes);
    port.copy({way, layer, pages, dense.data(), run_bytes});
    mesh.send(back, way == PageCopy::Way::kToHost ? std::move(dense) : Message());
  }
}

}  // namespace warploom
