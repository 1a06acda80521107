"""From a block and the shapes of its feeds to a plan: specialize, schedule, emit, and lay out the arena.

docs/architecture.md follows a graph through them. Importing this registers the rewrites and the moves.
"""

from tailrace.executor.planner import moves, rewrites  # noqa: F401
