"""The views that users query, over the small tables and the files of parts."""

from layerwatch_proto.parts import LARGEST_FLOAT

TABLES = {
    "runs": """run_id TEXT, name TEXT, project TEXT, owner TEXT, mode TEXT, state TEXT,
        config JSON, tags TEXT[], created DOUBLE, last_seen DOUBLE, last_step BIGINT""",
    "layers": """run_id TEXT, attempt INTEGER, layer TEXT, type TEXT, position BIGINT,
        execution_order BIGINT""",
    "alerts": """id BIGINT, run_id TEXT, attempt INTEGER, rule TEXT, severity TEXT, state TEXT,
        step BIGINT, layer TEXT, message TEXT, fired DOUBLE, resolved DOUBLE""",
    "_series": "run INTEGER, series UINTEGER, phase TEXT, layer TEXT, kind TEXT, tensor TEXT",
    # A stream's steps before `end_step` are visible. From `clear_from` to `clear_to`, no other
    # file has any.
    "_sources": """file INTEGER, stream INTEGER, run INTEGER, run_id TEXT, project TEXT,
        attempt INTEGER, rank INTEGER, end_step BIGINT, clear_from BIGINT, clear_to BIGINT""",
}
NAMES = frozenset({"runs", "layers", "alerts", "records", "metrics"})

_KEY = "run_id, project, attempt, rank, step, phase, layer, kind, tensor"
_PARTS = f"""SELECT {_KEY}, time, numel, zeros, nans, infs, numel - nans - infs AS n,
        mean, spread, min, max, abs_mean, weight_l2
    FROM _parts JOIN _sources USING (file, stream, run) JOIN _series USING (run, series)
    WHERE step < end_step"""
_IS_WHOLE = "NOT split AND step BETWEEN clear_from AND clear_to"
_L2 = "sqrt(n) * _hypot(mean, spread, greatest(abs(mean), spread, 5e-324))"


# Most records are one part, which passes straight through. The others merge as the wire's
# specification says, scaled so that no square overflows.
SCRIPT = f"""
CREATE VIEW _merged AS
    {_PARTS} AND {_IS_WHOLE}
    UNION ALL
    SELECT {_KEY}, min(time), sum(numel)::BIGINT, sum(zeros)::BIGINT, sum(nans)::BIGINT,
        sum(infs)::BIGINT, sum(n)::BIGINT, any_value(center),
        any_value(size) * sqrt(sum(share * (pow(spread / size, 2)
            + pow(mean / size - center / size, 2))) FILTER (n > 0)),
        min(min) FILTER (n > 0), max(max) FILTER (n > 0), sum(share * abs_mean),
        any_value(weight) * sqrt(sum(pow(weight_l2 / weight, 2)))
    FROM (
        SELECT *, sum(share * mean) OVER (PARTITION BY {_KEY}) AS center
        FROM (
            SELECT *, n / greatest(sum(n) OVER record, 1) AS share,
                max(greatest(abs(min), abs(max), 5e-324)) OVER record AS size,
                max(greatest(weight_l2, 5e-324)) OVER record AS weight
            FROM ({_PARTS} AND NOT ({_IS_WHOLE}))
            WINDOW record AS (PARTITION BY {_KEY})
        )
    )
    GROUP BY {_KEY};

CREATE MACRO _hypot(a, b, size) AS CASE WHEN size BETWEEN 1e-140 AND 1e140 THEN sqrt(a * a + b * b)
    ELSE size * sqrt(pow(a / size, 2) + pow(b / size, 2)) END;
CREATE MACRO _defined(value, n) AS CASE WHEN n > 0 AND abs(value) <= {LARGEST_FLOAT} THEN value END;

CREATE VIEW records AS
    SELECT run_id, project, attempt, rank, step, time, phase, layer, kind, tensor,
        numel, zeros, nans, infs, _defined(mean, n) AS mean,
        _defined(spread * sqrt(n / greatest(n - 1, 1)), n - 1) AS std,
        _defined(min, n) AS min, _defined(max, n) AS max, _defined(abs_mean, n) AS abs_mean,
        _defined({_L2}, n) AS l2,
        _defined({_L2} / weight_l2, n) AS ratio
    FROM _merged;

CREATE VIEW metrics AS
    SELECT run_id, project, attempt, rank, step, time, tensor AS name, mean AS value
    FROM records WHERE kind = 'metric';
"""
