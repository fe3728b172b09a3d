#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace asyncnnfw {

// Bucket k counts the values up to `unit` * 2^k, and the last bucket all the rest.
struct Histogram {
  struct Bucket {
    uint64_t count = 0;
    // These make a quantile much closer than the bucket's bounds would.
    double least = std::numeric_limits<double>::infinity(), most = 0;

    void operator+=(const Bucket& other) {
      count += other.count;
      least = std::min(least, other.least);
      most = std::max(most, other.most);
    }
  };

  double unit = 1;
  std::vector<Bucket> buckets;
  double total = 0;

  void add(double value) {
    auto units = static_cast<uint64_t>(std::max(std::ceil(value / unit), 1.0));
    buckets[std::min<size_t>(std::bit_width(units - 1), buckets.size() - 1)] += {1, value, value};
    total += value;
  }

  void operator+=(const Histogram& other) {
    for (size_t k = 0; k < buckets.size(); ++k) buckets[k] += other.buckets[k];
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
  Histogram batch_size{1, std::vector<Histogram::Bucket>(12)};
  Histogram queue_time{1e-6, std::vector<Histogram::Bucket>(27)};
  Histogram compute_time{1e-6, std::vector<Histogram::Bucket>(27)};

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
