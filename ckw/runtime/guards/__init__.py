"""What a Python function reads as it is traced, and the proof that a later call would read the same.

`syntax` finds its source, `rewrite` makes a twin of it that reports to an `Observer`, and `reads` turns the reports
into checks. `purity` has the allow-lists.
"""

from ckw.runtime.guards.calls import Observer, observed, observer, unobserved
from ckw.runtime.guards.purity import observes

__all__ = ["Observer", "observed", "observer", "observes", "unobserved"]
