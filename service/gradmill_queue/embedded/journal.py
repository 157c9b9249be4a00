"""Copies a server's jobs and asks to disk, and back when the next server takes its address."""

import asyncio
import os
import socket
import sqlite3
import struct
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import structlog
from msgspec import msgpack

from gradmill_queue.embedded.database import BODY, Database, connect, parts_of
from gradmill_queue.embedded.slots import Slot, Slots
from gradmill_queue.formats import Packed
from gradmill_queue.records import Key
from gradmill_queue.settings import QueueSettings

log = structlog.get_logger()

# A change is written once it is this old, so that an ask which is told at once never is.
_GRACE_S = 0.5
_TICK_S = 0.2
# The last server at this address holds the file until it has drained.
_LOCK_WAIT_S = 40.0
_ABANDONED_S = 3600.0
# SQLite copies a parameter twice, so a part of this size goes in as a blob. Smaller ones do not,
# since a connection keeps a weak reference to every blob that it has ever opened.
_HUGE_BYTES = 2**25

_SAVE = """
INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (kind, owner, id) DO UPDATE SET
    version = excluded.version, quota = excluded.quota, expires_at = excluded.expires_at,
    count = excluded.count, size = excluded.size, head = excluded.head, state = excluded.state
"""
_AT_KEY = "FROM records WHERE kind = ? AND owner = ? AND id = ?"

_Change = tuple[Key, tuple[object, ...] | None, int, Sequence[Packed]]
"""A record's key, its other columns unless it is gone, and its parts from some position on."""

_REPLY_FILE_BYTES = 16 * 2**20
# Before each reply: the lengths of its fields and of its body, and the checksum of both.
_FRAME = struct.Struct("<IQI")


class Journal:
    def __init__(self, slots: Slots, settings: QueueSettings, address: str) -> None:
        self.working = False
        """False while the disk fails. The server then carries on from memory."""
        self._slots = slots
        path = _file_of(address, settings)
        self._database = Database(path, exclusive=True, wait_s=_LOCK_WAIT_S)
        self._replies = ReplyLog(path)
        self._unsynced = False
        self._writer: asyncio.Task[None] | None = None

    async def open(self, take_up: Callable[[list[Slot]], None]) -> None:
        """`take_up` gets the last server's records: now, or once the disk works again."""
        with suppress(OSError):
            self._slots.unread = self._database.path.stat().st_size > 0
        try:
            await self._restore(take_up)
        except (sqlite3.Error, OSError) as error:
            self._complain(error)
        self._database.wait_s = 0
        self._writer = asyncio.create_task(self._keep_writing(take_up))

    async def close(self) -> None:
        if self._writer:
            self._writer.cancel()
            await self.save(self._slots.changed_at)
        await self._database.close()

    async def save(self, keys: Iterable[Key]) -> None:
        """Returns once these records would survive the death of this process."""
        if not self._slots.tracking:
            return
        changes = [self._change(key) for key in list(keys) if self._slots.changed_at.pop(key, None)]
        writing = self._database.transact(partial(_write, changes))
        try:
            await writing
        except (sqlite3.Error, OSError) as error:
            if self.working:
                self._complain(error)
            for key, *_ in changes:
                self._slots.changed_at.setdefault(key, time.monotonic())
                if slot := self._slots.by_key.get(key):
                    slot.unsaved_from = BODY
        else:
            self._unsynced = True
            self.working = self.working or bool(changes)

    def log_reply(self, slot: Slot, expires_at: float) -> None:
        # The caller is better served by its reply than by an error.
        with suppress(OSError):
            if self._slots.tracking:
                self._replies.append(slot, expires_at)

    async def _restore(self, take_up: Callable[[list[Slot]], None]) -> None:
        restored = {slot.key: slot for slot in await self._database.transact(_load)}
        for slot in await asyncio.to_thread(self._replies.read):
            slot.saved = slot.key in restored
            restored[slot.key] = slot
        for slot in restored.values():
            self._slots.charge(slot, slot.quota, slot.size, slot.expires_at)
        self.working = self._slots.tracking = self._unsynced = True
        self._slots.unread = False
        for slot in self._slots.by_key.values():
            if slot.unsaved_from == BODY:
                self._slots.touch(slot)
        take_up(list(restored.values()))
        await asyncio.to_thread(_tidy_others, self._database.path)

    async def _keep_writing(self, take_up: Callable[[list[Slot]], None]) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            if not self._slots.tracking:
                with suppress(sqlite3.Error, OSError):
                    await self._restore(take_up)
            ripe = time.monotonic() - _GRACE_S
            if keys := [key for key, at in self._slots.changed_at.items() if at <= ripe]:
                await self.save(keys)
            if self._unsynced:
                self._unsynced = False
                with suppress(sqlite3.Error):  # The next write meets the same fault.
                    await self._database.transact(_sync, begin=None)

    def _change(self, key: Key) -> _Change:
        if not (slot := self._slots.by_key.get(key)):
            return key, None, BODY, []
        start, slot.unsaved_from, slot.saved = slot.unsaved_from, len(slot.entries), True
        columns = (slot.version, slot.quota, slot.shared, slot.created_us, slot.expires_at)
        contents = (len(slot.entries), slot.size, slot.head, slot.state)
        parts = [slot.body, *slot.entries] if start == BODY else slot.entries[start:]
        return key, (*columns, *contents), start, parts

    def _complain(self, error: Exception) -> None:
        self.working = False
        log.error(
            "jobs and asks will not survive a restart: check GRADMILL_DATA_DIR",
            file=str(self._database.path),
            reason=str(error),
        )


