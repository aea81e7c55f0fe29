"""Runs one query, and exits. DuckDB here can open the listed files, and no others."""

import json
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import duckdb
import msgspec
import pyarrow as pa

from layerwatch_server._store import arrow
from layerwatch_server._store.sql import views
from layerwatch_server._store.sql.job import REFUSED, SqlJob

_TABLE_FUNCTIONS = frozenset({"range", "generate_series", "unnest", "json_each"})
_READING_NODES = frozenset({"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"})
_REFUSED_FUNCTIONS = frozenset({"current_setting", "getenv", "getvariable", "json_serialize_plan"})
_LARGEST_ANSWER_BYTES = 64 << 20
# DuckDB's limit leaves out some values and the libraries themselves, so the system has one too.
_OTHER_MEMORY_MB = 1024


class _RefusedError(Exception):
    """Why a query may not run: it is not one SELECT, or names what it must not."""


def main() -> None:
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=SqlJob)
    # In case the server dies, and cannot end this process.
    signal.alarm(int(job.seconds) + 10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # macOS refuses this limit, so there DuckDB's own is the only one.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, ((job.memory_mb + _OTHER_MEMORY_MB) << 20,) * 2)
    os.chdir(job.folder)
    try:
        answer, status = _answer(job), 0
    except (duckdb.OutOfMemoryException, MemoryError):
        answer, status = f"the query needs over {job.memory_mb} MB of memory".encode(), REFUSED
    except (
        duckdb.Error,
        pa.ArrowException,
        _RefusedError,
        OSError,
        ValueError,
        OverflowError,
    ) as error:
        answer, status = str(error)[:2000].encode(errors="replace"), REFUSED
    except RecursionError:
        answer, status = b"the query is nested too deeply", REFUSED
    sys.stdout.buffer.write(answer)
    sys.stdout.flush()
    # Scans that a LIMIT cut short may still be running.
    os._exit(status)


def _answer(job: SqlJob) -> bytes:
    settings: dict[str, Any] = {"memory_limit": f"{job.memory_mb}MB", "threads": 2}
    settings |= {"temp_directory": ""}
    settings |= {"autoload_known_extensions": False, "python_enable_replacements": False}
    database = duckdb.connect(config=settings)
    database.execute("SET allowed_paths = ?", [job.files])
    database.execute("SET parquet_metadata_cache = true; SET enable_external_file_cache = false")
    database.execute("SET enable_external_access = false")
    _check(database, job.query)
    _load(database, job)
    database.execute("SET TimeZone = 'UTC'; SET lock_configuration = true")
    database.execute("BEGIN TRANSACTION READ ONLY")
    result = database.sql(job.query)
    columns = [
        {"name": n, "type": str(t)} for n, t in zip(result.columns, result.types, strict=True)
    ]
    encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode
    rows: list[msgspec.Raw] = []
    size, is_cut = 0, False
    for row in _rows(result.to_arrow_reader(1024)):
        size += len(line := encode(row))
        if is_cut := len(rows) == job.most_rows or size > _LARGEST_ANSWER_BYTES:
            break
        rows.append(msgspec.Raw(line))
    damage = {"damage": job.damage} if job.damage else {}
    return encode({"columns": columns, "rows": rows, "truncated": is_cut} | damage)


def _rows(batches: pa.RecordBatchReader) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _load(database: duckdb.DuckDBPyConnection, job: SqlJob) -> None:
    for name, columns in views.TABLES.items():
        database.execute(f"CREATE TABLE {name} ({columns})")
        schema = database.table(name).to_arrow_table().schema
        values = list(zip(*job.tables.get(name, ()), strict=True)) or [()] * len(schema)
        database.from_arrow(pa.table(values, schema=schema)).insert_into(name)
    if job.files:
        files = f"read_parquet({job.files!r}, hive_partitioning = false)"
        columns = ", ".join(arrow.WITHOUT_HISTOGRAMS)
        parts = database.sql(f"SELECT {columns}, split, file_index AS file FROM {files}")
    else:
        nothing = arrow.PARTS.append(pa.field("split", "bool")).append(pa.field("file", "int32"))
        parts = database.from_arrow(nothing.empty_table())
    parts.create_view("_parts")
    database.execute(views.SCRIPT)


def _check(database: duckdb.DuckDBPyConnection, query: str) -> None:
    """The parser's own tree shows all that the query would touch."""
    if len(database.extract_statements(query)) != 1:
        raise _RefusedError("send exactly one statement, and give a PIVOT its values with IN")
    ((text,),) = database.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree = json.loads(text)
    if tree["error"]:
        raise _RefusedError("only a SELECT is allowed")
    _check_node(tree["statements"], views.NAMES)


def _check_node(node: Any, tables: frozenset[str]) -> None:
    if isinstance(node, list):
        for child in node:
            _check_node(child, tables)
    elif isinstance(node, dict):
        _check_reference(node, tables)
        # Before its definition is over, a CTE's name still means the catalog's table of that name.
        for named in node.get("cte_map", {}).get("map", ()):
            _check_node(named["value"], tables)
            tables |= {named["key"].lower()}
        for key, child in node.items():
            is_recursive = key == "right" and node.get("type") == "RECURSIVE_CTE_NODE"
            if key != "cte_map":
                _check_node(child, tables | {node["cte_name"].lower()} if is_recursive else tables)


def _check_reference(node: dict[str, Any], tables: frozenset[str]) -> None:
    kind = node.get("type")
    if kind == "BASE_TABLE":
        name = node["table_name"]
        if name.lower() not in tables or node.get("schema_name") or node.get("catalog_name"):
            raise _RefusedError(
                f"{name!r} is not among the views: {', '.join(sorted(views.NAMES))}"
            )
    elif kind == "TABLE_FUNCTION":
        if (name := node["function"].get("function_name", "")).lower() not in _TABLE_FUNCTIONS:
            raise _RefusedError(f"the table function {name!r} is not allowed")
    elif kind == "FUNCTION" and node["function_name"].lower() in _REFUSED_FUNCTIONS:
        raise _RefusedError(f"the function {node['function_name']!r} is not allowed")
    elif kind == "SHOW_REF" and not node.get("query"):
        raise _RefusedError(f"the views are {', '.join(sorted(views.NAMES))}: DESCRIBE one")
    elif isinstance(kind, str) and kind.endswith("_NODE") and kind not in _READING_NODES:
        raise _RefusedError("only a SELECT is allowed")


if __name__ == "__main__":
    main()
