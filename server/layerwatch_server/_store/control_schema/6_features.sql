-- What users have said of a stream's baseline. It holds from the batch after `seq`.
CREATE TABLE baseline_marks (
    stream INTEGER NOT NULL REFERENCES streams, seq INTEGER NOT NULL, step INTEGER NOT NULL,
    action TEXT NOT NULL
) STRICT;
CREATE INDEX baseline_marks_by_stream ON baseline_marks (stream);

-- Alerts and their findings, and their copies in the log, get an empty list of features.
CREATE TEMP TABLE bodies AS
    SELECT NULL AS event, id AS alert, shown AS body FROM alerts
    UNION ALL SELECT id, alert, body FROM events;

UPDATE bodies SET body = json_set(
    body,
    '$.features', json('[]'),
    '$.cause.features', json('[]'),
    '$.trigger.features', json('[]'),
    '$.effects', json((
        SELECT json_group_array(json_set(value, '$.features', json('[]')))
        FROM json_each(body, '$.effects')
    )),
    '$.earlier', json((
        SELECT json_group_array(json_set(value, '$.features', json('[]')))
        FROM json_each(body, '$.earlier')
    ))
);

UPDATE alerts SET shown = body FROM bodies WHERE event IS NULL AND bodies.alert = alerts.id;
UPDATE events SET body = bodies.body FROM bodies WHERE bodies.event = events.id;
DROP TABLE bodies;
