"""Sends each item down several branches, and gathers what comes of it."""

from collections.abc import Sequence
from typing import Any

from asyncnnfw._streaming.buffers import Buffer, Failure
from asyncnnfw._streaming.copies import snapshot
from asyncnnfw._streaming.flow import next_entry
from asyncnnfw._streaming.slots import Origin, Slot, Slots
from asyncnnfw._streaming.tasks import Task


class Fork:
    """One item on its way through the branches.

    A stage may make none or many values of one, so this counts those that are still on the way.
    The first number of a value's path is its branch.

    With `errors_end`, an error does not wait for the other branches, which the end will cancel.
    """

    def __init__(self, slot: Slot, names: Sequence[str], errors_end: bool) -> None:
        self._slot, self._names, self._errors_end = slot, names, errors_end
        self._left = len(names)
        self._values: dict[tuple[int, ...], object] = {}
        self._lists: set[int] = set()

    def fan_out(self, origin: Origin) -> None:
        self._lists.add(origin.path[0])

    def gather(self, origin: Origin, value: object) -> None:
        if self._errors_end and type(value) is Failure:
            self._slot.fail(value)  # Its count stays open, so the item gives nothing more.
            return
        self._values[origin.path] = value
        self.count(-1)

    def count(self, change: int) -> None:
        self._left += change
        if self._left:
            return
        result: dict[str, Any] = {name: [] for name in self._names}
        for path in sorted(self._values):
            if type(value := self._values[path]) is Failure:
                self._slot.fail(value)
                break
            if path[0] in self._lists:
                result[self._names[path[0]]].append(value)
            else:
                result[self._names[path[0]]] = value
        else:
            self._slot.give(result)
        self._values.clear()
        self._slot.finish()


async def split(
    upstream: Buffer,
    slots: Slots,
    heads: dict[str, tuple[Buffer, bool]],
    errors_end: bool,
    task: Task,
) -> None:
    """`heads` has each branch's first buffer, and whether its stages could write to the item."""
    names = list(heads)
    while entry := await next_entry(upstream, slots, task):
        slot = slots.begin(entry[0])
        try:
            item = slot.unpack(entry[1])
            items = [
                snapshot(item, outputs=True) if writes else item for _, writes in heads.values()
            ]
        except Exception as error:
            slot.fail(error)
            slot.finish()
            continue
        origin, fork = slot.origin, Fork(slot, names, errors_end)
        for number, (head, _) in enumerate(heads.values()):
            head.admit(Origin(origin.position, origin.carried, fork, (number,)), items[number])
        for head, _ in heads.values():
            while head.full():
                await task.pause(head.room)
    for head, _ in heads.values():
        head.writer_left()


async def join(tail: Buffer, task: Task) -> None:
    while not tail.ended():
        while entry := tail.take():
            entry[0].fork.gather(*entry)
        if not tail.ended():
            await task.pause(tail.ready)
