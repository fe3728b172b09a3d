"""Turns a pool's native counts into the public statistics."""

from asyncnnfw._runtime cimport scheduler

import math

from asyncnnfw._runtime.stats import DeviceStats, Histogram, Stats


cdef histogram(scheduler.Histogram& values):
    bounds = [values.unit * 2**k for k in range(<object>values.buckets.size() - 1)]
    counts = [bucket.count for bucket in values.buckets]
    ranges = [(bucket.least, bucket.most) if bucket.count else None for bucket in values.buckets]
    return Histogram((*bounds, math.inf), tuple(counts), values.total, tuple(ranges))


cdef dict work(scheduler.DeviceStats& device):
    """Returns the fields that the statistics of sessions and of generators have in common."""
    sizes = histogram(device.batch_size)
    return dict(
        completed=device.completed,
        batches=sizes.count,
        mean_batch_size=sizes.mean,
        batch_size=sizes,
        queue_time=histogram(device.queue_time),
        compute_time=histogram(device.compute_time),
    )


cdef dict padded_work(scheduler.DeviceStats& device):
    share = device.padding / max(<double>(device.elements + device.padding), 1)
    return work(device) | dict(padding_share=share)


cdef class Counters:
    """What one pool, or several with the same devices, had done at one moment."""

    def __add__(self, Counters other not None):
        cdef Counters total = Counters.__new__(Counters)
        total.stats = self.stats
        total.stats.add(other.stats)
        return total

    def snapshot(self, setups):
        """Takes each device's DeviceSetup, by name and in the pool's order."""
        cdef scheduler.DeviceStats total
        cdef size_t i
        devices = {}
        for i, (name, setup) in enumerate(setups.items()):
            total.add(self.stats.devices[i])
            wide = self.stats.devices[i].wide_batches
            fields = padded_work(self.stats.devices[i]) | setup._asdict()
            devices[name] = DeviceStats(**fields, wide_batches=wide)
        return Stats(
            **padded_work(total),
            failed=self.stats.failed,
            expired=self.stats.expired,
            cancelled=self.stats.cancelled,
            rejected=self.stats.rejected,
            queued=self.stats.queued,
            devices=devices,
            crashes=self.stats.crashes,
        )
