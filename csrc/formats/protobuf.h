// A read-only view of a protocol buffer that trusts nothing in it, and copies nothing.
#pragma once

#include <string_view>
#include <vector>

#include "formats/flatbuffer.h"

namespace asyncnnfw::protobuf {

enum Wire : int { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

struct Field {
  uint64_t number = 0;
  Wire wire = kVarint;
  uint64_t value = 0;           // It is set for a varint,
  std::string_view bytes = {};  // and this is for any other encoding.
  std::string_view whole = {};  // This includes the key and the length.
};

class Message {
 public:
  explicit Message(std::string_view bytes = {}) : bytes_(bytes) {}
  std::string_view text() const { return bytes_; }

  std::vector<Message> children(int field) const {
    std::vector<Message> found;
    scan(field, [](uint64_t) {}, [&](std::string_view bytes) { found.emplace_back(bytes); });
    return found;
  }

  Message child(int field) const {
    auto found = children(field);
    return found.empty() ? Message() : found.back();
  }

  std::vector<int64_t> numbers(int field) const {
    std::vector<int64_t> found;
    auto add = [&](uint64_t number) { found.push_back(number); };
    scan(field, add, [&](std::string_view packed) {
      while (!packed.empty()) add(varint(packed));
    });
    return found;
  }

  // The bytes of a list of floats or doubles, whether or not it is packed.
  std::string fixed(int field) const {
    std::string found;
    scan([&](const Field& each) {
      if (each.number == static_cast<uint64_t>(field)) found += each.bytes;
    });
    return found;
  }

  void scan(auto visit) const {
    for (auto rest = bytes_; !rest.empty();) {
      const char* start = rest.data();
      uint64_t key = varint(rest);
      Field field{key >> 3, static_cast<Wire>(key & 7)};
      if (field.wire == kVarint) {
        field.value = varint(rest);
      } else if (field.wire == kDelimited) {
        field.bytes = take(rest, varint(rest));
      } else if (field.wire == kFixed64 || field.wire == kFixed32) {
        field.bytes = take(rest, field.wire == kFixed64 ? 8 : 4);
      } else {
        flatbuffer::damaged("a field has an unknown encoding");
      }
      field.whole = {start, rest.data()};
      visit(field);
    }
  }

  std::vector<Field> fields() const {
    std::vector<Field> found;
    scan([&](const Field& field) { found.push_back(field); });
    return found;
  }

  int64_t number(int field, int64_t absent = 0) const {
    auto found = numbers(field);
    return found.empty() ? absent : found.back();
  }

 private:
  static std::string_view take(std::string_view& rest, uint64_t size) {
    if (size > rest.size()) flatbuffer::damaged("a field runs past the end of its message");
    auto taken = rest.substr(0, size);
    rest.remove_prefix(size);
    return taken;
  }

  static uint64_t varint(std::string_view& rest) {
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      uint64_t byte = static_cast<uint8_t>(take(rest, 1)[0]);
      number |= (byte & 0x7f) << shift;
      if (byte < 0x80) return number;
    }
    flatbuffer::damaged("a number has no end");
  }

  void scan(uint64_t number, auto on_number, auto on_bytes) const {
    scan([&](const Field& field) {
      if (field.number != number) return;
      if (field.wire == kVarint) on_number(field.value);
      if (field.wire == kDelimited) on_bytes(field.bytes);
    });
  }

  std::string_view bytes_;
};

}  // namespace asyncnnfw::protobuf
