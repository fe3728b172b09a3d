#pragma once

#include <list>
#include <map>

#include "generation/cache.h"
#include "support/buffer.h"

namespace asyncnnfw::generation {

// Copies of the cache for the ways that recent streams began, as a tree of blocks. The blocks that
// were used longest ago make room for new ones.
class Prefixes {
 public:
  static constexpr int64_t kBlock = 16;  // Tokens.
  // A block is found only in the scope that it was remembered in.
  using Scope = std::pair<std::string_view, uint64_t>;

  Prefixes(Cache& cache, size_t most_bytes);
  Prefixes(const Prefixes&) = delete;

  // `tokens` begins with those that the slot holds. With no memory, it keeps fewer.
  void remember(int slot, Scope scope, std::span<const int32_t> tokens) noexcept;
  // Fills the slot with as many more of `tokens` as are known.
  void recall(int slot, Scope scope, std::span<const int32_t> tokens);
  size_t bytes() const { return blocks_.size() * block_bytes_; }

 private:
  struct Block;
  using Blocks = std::list<Block>;
  using Key = std::tuple<std::string, uint64_t, std::array<int32_t, kBlock>>;
  using Children = std::map<Key, Blocks::iterator>;
  struct Block {
    Key key;
    Children* siblings;
    Children children = {};
    Buffer data = {};
  };
  static Key key_at(Scope scope, std::span<const int32_t> tokens, int64_t position);

  Cache& cache_;
  const size_t block_bytes_, most_blocks_;
  Children first_blocks_;
  // The latest used comes first, and each comes before its children. So the last has none.
  Blocks blocks_;
};

}  // namespace asyncnnfw::generation
