"""How many tokens to draft, from the acceptance so far and the size of the step."""

import math

from framework.planner.plan import SpeculationPlan

MEMORY = 24  # the acceptance is an average over about so many verified draft tokens
LEAST_GAIN = 1.03  # the costs are estimates, so a smaller gain is not worth the risk
PROBE_STEPS = (4, 64)  # while drafts fail, the pause between two tries doubles within this range
PROMISING = 0.3  # a step's acceptance that resets the pause; even a useless draft has some luck


class DraftLength:
    def __init__(self, plan: SpeculationPlan) -> None:
        self._plan = plan
        self._accepted, self._tried = 3.0, 4.0  # hopeful, and soon outweighed
        self._pause, self._idle_steps = PROBE_STEPS[0], 0

    @property
    def acceptance(self) -> float:
        """The chance that a draft token is right if those before it were."""
        return self._accepted / self._tried

    def observe(self, accepted: int, rejections: int) -> None:
        kept = (1 - 1 / MEMORY) ** (accepted + rejections)
        self._accepted = self._accepted * kept + accepted
        self._tried = self._tried * kept + accepted + rejections
        if accepted >= PROMISING * (accepted + rejections):
            self._pause = PROBE_STEPS[0]
        else:
            self._pause = min(2 * self._pause, PROBE_STEPS[1])

    def choose(self, decodes: int, drafting: int) -> int:
        """For each of the `drafting` requests, in a step of `decodes` requests."""
        longest = min(self._plan.tokens, self._plan.step_tokens // drafting)
        if not self._plan.adaptive:
            return longest
        if best := self._best(decodes, drafting, longest, self.acceptance):
            return best
        self._idle_steps += 1
        if self._idle_steps < self._pause:
            return 0
        self._idle_steps = 0
        return min(1, self._best(decodes, drafting, longest, 1.0))  # unless the load rules it out

    def _best(self, decodes: int, drafting: int, longest: int, acceptance: float) -> int:
        best, best_rate, gained = 0, LEAST_GAIN * decodes / self._step_cost(decodes), 0.0
        for length in range(1, longest + 1):
            gained += acceptance**length
            passes = 1 if self._plan.one_pass else length
            cost = self._step_cost(decodes + drafting * length) + passes * self._plan.draft_cost
            if (rate := (decodes + drafting * gained) / cost) > best_rate:
                best, best_rate = length, rate
        return best

    def _step_cost(self, tokens: int) -> float:
        power = int(math.log2(tokens))
        low, high = self._plan.step_costs[power : power + 2]
        return low + (high - low) * (tokens / (1 << power) - 1)
