#include "generation/prefixes.h"

namespace asyncnnfw::generation {

Prefixes::Prefixes(Cache& cache, size_t most_bytes)
    : cache_(cache),
      block_bytes_(kBlock * cache.grid.token_bytes()),
      most_blocks_(most_bytes / block_bytes_) {}

Prefixes::Key Prefixes::key_at(Scope scope, std::span<const int32_t> tokens, int64_t position) {
  Key key{std::string(position == 0 ? scope.first : ""), scope.second, {}};
  std::ranges::copy(tokens.subspan(position, kBlock), std::get<2>(key).begin());
  return key;
}

void Prefixes::remember(int slot, Scope scope, std::span<const int32_t> tokens) noexcept try {
  int64_t depth = std::min<size_t>(cache_.held(slot) / kBlock, most_blocks_);
  Children* children = &first_blocks_;
  Blocks::iterator parent;
  for (int64_t position = 0; position < depth * kBlock; position += kBlock) {
    Key key = key_at(scope, tokens, position);
    auto place = [&] { return position == 0 ? blocks_.begin() : std::next(parent); };
    auto found = children->find(key);
    if (found == children->end()) {
      Blocks fresh;
      Block& block = fresh.emplace_back(Block{key, children});
      // The blocks of this walk are at the front, and too few to reach the back.
      if (blocks_.size() == most_blocks_) {
        block.data = std::move(blocks_.back().data);
        blocks_.back().siblings->erase(blocks_.back().key);
        blocks_.pop_back();
      }
      cache_.grid.save({cache_.row(slot), position}, kBlock, block.data.reserve(block_bytes_));
      found = children->emplace(key, fresh.begin()).first;
      blocks_.splice(place(), fresh);
    } else {
      blocks_.splice(place(), blocks_, found->second);
    }
    parent = found->second;
    children = &parent->children;
  }
} catch (const std::bad_alloc&) {
}

void Prefixes::recall(int slot, Scope scope, std::span<const int32_t> tokens) {
  const Children* children = &first_blocks_;
  for (int64_t end = kBlock; end <= std::ssize(tokens); end += kBlock) {
    auto found = children->find(key_at(scope, tokens, end - kBlock));
    if (found == children->end()) return;
    if (end > cache_.held(slot)) {
      cache_.grid.restore({cache_.row(slot), end - kBlock}, kBlock, found->second->data.data());
      cache_.set_held(slot, end);
    }
    children = &found->second->children;
  }
}

}  // namespace asyncnnfw::generation