class ReplyLog:
    """The newest replies to tells, appended to one of two files before each is sent.

    A training loop tells hundreds of asks a second, and SQLite would slow each step down. These
    files are never synced: a checksum finds where a power cut or a full disk has ended one.
    """

    def __init__(self, database: Path) -> None:
        self.files = database.with_suffix(".replies.old"), database.with_suffix(".replies")
        self._whole_bytes = 0
        """Of the newer file. Half a reply may follow them, and would hide any later one."""

    def append(self, slot: Slot, expires_at: float) -> None:
        """An expiry in the past marks a reply as deleted. Raises OSError."""
        older, newer = self.files
        if self._whole_bytes >= _REPLY_FILE_BYTES:
            self._whole_bytes = 0
            newer.replace(older)
        fields = msgpack.encode((slot.key, slot.shared, slot.created_us, slot.head, expires_at))
        frame = _FRAME.pack(len(fields), len(slot.body), zlib.crc32(slot.body, zlib.crc32(fields)))
        with open(newer, "ab", opener=partial(os.open, mode=0o600)) as file:
            if file.tell() > self._whole_bytes:
                file.truncate(self._whole_bytes)
            file.writelines((frame + fields, slot.body))
        self._whole_bytes += len(frame) + len(fields) + len(slot.body)

    def read(self) -> list[Slot]:
        """The replies that have not expired, oldest first. Call it before any `append`."""
        latest = {slot.key: slot for path in self.files for slot in self._slots_in(path)}
        return [slot for slot in latest.values() if slot.expires_at > time.time()]

    def _slots_in(self, path: Path) -> Iterator[Slot]:
        self._whole_bytes = 0
        with suppress(FileNotFoundError, struct.error), path.open("rb") as file:
            while True:
                fields_size, body_size, checksum = _FRAME.unpack(file.read(_FRAME.size))
                if not 0 < fields_size + body_size <= path.stat().st_size:
                    return
                fields, body = file.read(fields_size), file.read(body_size)
                if zlib.crc32(body, zlib.crc32(fields)) != checksum:
                    return
                self._whole_bytes = file.tell()
                key, shared, created_us, head, expires_at = msgpack.decode(fields)
                slot = Slot(Key(*key), shared, created_us, head=head, body=body, quota="repeats")
                slot.size, slot.expires_at, slot.lasting = len(head) + body_size, expires_at, False
                yield slot


def _file_of(address: str, settings: QueueSettings) -> Path:
    """Machines may share a home folder, and each has its own 127.0.0.1. The first to serve from
    the default folder leaves its name there, and the others put theirs into their files' names."""
    folder = settings.data_dir
    # A Mac changes its name with the network.
    if address and "data_dir" not in settings.model_fields_set and sys.platform == "linux":
        first, own = folder / "first-host", socket.gethostname()
        with suppress(OSError):  # It is there already, or opening the database will fail too.
            folder.mkdir(0o700, parents=True, exist_ok=True)
            first.symlink_to(own)
        if first.is_symlink() and str(first.readlink()) != own:
            address = f"{own}-{address}"
    return folder / f"server-{quote(address, safe='')}.sqlite"


def _load(connection: sqlite3.Connection) -> list[Slot]:
    connection.execute("DELETE FROM records WHERE expires_at <= ?", (time.time(),))
    slots = []
    for row in connection.execute("SELECT * FROM records ORDER BY created_us").fetchall():
        key = Key(row["kind"], row["owner"], row["id"])
        slot = Slot(key, bool(row["shared"]), row["created_us"], row["version"], row["head"])
        slot.body, *slot.entries = parts_of(connection, row, BODY, row["count"]) or [b""]
        slot.state, slot.quota, slot.size = row["state"], row["quota"], row["size"]
        slot.expires_at, slot.saved, slot.unsaved_from = row["expires_at"], True, row["count"]
        slot.lasting = key.kind == "job" or slot.quota != "repeats"
        slots.append(slot)
    return slots


def _write(changes: list[_Change], connection: sqlite3.Connection) -> None:
    for key, columns, start, parts in changes:
        if columns is None:
            connection.execute(f"DELETE {_AT_KEY}", key)
            continue
        connection.execute(_SAVE, (*key, *columns))
        (number,) = connection.execute(f"SELECT number {_AT_KEY}", key).fetchone()
        connection.execute("DELETE FROM parts WHERE record = ? AND position >= ?", (number, start))
        for position, part in enumerate(parts, start):
            _write_part(connection, number, position, part)


def _write_part(connection: sqlite3.Connection, record: int, position: int, part: Packed) -> None:
    if len(part) < _HUGE_BYTES:
        connection.execute("INSERT INTO parts VALUES (?, ?, ?)", (record, position, part))
        return
    insert = "INSERT INTO parts VALUES (?, ?, zeroblob(?))"
    row = connection.execute(insert, (record, position, len(part))).lastrowid
    assert row is not None
    with connection.blobopen("parts", "data", row) as blob:
        blob.write(part)


def _sync(connection: sqlite3.Connection) -> None:
    """Shrink the file, sync it, and empty its log, which still holds what was deleted."""
    connection.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")


def _tidy_others(own: Path) -> None:
    """Erase what has expired at addresses where no server is running."""
    for path in own.parent.glob("server-*.sqlite"):
        with suppress(sqlite3.Error, OSError):  # A running server holds its file's lock.
            if path != own and path.stat().st_mtime < time.time() - _ABANDONED_S:
                with closing(connect(path, exclusive=True, wait_s=0)) as connection:
                    connection.execute("DELETE FROM records WHERE expires_at <= ?", (time.time(),))
                    empty = not connection.execute("SELECT 1 FROM records").fetchone()
                if empty and not (replies := ReplyLog(path)).read():
                    for file in (*replies.files, path):
                        file.unlink(missing_ok=True)
