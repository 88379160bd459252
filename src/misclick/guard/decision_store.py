"""Decision ids and the alarm's state, in an SQLite file that survives a kill and that processes can share."""

import hashlib
import logging
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import msgspec

from misclick.errors import InputError
from misclick.gate.decision import Decision, format_feedback
from misclick.gate.policy import Gate
from misclick.guard.alarm import DriftDetector
from misclick.utils.files import validate_output_file
from misclick.utils.forking import ForkAware
from misclick.utils.permissions import ensure_private_file, restrict_to_owner

MAX_STORED_DECISIONS = 200_000
"""An outcome can be reported for this many of the latest decisions."""
_APPLICATION_ID = int.from_bytes(b"msck")
_SCHEMA_SCRIPT = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS alarms (name INTEGER PRIMARY KEY, state BLOB);
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER, time REAL, alarm INTEGER, executed INTEGER, logged INTEGER, correct INTEGER
);
"""
"""Ids and alarm names are stored as hashes. A format-1 file has a further column, which is unused."""
# An index would slow every insert, and the newest rows are scanned first.
_LATEST_ROW_QUERY = "SELECT rowid FROM decisions WHERE id = ? ORDER BY rowid DESC LIMIT 1"
_creation_lock = threading.Lock()

logger = logging.getLogger(__name__)


class UnknownDecisionError(InputError):
    """An outcome was reported for an id that is not among the stored decisions."""


class DecisionRow(NamedTuple):
    decision: Decision
    is_enforced: bool = True
    is_logged: bool = False
    is_proposed: bool = False


@dataclass(frozen=True)
class AlarmStatus:
    """The monitoring state of one risk level.

    Attributes:
        stale: Whether reported outcomes contradict the certificate.
        reason: Why the certificate is stale.
        screens: The number of judged decisions.
        outcomes: The number of executed clicks with a reported outcome.
        misses: How many of those missed.
        evidence: From 0 to 1, at which the certificate becomes stale.
        drift_suspected: Whether `p_error` is distributed differently than in calibration.
    """

    stale: bool = False
    reason: str | None = None
    screens: int = 0
    outcomes: int = 0
    misses: int = 0
    evidence: float = 0.0
    drift_suspected: bool = False


class DecisionStore(ForkAware):
    """Thread-safe. Without a `path`, the database is in memory."""

    def __init__(self, path: Path | None, defer_when_stale: bool = True) -> None:
        self._path, self._defer_when_stale = path and path.absolute(), defer_when_stale
        self._lock, self._alarm_name, self._is_certified = threading.Lock(), 0, False
        self._connection: sqlite3.Connection | None = None
        self._initial_state: bytes | None = None
        try:
            with _creation_lock:
                if path:
                    _prepare_state_file(path)
                self._get_connection().executescript(_SCHEMA_SCRIPT)
        except (sqlite3.Error, OSError) as error:
            remedy = "Set `state` to a file in a writable directory."
            raise InputError(f"the alarm's state cannot be written ({error})", remedy, file=path) from None
        self.register_for_fork()

    def select_alarm(self, gate: Gate, risk: float | None) -> None:
        """Monitor the level of `gate` for `risk` from now on. Each level of each gate has its own state."""
        level, proposal_level = gate.level(risk), gate.level(risk, proposed=True)
        assert level and proposal_level
        is_certified = (level.certified or proposal_level.certified) and not gate.is_starter
        detector = DriftDetector.from_reference(
            level.risk if is_certified else 1.0, level.reference, proposal_level.reference
        )
        with self._lock:
            self._alarm_name = _hash_name(f"{gate.fingerprint} {level.risk}")
            self._initial_state, self._is_certified = msgspec.json.encode(detector), is_certified

    def add_decisions(self, rows: Sequence[DecisionRow]) -> list[Decision]:
        """Store the decisions, and return them with each click deferred if the certificate is stale."""
        if not rows:
            # Without an insert, last_insert_rowid() is that of another table, and must not prune this one.
            return []
        decisions, values = [], []
        with self._open_transaction() as (connection, detector):
            for decision, is_enforced, is_logged, is_proposed in rows:
                if detector and self._is_certified:
                    detector.observe_decision(decision.p_error, random.random(), is_proposed)
                is_judged_click = decision.execute and decision.cause != "shadow"
                if detector and detector.stale_reason:
                    decision = replace(decision, certified=False)
                    if self._defer_when_stale and is_judged_click:
                        reason = f"the certificate is stale: {detector.stale_reason}"
                        decision = defer_decision(decision, "stale", reason)
                decisions.append(decision)
                is_executed = is_enforced and decision.execute
                values.append(
                    (_hash_name(decision.id), time.time(), self._alarm_name, is_executed, is_logged)
                )
            connection.executemany(
                "INSERT INTO decisions (id, time, alarm, executed, logged) VALUES (?, ?, ?, ?, ?)", values
            )
            connection.execute(
                "DELETE FROM decisions WHERE rowid <= last_insert_rowid() - ?", [MAX_STORED_DECISIONS]
            )
        return decisions

    def mark_not_executed(self, decision_id: str) -> None:
        """Exclude a click that was stopped after its decision from the outcome test."""
        with self._lock:
            self._get_connection().execute(
                f"UPDATE decisions SET executed = 0 WHERE rowid = ({_LATEST_ROW_QUERY})",
                [_hash_name(decision_id)],
            )

    def record_outcome(self, decision_id: str, correct: bool, log_outcome: Callable[[], None]) -> None:
        """Store an outcome. The alarm takes the first for an id; `log_outcome` also gets corrections."""
        with self._open_transaction() as (connection, detector):
            row = connection.execute(
                "SELECT rowid, alarm = ? AND executed, logged, correct FROM decisions "
                f"WHERE rowid = ({_LATEST_ROW_QUERY})",
                [self._alarm_name, _hash_name(decision_id)],
            ).fetchone()
            if row is None:
                remedy = f"Pass the id of one of the last {MAX_STORED_DECISIONS:,} decisions."
                raise UnknownDecisionError(f"no decision has the id {decision_id!r:.60}", remedy, field="id")
            row_id, is_monitored, is_logged, previous_outcome = row
            if detector and is_monitored and previous_outcome is None:
                detector.observe_outcome(not correct)
            connection.execute("UPDATE decisions SET correct = ? WHERE rowid = ?", [correct, row_id])
            if is_logged and previous_outcome != correct:
                log_outcome()

    def get_status(self) -> AlarmStatus:
        with self._lock:
            detector = self._read_detector()
        if detector is None:
            return AlarmStatus()
        return AlarmStatus(
            stale=bool(detector.stale_reason),
            reason=detector.stale_reason,
            screens=detector.decisions.observation_count,
            outcomes=detector.outcomes.observation_count,
            misses=detector.miss_count,
            evidence=round(detector.outcomes.evidence_level, 3),
            drift_suspected=detector.drift_suspected,
        )

    def reset_alarm(self) -> None:
        with self._lock:
            self._get_connection().execute("DELETE FROM alarms WHERE name = ?", [self._alarm_name])

    def probe_write(self) -> None:
        """Commit a write that changes nothing, or raise `sqlite3.Error`."""
        with self._lock:
            self._get_connection().execute(f"PRAGMA application_id = {_APPLICATION_ID}")

    def close(self) -> None:
        with self._lock:
            self._close_connection()

    def prepare_fork(self) -> None:
        """Close the file, since an SQLite connection must not cross a fork. Each process reopens it."""
        self._lock.acquire()
        if self._path:
            self._close_connection()

    def resume_parent(self) -> None:
        self._lock.release()

    def reset_child(self) -> None:
        self._lock.release()

    def _get_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = sqlite3.connect(
                self._path or ":memory:", isolation_level=None, check_same_thread=False
            )
            self._connection.execute("PRAGMA synchronous = NORMAL")
        return self._connection

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _open_transaction(self) -> Iterator[tuple[sqlite3.Connection, DriftDetector | None]]:
        with self._lock, self._get_connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            detector = self._read_detector()
            was_stale, had_drift = (detector.stale_reason, detector.drift_suspected) if detector else (0, 0)
            yield connection, detector
            if detector is None:
                return
            connection.execute(
                "REPLACE INTO alarms VALUES (?, ?)", [self._alarm_name, msgspec.json.encode(detector)]
            )
        if detector.stale_reason and not was_stale:
            logger.warning(
                "The certificate is stale: %s. Refit the gate, or reset its alarm.", detector.stale_reason
            )
        if detector.drift_suspected and not had_drift:
            logger.warning(
                "Drift suspected: p_error is distributed differently than in calibration. Clicks continue. "
                "To measure the miss rate, report outcomes or label the log's audits with `misclick label`."
            )

    def _read_detector(self) -> DriftDetector | None:
        if self._initial_state is None:
            return None
        query = "SELECT state FROM alarms WHERE name = ?"
        row = self._get_connection().execute(query, [self._alarm_name]).fetchone()
        return msgspec.json.decode(row[0] if row else self._initial_state, type=DriftDetector)


def defer_decision(decision: Decision, cause: str, reason: str) -> Decision:
    """Return `decision` as a deferral that keeps its click and score."""
    feedback = format_feedback(cause, reason, decision.original_click, decision.click)
    return replace(decision, action="defer", cause=cause, reason=reason, feedback=feedback)


def get_state_path(gate: str | PathLike[str]) -> Path:
    return Path(f"{Path(gate)}.state")


def alarm_status(
    gate: str | PathLike[str], *, state: str | PathLike[str] | None = None, reset: bool = False
) -> dict[float, AlarmStatus]:
    """Read the alarm of each risk level of a gate file.

    Args:
        gate: The gate file.
        state: The alarm's state file. The default is `GATE.state`.
        reset: Reset each alarm first, for running guards too.

    Returns:
        The status by risk.

    Raises:
        InputError: The gate cannot be loaded, or the state file is absent or not a state file.
    """
    loaded_gate, path = Gate.load(gate), Path(state) if state else get_state_path(gate)
    if not path.exists():
        remedy = "A guard creates it when it starts. Set `state` if the guard was given one."
        raise InputError("there is no alarm state", remedy, file=path)
    statuses = {}
    with closing(DecisionStore(path)) as store:
        for level in loaded_gate.levels:
            store.select_alarm(loaded_gate, level.risk)
            if reset:
                store.reset_alarm()
            statuses[level.risk] = store.get_status()
    return statuses


def _prepare_state_file(path: Path) -> None:
    """Refuse another program's file, and make the state owner-only.

    Only SQLite may open an existing state: closing any other descriptor of a file releases all POSIX locks
    that the process holds on it, including those of other guards.
    """
    if not _is_state_file(path):
        validate_output_file(path, lambda _: False)
    # SQLite gives new journal files the database's mode. A file that another user owns keeps its mode.
    with suppress(PermissionError):
        ensure_private_file(path)
        for suffix in ("-wal", "-shm"):
            restrict_to_owner(Path(f"{path}{suffix}"))


def _is_state_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with closing(sqlite3.connect(path)) as connection:
        try:
            return connection.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION_ID
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                return False
            raise


def _hash_name(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=7).digest())
