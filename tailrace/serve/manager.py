"""Manager: keeps loaded the versions that the config and the file system call for."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from tailrace.registry.errors import Error, FeedError
from tailrace.serve.config import Batching, ModelConfig, read_models
from tailrace.serve.logs import log
from tailrace.serve.reload_tuning import free_memory, loading
from tailrace.serve.servable import Servable
from tailrace.serve.settings import Settings
from tailrace.serve.status import Code, StatusError
from tailrace.serve.versions import State, Version

TICK_SECONDS = 0.05
PATIENCE_SECONDS = 1  # after this, an old version that is still in use may only be held by garbage
ENDED_VERSIONS = 32  # of a model, whose status is remembered


class Target(NamedTuple):
    """What a request asks for. With neither a version nor a label, that is the latest."""

    name: str
    version: int | None = None
    label: str = ""


class Served(NamedTuple):
    """What requests see of a model. It is replaced whole, so they need no lock."""

    servables: Mapping[int, Servable]
    labels: Mapping[str, int]


NOTHING = Served({}, {})


class Manager:
    def __init__(self, settings: Settings, batching: Batching | None) -> None:
        self.settings, self.batching = settings, batching
        self.models = read_models(settings)
        self.ready = False  # every model has had a version. A model that is added later cannot undo that
        self._served: dict[str, Served] = {}
        self._versions: dict[str, dict[int, Version]] = {}
        self._attempts: dict[tuple[str, str], Version] = {}  # to replace one that has the same number
        self._retired: dict[Version, float] = {}  # with the time at which to suspect garbage
        self._complaints: dict[object, str] = {}
        self._updating = threading.Lock()

    # For requests, on any thread

    def find(self, target: Target) -> Servable:
        served = self._served.get(target.name, NOTHING)
        number = self._number(target, served)
        servable = served.servables.get(max(served.servables, default=0) if number is None else number)
        if servable is None:
            wanted = f"Latest({target.name})" if number is None else f"Specific({target.name}, {number})"
            raise StatusError(Code.NOT_FOUND, f"Servable not found for request: {wanted}")
        return servable

    def statuses(self, target: Target) -> list[Version]:
        number = self._number(target, self._served.get(target.name, NOTHING))
        known = self._versions.get(target.name, {}).copy()
        found = [known[key] for key in sorted(known, reverse=True) if number in (None, key)]
        if not found:
            which = "any versions" if number is None else f"version {number}"
            raise StatusError(Code.NOT_FOUND, f"Could not find {which} of model {target.name}")
        return found

    def _number(self, target: Target, served: Served) -> int | None:
        if not target.name:
            raise FeedError("the request names no model")
        if target.label and target.label not in served.labels:
            raise FeedError(f"Unrecognized servable version label: {target.label}")
        return served.labels[target.label] if target.label else target.version

    def failures(self) -> list[Version]:
        """For each model that has versions but cannot serve any, the newest."""
        unserved = [name for name in self.models if not self._served.get(name, NOTHING).servables]
        failed = ([x for x in self._versions.get(name, {}).values() if x.problem] for name in unserved)
        return [max(versions, key=lambda x: x.number) for versions in failed if versions]

    # Loading and unloading

    def watch(self, stopping: threading.Event) -> None:
        """Polls until `stopping` is set."""
        settings, now = self.settings, time.monotonic
        files_every = settings.file_system_poll_wait_seconds or math.inf
        config_every = max(0, settings.model_config_file_poll_wait_seconds) or math.inf
        files_due, config_due = now() + files_every, now() + config_every
        while not stopping.wait(TICK_SECONDS):
            try:
                if settings.model_config_file and now() >= config_due:
                    config_due = now() + config_every
                    self.update(self._reread())
                elif now() >= files_due:
                    files_due = now() + files_every
                    self.update()
                self.close_retired()
            except Exception:  # such as running out of memory. The next poll may fare better
                log.exception("a poll failed")

    def _reread(self) -> dict[str, ModelConfig] | None:
        try:
            models = read_models(self.settings)
        except Error as error:
            self._complain("config", f"the config is left as it was: {error}")
            return None
        self._complain("config", "")
        return models

    def update(self, models: dict[str, ModelConfig] | None = None) -> list[str]:
        """Loads and unloads to suit a new config, or else the old one. Returns what falls short."""
        with self._updating:
            self.models = self.models if models is None else models
            shortfalls = [self._update(name, config) for name, config in self.models.items()]
            for name in self._served.keys() - self.models.keys():
                self._switch(name, {}, {})
                del self._served[name]
            self.ready |= all(served.servables for served in self._served.values())
            return [*filter(None, shortfalls)]

    def _update(self, name: str, config: ModelConfig) -> str:
        known = self._versions.setdefault(name, {})
        served = {number: x for number, x in known.items() if x.servable}
        chosen: dict[int, Version] = {}
        try:
            candidates, shortfall = config.candidates(), ""
        except Error as error:
            candidates, shortfall = [], str(error)
        for number, url in candidates:  # one that fails gives way to the next older
            if len(chosen) != config.newest and (version := self._obtain(name, number, url)).servable:
                chosen[number] = version
        if not chosen:
            empty = f"{config.base_path} holds no folder that is named for a version to serve"
            shortfall, chosen = shortfall or ("none of its versions loads" if candidates else empty), served
        # A label stays where it is until the version that it should move to is there.
        before, labels = self._served.get(name, NOTHING).labels, dict(config.labels)
        for label in [label for label, number in labels.items() if number not in chosen]:
            shortfall = shortfall or f'version {labels[label]}, for the label "{label}", is not available'
            if (old := before.get(label)) != labels[label] and old in served:
                labels[label] = old
                chosen.setdefault(old, served[old])
        self._switch(name, chosen, labels)
        self._complain(("model", name), shortfall := shortfall and f'model "{name}": {shortfall}')
        return shortfall

    def _obtain(self, name: str, number: int, url: str) -> Version:
        """Loads it, unless that has been done or has failed too lately."""
        known = self._versions[name]
        version = self._attempts.get((name, url)) or known.get(number)
        if version and version.url == url and (version.servable or (version.problem and not version.due())):
            return version
        if not (version and version.url == url and version.problem):
            version = Version(name, number, url, self.settings)
        if number in known and known[number].servable:  # the base path has moved, and the old one goes on
            self._attempts[name, url] = version
        else:
            known[number] = version
        predecessors = [*self._served.get(name, NOTHING).servables.values()]
        with loading():
            version.load(self.batching, predecessors)
        if version.problem:
            free_memory()
        return version

    def _switch(self, name: str, chosen: dict[int, Version], labels: dict[str, int]) -> None:
        known = self._versions[name]
        self._served[name] = Served({n: x.servable for n, x in chosen.items() if x.servable}, labels)
        for version in known.values():
            if version.servable and chosen.get(version.number) is not version:
                version.retire()
                self._retired[version] = time.monotonic() + PATIENCE_SECONDS
        for number, version in chosen.items():
            known[number], version.state = version, State.AVAILABLE
            self._attempts.pop((name, version.url), None)
        ended = sorted(number for number, x in known.items() if x.state == State.END and not x.problem)
        for number in ended[:-ENDED_VERSIONS]:
            del known[number]

    def close_retired(self) -> None:
        with self._updating:
            for version, patience in list(self._retired.items()):
                if suspect := time.monotonic() > patience:
                    self._retired[version] = time.monotonic() + PATIENCE_SECONDS
                if version.close_if_idle(suspect):
                    del self._retired[version]
                    free_memory()

    def remove_copies(self) -> None:
        for known in list(self._versions.values()):
            for version in list(known.values()):
                version.remove_copy()

    def _complain(self, subject: object, text: str) -> None:
        """Says it once, and not at every poll."""
        if text and text != self._complaints.get(subject):
            log.warning("%s", text)
        self._complaints[subject] = text
