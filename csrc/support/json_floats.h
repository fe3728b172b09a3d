// Writes floats as JSON, so that a client which reads doubles gets them exactly.
//
// Libraries search for a double's shortest digits, which took a quarter of the event loop's time
// for a small request. Any 17 correct digits name a double, and those take one multiplication.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace asyncnnfw::json_floats {

// The room that `count` values need. The longest is "-0.0000", 17 digits and a comma, and the
// last may scribble past its end.
constexpr size_t room(size_t count) { return 25 * (count + 1); }

constexpr int kLowest = -45, kHighest = 38;  // The powers of ten of a float's first digit.
constexpr size_t kBlock = 32;
constexpr uint64_t kZeros = 0x3030303030303030;

struct Decade {
  double end;
  // A value of this decade, times `scale` and over 2**`shift`, has 17 digits before the point.
  uint64_t scale;
  int shift;
};

inline const auto kDecades = [] {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  std::array<Decade, kHighest - kLowest + 1> decades;
  for (int power = kLowest, twos; power <= kHighest; ++power) {
    long double scale = std::ldexp(std::frexp(std::pow(10.0L, 16 - power), &twos), 64);
    decades[power - kLowest] = {std::pow(10.0, power + 1), static_cast<uint64_t>(scale), 64 - twos};
  }
  return decades;
}();

// Each step is a loop of its own over a few values, so that the processor overlaps them.
class Block {
 public:
  // Returns false if the value is not finite.
  bool round(size_t i, double value) {
    uint64_t bits = std::bit_cast<uint64_t>(value), digits = 0;
    int twos = static_cast<int>(bits >> 52 & 0x7FF) - 1023, tens = 0;
    if (twos == 1024) return false;
    if (value != 0) {
      tens = twos * 78913 >> 18;  // Times log10(2).
      tens += std::abs(value) >= kDecades[tens - kLowest].end;
      const Decade& decade = kDecades[tens - kLowest];
      unsigned __int128 fraction = bits << 11 | uint64_t{1} << 63;
      digits = fraction * decade.scale >> 64;
      digits = ((digits >> (decade.shift - twos - 2)) + 1) >> 1;
    }
    digits_[i] = digits;
    heads_[i] = {.negative = std::signbit(value), .tens = static_cast<int8_t>(tens)};
    return true;
  }

  void spell() {
    for (size_t i = 0; i < kBlock; ++i) {
      uint32_t upper = digits_[i] / 100'000'000, lower = digits_[i] % 100'000'000;
      heads_[i].first = '0' + upper / 100'000'000;
      eights_[2 * i] = upper % 100'000'000;
      eights_[2 * i + 1] = lower;
    }
    halve<10'000>(eights_, fours_);
    halve<100>(fours_, twos_);
    for (size_t i = 0; i < twos_.size(); ++i) {
      uint16_t tens = twos_[i] / 10;
      text_[i] = 0x3030 + tens + ((twos_[i] - 10 * tens) << 8);
    }
  }

  char* write(size_t i, char* out) const {
    auto [negative, tens, first] = heads_[i];
    const char* rest = reinterpret_cast<const char*>(&text_[8 * i]);
    uint64_t middle, last;
    std::memcpy(&middle, rest, 8);
    std::memcpy(&last, rest + 8, 8);
    int count = last != kZeros ? 17 - zeros_at_end(last) : 9 - zeros_at_end(middle);
    *out = '-';
    out += negative;
    if (tens < 0 && tens >= -5) {
      std::memcpy(out, "0.000000", 8);
      out += 1 - tens;
      *out = first;
      std::memcpy(out + 1, rest, 16);
      return out + count;
    }
    bool has_exponent = tens < 0 || tens >= 16;
    int whole = has_exponent ? 1 : tens + 1;
    *out = first;
    std::memcpy(out + 1, rest, 16);
    std::memcpy(out + whole + 1, rest + whole - 1, 16);
    out[whole] = '.';
    out += 1 + std::max(count, whole + 1);
    if (!has_exponent) return out;
    *out++ = 'e';
    *out++ = tens < 0 ? '-' : '+';
    *out++ = '0' + std::abs(tens) / 10;
    *out++ = '0' + std::abs(tens) % 10;
    return out;
  }

 private:
  struct Head {
    bool negative;
    int8_t tens;
    char first;
  };

  template <unsigned kDivisor>
  static void halve(const auto& wholes, auto& halves) {
    for (size_t i = 0; i < wholes.size(); ++i) {
      halves[2 * i] = wholes[i] / kDivisor;
      halves[2 * i + 1] = wholes[i] % kDivisor;
    }
  }

  static int zeros_at_end(uint64_t text) { return std::countl_zero(text ^ kZeros) / 8; }

  std::array<Head, kBlock> heads_;
  std::array<uint64_t, kBlock> digits_{};
  // The 16 digits after the first, in ever smaller groups, and then as little-endian characters.
  std::array<uint32_t, 2 * kBlock> eights_;
  std::array<uint16_t, 4 * kBlock> fours_;
  std::array<uint16_t, 8 * kBlock> twos_;
  std::array<uint16_t, 8 * (kBlock + 1)> text_{};  // `write` reads a little past a value's own.
};

// Writes each value and a comma after it. Returns the end, or null if one is not finite.
inline char* write(const float* values, size_t count, char* out) {
  Block block;
  for (size_t start = 0; start < count; start += kBlock) {
    size_t size = std::min(kBlock, count - start);
    for (size_t i = 0; i < size; ++i) {
      if (!block.round(i, values[start + i])) return nullptr;
    }
    block.spell();
    for (size_t i = 0; i < size; ++i) {
      out = block.write(i, out);
      *out++ = ',';
    }
  }
  return out;
}

}  // namespace asyncnnfw::json_floats
