#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace asyncnnfw {

// Bucket k counts the values up to `unit` * 2^k, and the last bucket all the rest.
struct Histogram {
  double unit = 1;
  std::vector<uint64_t> counts;
  double total = 0;

  void add(double value) {
    auto units = static_cast<uint64_t>(std::max(std::ceil(value / unit), 1.0));
    ++counts[std::min<size_t>(std::bit_width(units - 1), counts.size() - 1)];
    total += value;
  }

  void operator+=(const Histogram& other) {
    for (size_t k = 0; k < counts.size(); ++k) counts[k] += other.counts[k];
    total += other.total;
  }
};

// One call of an engine.
struct RunRecord {
  int64_t rows = 0, elements = 0;  // The callers' own.
  int64_t padding = 0;             // Elements of padding and filler.
  double seconds = 0;
};

struct DeviceStats {
  uint64_t completed = 0, elements = 0, padding = 0, wide_batches = 0;
  Histogram batch_size{1, std::vector<uint64_t>(12)};
  Histogram queue_time{1e-6, std::vector<uint64_t>(27)};
  Histogram compute_time{1e-6, std::vector<uint64_t>(27)};

  void add(const RunRecord& run) {
    elements += run.elements;
    padding += run.padding;
    batch_size.add(run.rows);
    compute_time.add(run.seconds);
  }

  void add(const DeviceStats& other) {
    completed += other.completed;
    elements += other.elements;
    padding += other.padding;
    wide_batches += other.wide_batches;
    batch_size += other.batch_size;
    queue_time += other.queue_time;
    compute_time += other.compute_time;
  }
};

struct Stats {
  uint64_t failed = 0, expired = 0, cancelled = 0, rejected = 0, queued = 0, crashes = 0;
  std::vector<DeviceStats> devices;

  // `other` is of a pool with the same devices.
  void add(const Stats& other) {
    failed += other.failed;
    expired += other.expired;
    cancelled += other.cancelled;
    rejected += other.rejected;
    queued += other.queued;
    crashes += other.crashes;
    for (size_t i = 0; i < devices.size(); ++i) devices[i].add(other.devices[i]);
  }
};

}  // namespace asyncnnfw
