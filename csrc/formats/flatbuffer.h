// A read-only view of a FlatBuffers file that trusts nothing in it.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include "support/error.h"

namespace asyncnnfw::flatbuffer {

static_assert(std::endian::native == std::endian::little);

[[noreturn]] inline void damaged(const std::string& cause) {
  throw Error(ErrorKind::model, "the model file is truncated or corrupt: " + cause);
}

class File {
 public:
  explicit File(std::span<const std::byte> bytes) : bytes_(bytes), budget_(4 * size() + 65536) {}

  uint64_t size() const { return bytes_.size(); }

  const std::byte* at(uint64_t position, uint64_t length) const {
    if (position > size() || length > size() - position) {
      damaged("it has " + std::to_string(size()) + " bytes, but refers to " +
              std::to_string(length) + " bytes at offset " + std::to_string(position));
    }
    return bytes_.data() + position;
  }

  template <class T>
  T read(uint64_t position) {
    spend(1);
    T value;
    std::memcpy(&value, at(position, sizeof value), sizeof value);
    return value;
  }

  // The position that the offset stored at `position` leads to.
  uint64_t follow(uint64_t position) { return position + read<uint32_t>(position); }

  // Many offsets may lead to one object, so a small file could otherwise take for ever to walk.
  void spend(uint64_t steps) {
    if (steps > budget_) damaged("its tables overlap");
    budget_ -= steps;
  }

 private:
  std::span<const std::byte> bytes_;
  uint64_t budget_;
};

class Table;

template <class T>
class Vector {
 public:
  Vector() = default;
  Vector(File& file, uint64_t position)
      : file_(&file), start_(position + 4), size_(file.read<uint32_t>(position)) {
    file.at(start_, uint64_t{size_} * kStride);
  }

  uint32_t size() const { return size_; }
  bool has(int64_t index) const { return index >= 0 && index < size_; }
  uint64_t position(uint32_t index) const { return start_ + uint64_t{index} * kStride; }

  T operator[](int64_t index) const {
    if (!has(index)) damaged("a list is shorter than its use requires");
    if constexpr (std::is_same_v<T, Table>) {
      return T(*file_, file_->follow(position(index)));
    } else {
      return file_->template read<T>(position(index));
    }
  }

  struct Iterator {
    const Vector* vector;
    uint32_t index;
    T operator*() const { return (*vector)[index]; }
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size_}; }

 private:
  static constexpr size_t kStride = sizeof(std::conditional_t<std::is_same_v<T, Table>, int, T>);
  File* file_ = nullptr;
  uint64_t start_ = 0;
  uint32_t size_ = 0;
};

// Fields go by their number in the schema. An absent field, or any of an absent table, is empty.
class Table {
 public:
  Table() = default;
  Table(File& file, uint64_t position)
      : file_(&file),
        position_(position),
        vtable_(position - file.read<int32_t>(position)),
        vtable_size_(file.read<uint16_t>(vtable_)) {
    file.at(vtable_, vtable_size_);
  }

  // Where the field is stored, or 0.
  uint64_t find(int field) const {
    unsigned slot = 4 + 2 * field;
    uint16_t offset = slot + 2 <= vtable_size_ ? file_->read<uint16_t>(vtable_ + slot) : 0;
    return offset ? position_ + offset : 0;
  }

  template <class T>
  T number(int field) const {
    uint64_t position = find(field);
    return position ? file_->read<T>(position) : T{};
  }

  Table table(int field) const { return child<Table>(field); }

  template <class T>
  Vector<T> vector(int field) const {
    return child<Vector<T>>(field);
  }

  std::string string(int field) const {
    auto text = vector<char>(field);
    if (text.size() == 0) return {};
    file_->spend(text.size());
    return {reinterpret_cast<const char*>(file_->at(text.position(0), text.size())), text.size()};
  }

 private:
  template <class Child>
  Child child(int field) const {
    uint64_t position = find(field);
    return position ? Child(*file_, file_->follow(position)) : Child();
  }

  File* file_ = nullptr;
  uint64_t position_ = 0, vtable_ = 0;
  uint16_t vtable_size_ = 0;
};

}  // namespace asyncnnfw::flatbuffer
