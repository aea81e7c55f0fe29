-- What the latest batches with records held, in the order of their arrival. If the record store
-- loses one, this says which steps and how many records are missing.
CREATE TABLE batches (
    stream INTEGER NOT NULL, seq INTEGER NOT NULL,
    first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, records INTEGER NOT NULL
) STRICT;

-- The same of all of a stream's earlier batches, up to `seq`. Version 1 did not count records.
CREATE TABLE older_batches (
    stream INTEGER PRIMARY KEY, seq INTEGER NOT NULL,
    first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, records INTEGER
) STRICT;
INSERT INTO older_batches
    SELECT number, seq, min(start_step, last_step), last_step, NULL FROM streams
    WHERE seq > 0 AND last_step IS NOT NULL;

-- Batches that the record store lacks. Those with one `since_seq` were lost together. Until
-- `is_final`, the client may send them again.
CREATE TABLE lost_batches (
    stream INTEGER NOT NULL, first_seq INTEGER NOT NULL, seq INTEGER NOT NULL,
    first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, records INTEGER NOT NULL,
    since_seq INTEGER NOT NULL, is_final INTEGER NOT NULL,
    PRIMARY KEY (stream, seq)
) STRICT, WITHOUT ROWID;

-- Gaps that last only as long as a file is damaged.
CREATE TABLE damage (
    stream INTEGER NOT NULL, reason TEXT NOT NULL,
    first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, records INTEGER NOT NULL
) STRICT;

-- About what each run takes in this database, for the quota: its texts, and 50 bytes a row.
CREATE TABLE run_bytes (run INTEGER PRIMARY KEY, bytes INTEGER NOT NULL) STRICT;
INSERT INTO run_bytes SELECT run, sum(50 + size) FROM (
    SELECT run, length(CAST(layer || tensor AS BLOB)) AS size FROM series
    UNION ALL SELECT run, length(CAST(name || info AS BLOB)) FROM layers
    UNION ALL SELECT run, length(CAST(reason || layer || tensor AS BLOB)) FROM skips
    UNION ALL SELECT run, length(parts) + length(CAST(reason || ifnull(label, '') AS BLOB)) FROM calls
    UNION ALL SELECT run, length(CAST(reason AS BLOB)) FROM gaps JOIN streams ON number = stream
    UNION ALL SELECT run, length(CAST(body AS BLOB)) FROM events JOIN alerts ON alerts.id = alert
) GROUP BY run;

CREATE TRIGGER count_series AFTER INSERT ON series BEGIN
    INSERT INTO run_bytes VALUES (new.run, 50 + length(CAST(new.layer || new.tensor AS BLOB)))
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER count_layer AFTER INSERT ON layers BEGIN
    INSERT INTO run_bytes VALUES (new.run, 50 + length(CAST(new.name || new.info AS BLOB)))
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER recount_layer AFTER UPDATE OF info ON layers BEGIN
    UPDATE run_bytes
    SET bytes = bytes + length(CAST(new.info AS BLOB)) - length(CAST(old.info AS BLOB))
    WHERE run = new.run;
END;
CREATE TRIGGER count_skip AFTER INSERT ON skips BEGIN
    INSERT INTO run_bytes
    VALUES (new.run, 50 + length(CAST(new.reason || new.layer || new.tensor AS BLOB)))
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER count_call AFTER INSERT ON calls BEGIN
    INSERT INTO run_bytes VALUES (
        new.run, 50 + length(new.parts) + length(CAST(new.reason || ifnull(new.label, '') AS BLOB))
    ) ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER uncount_call AFTER DELETE ON calls BEGIN
    UPDATE run_bytes SET bytes = bytes
        - (50 + length(old.parts) + length(CAST(old.reason || ifnull(old.label, '') AS BLOB)))
    WHERE run = old.run;
END;
CREATE TRIGGER count_gap AFTER INSERT ON gaps BEGIN
    INSERT INTO run_bytes
    SELECT run, 50 + length(CAST(new.reason AS BLOB)) FROM streams WHERE number = new.stream
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER count_event AFTER INSERT ON events BEGIN
    INSERT INTO run_bytes
    SELECT run, 50 + length(CAST(new.body AS BLOB)) FROM alerts WHERE id = new.alert
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
