-- All JSON. `earlier` holds past occurrences, as `findings` holds the present ones. An
-- acknowledgement, and `closed`, have a time, a user and a note.
ALTER TABLE alerts ADD COLUMN earlier TEXT NOT NULL DEFAULT '[]';
ALTER TABLE alerts ADD COLUMN acknowledgements TEXT NOT NULL DEFAULT '[]';
ALTER TABLE alerts ADD COLUMN closed TEXT;
CREATE INDEX firing_alerts ON alerts (run, attempt) WHERE resolved IS NULL;

-- The gravest that it mutes.
ALTER TABLE silences ADD COLUMN severity TEXT NOT NULL DEFAULT 'critical';

-- The findings that the destination has heard of, as JSON. NULL stands for all of that event's.
ALTER TABLE told ADD COLUMN findings TEXT;

-- An alert kept only its last note, but the log has them all. By itself, SQLite would round a time.
UPDATE alerts SET acknowledgements = (
    SELECT json_group_array(json_object(
        'time', json(printf('%!.17g', time)), 'user', NULL, 'note', json_extract(body, '$.note')
    ))
    FROM (SELECT * FROM events WHERE alert = alerts.id AND type = 'acknowledged' ORDER BY id)
);
ALTER TABLE alerts DROP COLUMN note;

-- Alerts that outlived their runs end here, with no event, so that no destination is flooded.
CREATE TEMP TABLE ended AS
    SELECT alerts.id, max(last_seen) AS time FROM alerts JOIN streams USING (run, attempt)
    WHERE resolved IS NULL GROUP BY alerts.id
    HAVING min(ifnull(outcome, '') IN ('finished', 'preempted')) OR (
        NOT max(outcome IS NULL AND is_followed) AND max(last_seen) < strftime('%s') - 86400
    );
UPDATE alerts
    SET resolved = max(fired, ended.time),
        shown = json_set(shown, '$.state', 'resolved', '$.resolution', 'run_ended')
    FROM ended WHERE ended.id = alerts.id;
DROP TABLE ended;

-- Alerts, and their copies in the log, get the fields that they lacked.
CREATE TEMP TABLE bodies AS
    SELECT NULL AS event, id AS alert, shown AS body, NULL AS lead FROM alerts
    UNION ALL SELECT id, alert, body, NULL FROM events;

-- The cause's own words and severity are in the finding whose words the message has.
UPDATE bodies SET lead = (
    SELECT json_extract(value, '$.finding') FROM alerts, json_each(alerts.findings)
    WHERE alerts.id = bodies.alert AND json_extract(value, '$.rule') = json_extract(body, '$.rule')
        AND instr(json_extract(body, '$.message'), json_extract(value, '$.finding.summary'))
) WHERE json_array_length(body, '$.effects');

UPDATE bodies SET body = json_set(body, '$.cause', json_set(
    json_remove(
        body, '$.id', '$.run_id', '$.run_name', '$.project', '$.attempt', '$.fired', '$.resolved',
        '$.resolution', '$.resolved_step', '$.acknowledged', '$.note', '$.effects'
    ),
    '$.separate', json('false'),
    '$.severity', json_extract(ifnull(lead, body), '$.severity'),
    '$.message', ifnull(json_extract(lead, '$.summary'), trim(replace(
        replace(json_extract(body, '$.message'), json_extract(body, '$.advice'), ''),
        ifnull('Rank ' || json_extract(body, '$.rank') || ': ', ''), ''
    )))
));

UPDATE bodies SET body = json_set(
    body,
    '$.trigger', NULL,
    '$.earlier', json('[]'),
    '$.resolution', ifnull(
        json_extract(body, '$.resolution'),
        iif(json_extract(body, '$.state') = 'resolved', 'recovered', NULL)
    ),
    '$.effects', json((
        SELECT json_group_array(json_set(
            value,
            '$.advice', '',
            '$.state', iif(
                json_extract(body, '$.resolution') = 'run_ended',
                'resolved', json_extract(value, '$.state')
            ),
            '$.separate', json(iif(
                json_extract(value, '$.since') > json_extract(body, '$.since') + 3 OR (
                    json_extract(value, '$.severity') = 'critical'
                    AND json_extract(body, '$.cause.severity') != 'critical'
                ),
                'true', 'false'
            ))
        ))
        FROM json_each(body, '$.effects')
    ))
);

UPDATE alerts SET shown = body FROM bodies WHERE event IS NULL AND bodies.alert = alerts.id;
UPDATE events
    SET body = json_set(bodies.body, '$.closed', NULL, '$.acknowledgements', json((
        SELECT json_group_array(json(value)) FROM alerts, json_each(alerts.acknowledgements)
        WHERE alerts.id = events.alert AND key < (
            SELECT count(*) FROM events AS so_far
            WHERE so_far.alert = events.alert AND so_far.type = 'acknowledged'
                AND so_far.id <= events.id
        )
    )))
    FROM bodies WHERE bodies.event = events.id;
DROP TABLE bodies;
