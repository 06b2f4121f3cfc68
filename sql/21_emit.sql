-- None is STRICT: a NULL argument must be an error, not a silently missing event.

CREATE FUNCTION outbox.emit(
    aggregate_type text, aggregate_id anycompatible, event_type text, payload text,
    headers outbox.anytext DEFAULT NULL, schema_version bigint DEFAULT NULL, id outbox.anytext DEFAULT NULL
) RETURNS text LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'emit_text_wrapper';

CREATE FUNCTION outbox.emit(
    aggregate_type text, aggregate_id anycompatible, event_type text, payload json,
    headers outbox.anytext DEFAULT NULL, schema_version bigint DEFAULT NULL, id outbox.anytext DEFAULT NULL
) RETURNS text LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'emit_json_wrapper';

CREATE FUNCTION outbox.emit(
    aggregate_type text, aggregate_id anycompatible, event_type text, payload jsonb,
    headers outbox.anytext DEFAULT NULL, schema_version bigint DEFAULT NULL, id outbox.anytext DEFAULT NULL
) RETURNS text LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'emit_jsonb_wrapper';

CREATE FUNCTION outbox.emit(
    aggregate_type text, aggregate_id anycompatible, event_type text, payload bytea,
    headers outbox.anytext DEFAULT NULL, schema_version bigint DEFAULT NULL, id outbox.anytext DEFAULT NULL
) RETURNS text LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'emit_bytes_wrapper';

CREATE FUNCTION outbox.emit_bytes(
    aggregate_type text, aggregate_id anycompatible, event_type text, payload bytea,
    headers outbox.anytext DEFAULT NULL, schema_version bigint DEFAULT NULL, id outbox.anytext DEFAULT NULL
) RETURNS text LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'emit_bytes_wrapper';

CREATE FUNCTION outbox.emit_tombstone(
    aggregate_type text, aggregate_id anycompatible, event_type text,
    headers outbox.anytext DEFAULT NULL, schema_version bigint DEFAULT NULL, id outbox.anytext DEFAULT NULL
) RETURNS text LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'emit_tombstone_wrapper';

GRANT EXECUTE ON FUNCTION
    outbox.emit(text, anycompatible, text, text, outbox.anytext, bigint, outbox.anytext),
    outbox.emit(text, anycompatible, text, json, outbox.anytext, bigint, outbox.anytext),
    outbox.emit(text, anycompatible, text, jsonb, outbox.anytext, bigint, outbox.anytext),
    outbox.emit(text, anycompatible, text, bytea, outbox.anytext, bigint, outbox.anytext),
    outbox.emit_bytes,
    outbox.emit_tombstone
TO outbox_emitter, outbox_admin;
