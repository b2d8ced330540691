from framework.engine.mask_costs import MaskCosts
from framework.protocol import MaskBudget


def test_the_slowest_call_of_a_slow_step_fails_and_no_other():
    costs = MaskCosts()
    cheap, slow = (costs.account(MaskBudget(call, 0.1)) for call in range(2))
    for _ in range(5):  # steps do not add up
        costs.next_step()
        costs.charge(slow, 0.04)
        costs.charge(costs.account(MaskBudget(1, 0.1)), 0.04)  # its second sequence
    assert not slow.overdrawn
    costs.charge(cheap, 0.03)
    assert slow.overdrawn and not cheap.overdrawn
