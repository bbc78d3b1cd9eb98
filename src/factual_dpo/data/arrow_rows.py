"""Rows to and from Arrow, which holds a large data set in about the memory of its text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from factual_dpo.data.limits import MAX_ROW_CHARACTERS, check_row, too_large
from factual_dpo.errors import UserError

_BATCH_ROWS = 500
_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
_NO_ARROW_TYPE = (pa.ArrowException, OverflowError, TypeError)


def to_table(rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Rows may differ in their keys and types. A column without one Arrow type is stored as JSON."""
    rows = iter(rows)
    sizes: list[int] = []
    columns: dict[str, list[pa.Array]] = {}
    while batch := list(islice(rows, _BATCH_ROWS)):
        for name in dict.fromkeys(name for row in batch for name in row):
            if name not in columns:
                columns[name] = [pa.nulls(size) for size in sizes]
        for name, chunks in columns.items():
            chunks.append(_to_array([row.get(name) for row in batch]))
        sizes.append(len(batch))
    return pa.table({name: _joined(chunks) for name, chunks in columns.items()})


def write_parquet(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    pq.write_table(to_table(rows), path)


def parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with pq.ParquetFile(path) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):
                    raise too_large(str(path))  # known before anything is unpacked
            schema = file.schema_arrow
            with_json = {field.name: field.type for field in schema if "arrow.json" in str(field.type)}
            padded = padded_columns(schema)
            rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                row |= {name: _decoded(row[name], kind) for name, kind in with_json.items()}
                row |= {name: without_padding(row[name], kind) for name, kind in padded.items()}
                check_row(row, where := f"{path}, row {number}")
                yield where, row
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). Copy or write it again.") from None


def padded_columns(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Those with tool calls or tools in structs, which give each call every argument that any call has."""
    names = [name for name in schema.names if "arguments: struct" in str(schema.field(name).type) or name == "tools"]
    return {name: schema.field(name).type for name in names}


def without_padding(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [without_padding(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: without_padding(item, kind.field(key).type) for key, item in value.items() if item is not None}
    return value


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return value


def _to_array(values: list[Any]) -> pa.Array:
    try:
        array = pa.array(values)
    except _NO_ARROW_TYPE:
        return _json_array(values)
    # A struct gives every row every key, and chat templates tell a missing key from a null one.
    return array if array.type == _MESSAGES or "struct" not in str(array.type) else _json_array(values)


def _json_array(values: Iterable[Any]) -> pa.Array:
    texts = [None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
    return pa.array(texts, pa.json_())


def _joined(chunks: list[pa.Array]) -> pa.ChunkedArray:
    try:
        schemas = [pa.schema({"column": chunk.type}) for chunk in chunks]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        # Arrow's cast breaks a list of nulls.
        return pa.chunked_array(
            [pa.array(c.to_pylist(), kind) if "null" in str(c.type) else c.cast(kind) for c in chunks]
        )
    except _NO_ARROW_TYPE:
        return pa.chunked_array([c if c.type == pa.json_() else _json_array(c.to_pylist()) for c in chunks])
