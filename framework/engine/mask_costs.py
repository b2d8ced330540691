"""The step loop waits for its masks, so the calls whose grammars hold it up must end."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from framework.protocol import MaskBudget


def usual_mask_seconds(vocabulary: int) -> float:
    """Time to visit every token. It is not counted, so a batch of ordinary grammars never fails."""
    return max(0.002, 50e-9 * vocabulary)


@dataclass(eq=False)
class Account:
    """One call's limit on mask time, which its sequences share."""

    costs: "MaskCosts"
    limit_seconds: float
    overdrawn: bool = False


class MaskCosts:
    def __init__(self) -> None:
        self._accounts: WeakValueDictionary[int, Account] = WeakValueDictionary()
        self._spent: defaultdict[Account, float] = defaultdict(float)  # in this step
        self._lock = threading.Lock()

    def account(self, budget: MaskBudget) -> Account:
        return self._accounts.setdefault(budget.call, Account(self, budget.seconds))

    def next_step(self) -> None:
        self._spent.clear()

    def charge(self, account: Account, seconds: float) -> None:
        """The limit is on all calls together, or many slow ones could add up to any delay."""
        if seconds <= 0:
            return
        with self._lock:
            self._spent[account] += seconds
            if sum(self._spent.values()) > account.limit_seconds:
                slowest = max(self._spent, key=self._spent.__getitem__)
                slowest.overdrawn = True
                del self._spent[slowest]
