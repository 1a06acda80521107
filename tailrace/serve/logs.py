"""The server's log: one line for each record, as text or as JSON."""

from __future__ import annotations

import json
import logging

from tailrace.registry.summary import printable
from tailrace.serve.settings import Settings

log = logging.getLogger(__package__)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable("; ".join(line.strip() for line in super().format(record).splitlines()))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        about = {"time": record.created, "level": record.levelname, "process": record.process}
        return json.dumps({**about, "message": super().format(record)})


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    line = "%(asctime)s %(levelname)s [%(process)d] %(message)s"
    handler.setFormatter(_Json() if settings.json_log else _OneLine(line))
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)
