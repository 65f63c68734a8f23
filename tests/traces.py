"""Counts a function's traces from outside, since a body that counted them would have to be traced on every call."""


def count_traces(function):
    """A list that grows by one for each trace of a kernel or a fused function."""
    traces, trace = [], function._trace

    def counted(*args):
        traces.append(None)
        return trace(*args)

    function._trace = counted
    return traces
