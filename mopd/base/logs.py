"""Logging. Each event is one line of JSON on standard error."""

import json
import logging
import re
import sys
from collections import deque
from typing import Any

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from mopd.base.secrecy import guard_output, redact_line

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


def log_as_json(service: str) -> None:
    """Writes this process's events, other libraries' logs and Python's warnings as JSON lines."""
    guard_output()

    def add_service(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        return {"service": service, **event}

    processors: list[Processor] = [
        add_service,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]

    def serialise(event: EventDict, **options: Any) -> str:
        return redact_line(json.dumps(event, **options))

    render = structlog.processors.JSONRenderer(serialise)
    structlog.configure(processors=[*processors, render], logger_factory=structlog.WriteLoggerFactory(sys.stderr))
    set_level("info")
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=processors,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, render],
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)


def set_level(level: str) -> None:
    """Takes the config's `log_level`. Other libraries log only their warnings at any level."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())))


def silence_events() -> None:
    """Turns off JSON events. The command line prints plain sentences instead."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


def update_of(sample_id: str) -> int | None:
    """A training sample's id is `<incarnation>-<update>-<slot>-<member>`."""
    return int(match[1]) if (match := re.fullmatch(r"[0-9]+-([0-9]{1,18})-[0-9]+-[0-9]+", sample_id)) else None


def sample_fields(sample_id: str, domain: str) -> dict[str, object]:
    """The fields of every log event about a sample."""
    return {"update": update_of(sample_id), "domain": domain, "sample": sample_id}


class SampleLog:
    """Logs an event for each sample at `debug`. At `info`, it logs the totals so far, once for each update."""

    def __init__(self, event: str) -> None:
        self._event, self._samples, self._tokens = event, 0, 0
        self._reported: deque[list[str]] = deque(maxlen=64)  # The samples of several updates come mixed.

    def add(self, sample_id: str, domain: str, tokens: int, **details: object) -> None:
        self._samples, self._tokens = self._samples + 1, self._tokens + tokens
        fields = sample_fields(sample_id, domain)
        log.debug(self._event, **fields, tokens=tokens, **details)
        if fields["update"] and (batch := sample_id.split("-")[:2]) not in self._reported:
            self._reported.appendleft(batch)
            log.info("progress", update=fields["update"], **{self._event: self._samples}, tokens=self._tokens)
