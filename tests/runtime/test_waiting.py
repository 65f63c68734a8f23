"""The waiter settles on the quicker way to wait, on a clock that the test moves."""

import pytest

from ckw.runtime.device import waiting


class Event:
    """It ends when the waiter first gives way or sleeps, and either takes the time given."""

    def __init__(self, clock, costs):
        self.clock, self.costs, self.command_execution_status, self.way = clock, costs, 1, None

    def end(self, way):
        if self.way is None:
            self.way, self.command_execution_status = way, 0
            self.clock[0] += self.costs[way]

    def wait(self):
        self.end("sleep")


@pytest.mark.parametrize("order", [("yield", "sleep"), ("sleep", "yield")])
def test_it_follows_the_quicker_way(order, monkeypatch):
    clock, events, waiter = [0.0], [], waiting.Waiter()
    monkeypatch.setattr(waiting, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(waiting.os, "sched_yield", lambda: events[-1].end("yield"))
    for quicker in order:
        costs = {"yield": 4e-3, "sleep": 9e-5} | {quicker: 4e-5}
        for _ in range(3000):
            events.append(Event(clock, costs))
            waiter.wait(events[-1], clock[0])
        assert sum(costs[each.way] for each in events[-1000:]) < 1000 * costs[quicker] * 1.15
