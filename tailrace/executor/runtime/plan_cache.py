"""PlanCache: the plans of one function, found by a request's key and their guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from tailrace.executor.environment import Environment
from tailrace.executor.feeds import shape_like
from tailrace.executor.runtime.plan import Binding, Plan
from tailrace.executor.runtime.plan_key import PlanKey, plan_key
from tailrace.registry import Array, Error, Shape

PLAN_CACHE_SIZE = 256
BINDING_CACHE_SIZE = 1024  # exact shapes. One that is not there costs some microseconds

Compile = Callable[[PlanKey, list[int], Sequence[Array], "float | None"], Plan]


class PlanCache:
    def __init__(self, env: Environment, declared: Sequence[Shape], compile: Compile) -> None:
        self.env, self._declared, self._compile = env, declared, compile
        self.bindings: dict[Any, Binding] = {}  # by each feed's shape, dtype and strides, and then values
        self._plans: dict[PlanKey, tuple[Plan, ...]] = {}
        self._fed: frozenset[int] = frozenset()  # the feeds whose values some plan takes for symbols
        with env.lock:
            env.plan_caches.add(self)

    @property
    def last_used(self) -> int:
        return max([plan.last_used for plans in self._plans.values() for plan in plans], default=0)

    def clear(self) -> None:
        self._plans = {}
        self.bindings.clear()

    def find(self, feeds: Sequence[Array], deadline: float | None) -> Binding:
        exact = self._exact(feeds, fed := self._fed)
        if binding := self.bindings.get(exact):
            return binding
        binding, plans = self._bind(feeds, deadline)
        with self.env.lock:
            if self._plans is plans and self._fed is fed:
                if len(self.bindings) >= BINDING_CACHE_SIZE:
                    self.bindings.clear()
                self.bindings[exact] = binding
        return binding

    def prepare(self, feeds: Sequence[Array]) -> None:
        self._bind(feeds, None)

    def _bind(self, feeds: Sequence[Array], deadline: float | None) -> tuple[Binding, Any]:
        """With the plans among which it was found."""
        key, values = plan_key(feeds, self._declared, self.env.device.bucket)
        while not (binding := self._match(plans := self._plans, key, feeds, values)):
            with self.env.alone_with((self, key), deadline):
                if self._plans is plans:  # or else another thread may have made it
                    self._add(key, values, feeds, deadline)
        return binding, plans

    def _exact(self, feeds: Sequence[Array], fed: frozenset[int]) -> tuple[Any, ...]:
        layouts = tuple([(x.shape, x.dtype, x.strides) for x in feeds])
        if not fed:
            return layouts
        return *layouts, *[(i, self.env.on_host(feeds[i]).tobytes()) for i in fed if shape_like(feeds[i])]

    @staticmethod
    def _match(plans: Any, key: PlanKey, feeds: Sequence[Array], values: list[int]) -> Binding | None:
        for plan in plans.get(key, ()):
            if binding := plan.bind(feeds, values):
                return binding
        return None

    def _add(self, key: PlanKey, values: list[int], feeds: Sequence[Array], deadline: Any) -> None:
        env = self.env
        if env.closed:
            raise Error("the session is closed")
        plan = self._compile(key, values, feeds, deadline)
        assert plan.bind(feeds, values), "a plan's guards must hold for the request that it was made for"
        with env.lock:
            if plan.generation != env.generation:
                return
            # Readers take no lock, so the dict is replaced and never changed.
            plans = self._plans | {key: (*self._plans.get(key, ()), plan)}
            if len(everyone := [x for some in self._plans.values() for x in some]) >= PLAN_CACHE_SIZE:
                oldest = min(everyone, key=attrgetter("last_used"))
                plans = {other: left for other, some in plans.items() if (left := _without(some, oldest))}
                self.bindings.clear()
            self._fed, self._plans = self._fed if plan.fed <= self._fed else self._fed | plan.fed, plans


def _without(plans: tuple[Plan, ...], dropped: Plan) -> tuple[Plan, ...]:
    return tuple([plan for plan in plans if plan is not dropped])
