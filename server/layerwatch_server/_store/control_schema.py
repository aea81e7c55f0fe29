"""The schema of the control database."""

MIGRATIONS = [
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
        project TEXT NOT NULL, mode TEXT NOT NULL, config TEXT NOT NULL, tags TEXT NOT NULL,
        created REAL NOT NULL
    ) STRICT;

    -- One process's part in one attempt of a run. `seq` is the last batch noted in this database.
    CREATE TABLE streams (
        number INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE,
        run INTEGER NOT NULL REFERENCES runs, attempt INTEGER NOT NULL, launch TEXT,
        rank INTEGER NOT NULL, world_size INTEGER NOT NULL, start_step INTEGER NOT NULL,
        environment TEXT NOT NULL, started REAL NOT NULL, last_seen REAL NOT NULL,
        seq INTEGER NOT NULL DEFAULT 0, last_step INTEGER,
        skipped_steps INTEGER NOT NULL DEFAULT 0, outcome TEXT, detail TEXT NOT NULL DEFAULT ''
    ) STRICT;
    CREATE INDEX streams_by_run ON streams (run);

    CREATE TABLE series (
        run INTEGER NOT NULL REFERENCES runs, number INTEGER NOT NULL,
        phase TEXT NOT NULL, layer TEXT NOT NULL, kind TEXT NOT NULL, tensor TEXT NOT NULL,
        PRIMARY KEY (run, number)
    ) STRICT, WITHOUT ROWID;

    -- `info` is a LayerInfo message as JSON.
    CREATE TABLE layers (
        run INTEGER NOT NULL REFERENCES runs, attempt INTEGER NOT NULL, name TEXT NOT NULL,
        position INTEGER NOT NULL, has_run INTEGER NOT NULL, info TEXT NOT NULL,
        PRIMARY KEY (run, attempt, name)
    ) STRICT;

    CREATE TABLE gaps (
        stream INTEGER NOT NULL REFERENCES streams, reason TEXT NOT NULL,
        first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, records INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX gaps_by_stream ON gaps (stream);

    CREATE TABLE skips (
        run INTEGER NOT NULL REFERENCES runs, reason TEXT NOT NULL, layer TEXT NOT NULL,
        kind TEXT NOT NULL, tensor TEXT NOT NULL, count INTEGER NOT NULL,
        PRIMARY KEY (run, reason, layer, kind, tensor)
    ) STRICT, WITHOUT ROWID;

    -- `parts` is a msgpack map of a batch's columns, with the run's series numbers.
    CREATE TABLE calls (
        id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs,
        stream INTEGER NOT NULL REFERENCES streams, number INTEGER NOT NULL, label TEXT,
        reason TEXT NOT NULL, score REAL NOT NULL, parts BLOB NOT NULL
    ) STRICT;
    CREATE INDEX calls_by_run ON calls (run);

    -- `streams` lists those that still show the fault. `origin_step` is where `layer` was seen.
    CREATE TABLE alerts (
        id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs,
        attempt INTEGER NOT NULL, rule TEXT NOT NULL, severity TEXT NOT NULL,
        step INTEGER NOT NULL, layer TEXT, message TEXT NOT NULL, origin_step INTEGER NOT NULL,
        streams TEXT NOT NULL, fired REAL NOT NULL, resolved REAL, resolved_step INTEGER
    ) STRICT;
    CREATE INDEX alerts_by_run ON alerts (run);

    CREATE TABLE rule_states (
        stream INTEGER NOT NULL REFERENCES streams, rule TEXT NOT NULL, state BLOB NOT NULL,
        PRIMARY KEY (stream, rule)
    ) STRICT;
    """,
]
