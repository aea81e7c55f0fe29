-- A run whose job could not have the id that it asked for keeps that id, and the reason.
ALTER TABLE runs ADD COLUMN asked_id TEXT;
ALTER TABLE runs ADD COLUMN id_reason TEXT;
CREATE INDEX runs_by_asked_id ON runs (asked_id) WHERE asked_id IS NOT NULL;

-- Each attempt's own. Of a run that is older than this table, only the latest was kept.
CREATE TABLE configs (
    run INTEGER NOT NULL REFERENCES runs, attempt INTEGER NOT NULL, config TEXT NOT NULL,
    PRIMARY KEY (run, attempt)
) STRICT;
INSERT INTO configs
    SELECT run, max(attempt), config FROM streams JOIN runs ON runs.number = run GROUP BY run;

-- `StreamRow` describes these.
ALTER TABLE streams ADD COLUMN first_step INTEGER;
ALTER TABLE streams ADD COLUMN first_taken INTEGER;
ALTER TABLE streams ADD COLUMN step_offset INTEGER NOT NULL DEFAULT 0;
ALTER TABLE streams ADD COLUMN process TEXT;
ALTER TABLE streams ADD COLUMN watch INTEGER;
ALTER TABLE streams ADD COLUMN trial TEXT;
ALTER TABLE streams ADD COLUMN own_started REAL;
ALTER TABLE streams ADD COLUMN own_recorded REAL;

-- These streams' `first_step` is a lower bound, until it has been looked up in their records.
CREATE TABLE unchecked_streams (stream INTEGER PRIMARY KEY REFERENCES streams) STRICT;
UPDATE streams SET first_step = start_step WHERE last_step IS NOT NULL;
INSERT INTO unchecked_streams SELECT number FROM streams WHERE attempt > 0 AND last_step IS NOT NULL;
