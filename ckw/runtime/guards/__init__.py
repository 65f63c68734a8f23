"""What a Python function reads as it is traced, and the proof that a later call would read the same.

`syntax` finds its source, and `rewrite` makes a twin of it that reports to an `Observer`. That class is built up in
`reads`, which turns reports into checks, `objects`, `items`, `operators`, `statements`, `containers`, `control`
and `calls`. A fused function's twin comes from `outline`, which hands its loops and branches to the observer too.
`models` and `constructors` stand in for builtins and classes, and `purity` has the allow-lists.
"""

from ckw.runtime.guards.calls import Observer, observed, observer, unobserved
from ckw.runtime.guards.purity import observes

__all__ = ["Observer", "observed", "observer", "observes", "unobserved"]
