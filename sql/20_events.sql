-- The extension writes and reads the three tables below by column number, and refuses to when
-- their columns differ from the lists in extension/src/layout.rs.

CREATE TABLE outbox.events (
    id             text NOT NULL,
    aggregate_type text NOT NULL,
    aggregate_id   text NOT NULL,
    event_type     text NOT NULL,
    payload        json,
    payload_bytes  bytea,
    headers        json,
    schema_version bigint,
    created_at     timestamptz NOT NULL,
    segment        bigint NOT NULL,
    txn            bigint NOT NULL,
    ordinal        bigint NOT NULL
) PARTITION BY LIST (segment);

COMMENT ON TABLE outbox.events IS 'Events stored by outbox.emit(). A row inserted in any other way is not delivered.';
COMMENT ON COLUMN outbox.events.payload_bytes IS 'A binary payload. Both payload columns are NULL for a tombstone.';
COMMENT ON COLUMN outbox.events.txn IS 'Tells the emitting transaction from others, also after a restore.';
COMMENT ON COLUMN outbox.events.ordinal IS 'The place of the event in its transaction, from 0.';

-- pglz would take longer than all the rest of emit().
DO $$
BEGIN
    ALTER TABLE outbox.events ALTER payload SET COMPRESSION lz4, ALTER payload_bytes SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE outbox.events ALTER payload SET STORAGE EXTERNAL, ALTER payload_bytes SET STORAGE EXTERNAL;
END $$;

-- With a larger cache, the order of the values would not be the order of the commits.
CREATE SEQUENCE outbox._stamp CACHE 1;
SELECT pg_extension_config_dump('outbox._stamp', '');

-- One row for each run of a committed transaction's events.
CREATE TABLE outbox._stamps (
    stamp         bigint NOT NULL,
    first_ordinal bigint NOT NULL,
    segment       bigint NOT NULL,
    txn           bigint NOT NULL,
    stamped_at    timestamptz NOT NULL,
    -- Where emit() put the rows. VACUUM FULL or a restore moves them, so it is only a hint.
    first_block   bigint NOT NULL,
    blocks        integer NOT NULL,
    events        integer NOT NULL,
    bytes         integer NOT NULL,
    is_last       boolean NOT NULL
) PARTITION BY LIST (segment);

-- A segment is the pair of partitions events_<number> and _stamps_<number>.
CREATE TABLE outbox._segments (
    number      bigint PRIMARY KEY,
    -- Every stamp in the segment is greater, unless someone reset the sequence.
    stamp_floor bigint NOT NULL,
    opened_at   timestamptz NOT NULL DEFAULT now(),
    -- Both are set once no transaction can write to the segment any more.
    sealed_at   timestamptz,
    last_stamp  bigint,
    delivered   boolean NOT NULL DEFAULT false,
    -- Its size on disk, once it is sealed.
    bytes       bigint
);
SELECT pg_extension_config_dump('outbox._segments', '');

CREATE FUNCTION outbox._last_stamp() RETURNS bigint LANGUAGE sql VOLATILE
RETURN coalesce(pg_sequence_last_value('outbox._stamp'), 0);

-- The first runs with the wanted stamps, in commit order, at a cost that does not grow with the table.
CREATE FUNCTION outbox._runs(wanted int8multirange, from_ordinal bigint, max_runs integer)
RETURNS SETOF outbox._stamps LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp
-- Only a custom plan leaves the other partitions unlocked, and new partitions have no statistics.
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    segments bigint[] := array(
        SELECT number FROM outbox._segments WHERE last_stamp IS NULL OR last_stamp >= lower(wanted));
BEGIN
    RETURN QUERY
    SELECT run.*
    FROM unnest(wanted) AS span, LATERAL (
        SELECT * FROM outbox._stamps
        WHERE segment = ANY (segments)
            AND (stamp, first_ordinal) >= (lower(span), from_ordinal)
            AND stamp < coalesce(upper(span), 9223372036854775807)
        ORDER BY stamp, first_ordinal LIMIT max_runs
    ) AS run
    ORDER BY stamp, first_ordinal LIMIT max_runs;
END $$;

GRANT SELECT ON outbox.events TO outbox_admin;
