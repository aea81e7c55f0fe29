"""How far a SQLite database had got, in a form that tells its copies apart.

Each start of a program draws a random name, and the table `starts` keeps the last commit of each.
So an older copy lacks a later position, and so do another folder and a copy that went its own way.
"""

import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

CREATE_STARTS = """CREATE TABLE IF NOT EXISTS starts (
    start TEXT PRIMARY KEY, commits INTEGER NOT NULL) STRICT, WITHOUT ROWID"""
_ADVANCE = """INSERT INTO starts VALUES (?, (SELECT ifnull(max(commits), 0) + 1 FROM starts))
    ON CONFLICT DO UPDATE SET commits = excluded.commits RETURNING commits"""

# The last commit of each start.
Starts = Mapping[str, int]


class Position(NamedTuple):
    """One commit of a database: the start that made it, and how many there were by then."""

    start: str
    commits: int

    def is_in(self, starts: Starts) -> bool:
        return starts.get(self.start, 0) >= self.commits


def read_starts(connection: sqlite3.Connection) -> Starts:
    if not has_table(connection, "starts"):
        return {}
    return dict(connection.execute("SELECT start, commits FROM starts"))


def latest(starts: Starts) -> Position:
    return Position(*max(starts.items(), key=lambda each: each[1], default=("", 0)))


def advance(connection: sqlite3.Connection, start: str) -> Position:
    """Call inside the transaction that is to be counted."""
    ((commits,),) = connection.execute(_ADVANCE, [start]).fetchall()
    return Position(start, commits)


def has_table(connection: sqlite3.Connection, name: str) -> bool:
    statement = "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?"
    return bool(connection.execute(statement, [name]).fetchall())
