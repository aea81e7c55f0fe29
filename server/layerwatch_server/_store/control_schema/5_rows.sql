-- Alerts and their findings, and their copies in the log, get an empty list of rows.
CREATE TEMP TABLE bodies AS
    SELECT NULL AS event, id AS alert, shown AS body FROM alerts
    UNION ALL SELECT id, alert, body FROM events;

UPDATE bodies SET body = json_set(
    body,
    '$.rows', json('[]'),
    '$.cause.rows', json('[]'),
    '$.trigger.rows', json('[]'),
    '$.effects', json((
        SELECT json_group_array(json_set(value, '$.rows', json('[]')))
        FROM json_each(body, '$.effects')
    )),
    '$.earlier', json((
        SELECT json_group_array(json_set(value, '$.rows', json('[]')))
        FROM json_each(body, '$.earlier')
    ))
);

UPDATE alerts SET shown = body FROM bodies WHERE event IS NULL AND bodies.alert = alerts.id;
UPDATE events SET body = bodies.body FROM bodies WHERE bodies.event = events.id;
DROP TABLE bodies;
