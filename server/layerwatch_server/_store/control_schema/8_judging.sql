-- Detectors run in other processes, and so may lag. `judged` is the last batch whose findings are
-- stored.
ALTER TABLE streams ADD COLUMN judged INTEGER NOT NULL DEFAULT 0;
UPDATE streams SET judged = seq;

-- What a batch told the detectors beside its records, until it is judged.
CREATE TABLE batch_notes (
    stream INTEGER NOT NULL REFERENCES streams, seq INTEGER NOT NULL, notes BLOB NOT NULL,
    PRIMARY KEY (stream, seq)
) STRICT;

-- The state of the detectors that compare ranks, which stay in the server's own process.
ALTER TABLE monitors ADD COLUMN comparisons BLOB;
UPDATE monitors SET comparisons = state;
