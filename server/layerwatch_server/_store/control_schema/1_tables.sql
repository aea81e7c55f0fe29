-- `token` is the id of the one that made it. `thinned` is when retention last did that.
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
    project TEXT NOT NULL, mode TEXT NOT NULL, config TEXT NOT NULL, tags TEXT NOT NULL,
    created REAL NOT NULL, owner TEXT, token TEXT, thinned REAL
) STRICT;
CREATE INDEX runs_by_project ON runs (project);

-- Runs that are gone from this database, and whose records have yet to be removed.
CREATE TABLE deleted_runs (number INTEGER PRIMARY KEY) STRICT;

-- One process's part in one attempt of a run. `seq` is the last batch noted in this database.
-- `is_followed` is 0 once it has been silent so long that the alerts have let go of it.
-- `is_relayed` is 1 while only `layerwatch sync` has spoken for it.
-- `cost` is the latest Cost message as JSON.
CREATE TABLE streams (
    number INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE,
    run INTEGER NOT NULL REFERENCES runs, attempt INTEGER NOT NULL, launch TEXT,
    rank INTEGER NOT NULL, world_size INTEGER NOT NULL, start_step INTEGER NOT NULL,
    environment TEXT NOT NULL, started REAL NOT NULL, last_seen REAL NOT NULL,
    seq INTEGER NOT NULL DEFAULT 0, last_step INTEGER,
    skipped_steps INTEGER NOT NULL DEFAULT 0, outcome TEXT, detail TEXT NOT NULL DEFAULT '',
    baseline TEXT, is_relayed INTEGER NOT NULL, is_followed INTEGER NOT NULL DEFAULT 1,
    cost TEXT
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
    reason TEXT NOT NULL, score REAL NOT NULL, step INTEGER NOT NULL, parts BLOB NOT NULL
) STRICT;
CREATE INDEX calls_by_run ON calls (run);

-- Both JSON: `findings` is what the engine needs to go on, and `shown` what the API says.
CREATE TABLE alerts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs,
    attempt INTEGER NOT NULL, step INTEGER NOT NULL, findings TEXT NOT NULL,
    shown TEXT NOT NULL, fired REAL NOT NULL, resolved REAL, acknowledged REAL,
    note TEXT NOT NULL
) STRICT;
CREATE INDEX alerts_by_run ON alerts (run);

-- Each change of an alert, with the alert as it then was. It is also the destinations' outbox.
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, alert INTEGER NOT NULL REFERENCES alerts,
    type TEXT NOT NULL, time REAL NOT NULL, body TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_alert ON events (alert);

-- The detectors' state, as of some recent batch.
CREATE TABLE monitors (
    stream INTEGER PRIMARY KEY REFERENCES streams, state BLOB NOT NULL
) STRICT;

-- What was set over HTTP. `kind` is "rule" or "detector", and `body` is JSON.
CREATE TABLE policies (
    kind TEXT NOT NULL, project TEXT NOT NULL, name TEXT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (kind, project, name)
) STRICT;

CREATE TABLE silences (
    id INTEGER PRIMARY KEY AUTOINCREMENT, project TEXT NOT NULL, run TEXT NOT NULL,
    rule TEXT NOT NULL, layer TEXT NOT NULL, comment TEXT NOT NULL, created REAL NOT NULL,
    until REAL NOT NULL
) STRICT;

-- `cursor` is the last event considered, and `pending` the one that is being sent.
CREATE TABLE destinations (
    name TEXT PRIMARY KEY, address_digest TEXT NOT NULL, cursor INTEGER NOT NULL,
    pending INTEGER, attempts INTEGER NOT NULL, first_try REAL NOT NULL,
    next_try REAL NOT NULL, delivered INTEGER NOT NULL, failed INTEGER NOT NULL,
    last_error TEXT, is_gone INTEGER NOT NULL
) STRICT;

-- The last event of each alert that a destination has been told of.
CREATE TABLE told (
    destination TEXT NOT NULL, alert INTEGER NOT NULL, event INTEGER NOT NULL,
    PRIMARY KEY (destination, alert)
) STRICT, WITHOUT ROWID;
