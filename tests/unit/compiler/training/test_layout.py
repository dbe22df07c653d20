import scopeguard as sg
from scopeguard.compiler.config import ScopeProbeConfig
from scopeguard.compiler.training.scope_probes import should_keep_layout


def test_layout_is_kept_from_min_layout_examples():
    config = ScopeProbeConfig(min_layout_examples=4)
    tickets = [f"Ticket number {number}\nThe printer is broken\nPlease send a technician" for number in range(4)]
    policy = sg.Policy(name="test", description="Office equipment.", allow=tickets[:2], deny=tickets[2:])
    assert should_keep_layout(policy, config)
    assert not should_keep_layout(policy.model_copy(update={"deny": (tickets[2], "one line")}), config)
