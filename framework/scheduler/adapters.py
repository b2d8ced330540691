"""Which LoRA adapter each of the device's slots holds."""

from collections import Counter

from framework.scheduler.step import NO_SLOT


class AdapterSlots:
    """Adapter 0 is the base model, which needs none."""

    def __init__(self, slots: int) -> None:
        self._slot_of: dict[int, int] = {}  # by adapter
        self._users: Counter[int] = Counter()  # by slot
        self._idle = dict.fromkeys(range(slots), 0)  # their adapters, least recently used first

    @property
    def in_use(self) -> int:
        return self._users.total()

    def has_room_for(self, adapter: int) -> bool:
        return not adapter or adapter in self._slot_of or bool(self._idle)

    def take(self, adapter: int) -> int:
        if not adapter:
            return NO_SLOT
        slot = self._slot_of.get(adapter)
        if slot is None:
            slot, former = next(iter(self._idle.items()))
            self._slot_of.pop(former, None)
            self._slot_of[adapter] = slot
        self._idle.pop(slot, None)
        self._users[slot] += 1
        return slot

    def give_back(self, adapter: int) -> None:
        if adapter:
            slot = self._slot_of[adapter]
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = adapter
