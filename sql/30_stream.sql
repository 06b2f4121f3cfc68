CREATE FUNCTION outbox._database_identity() RETURNS text LANGUAGE sql STABLE
RETURN (
    SELECT format('%s/%s', system_identifier, oid) FROM pg_control_system(), pg_database
    WHERE datname = current_database());

-- The stream's identity, how far it is delivered, and which relay delivers it.
-- It has one row, but for a moment after a restore.
CREATE TABLE outbox._stream (
    id                  uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    installation        bigint NOT NULL,
    created_in          text NOT NULL DEFAULT outbox._database_identity(),
    -- Every event up to this position is in Kafka or among the dead letters.
    acknowledged        bigint NOT NULL DEFAULT 0,
    -- The dead letters up to this position were stored in this database's history.
    parked              bigint NOT NULL DEFAULT 0,
    -- When the acknowledgement last moved, or a pause ended.
    advanced_at         timestamptz,
    paused              boolean NOT NULL DEFAULT false,
    lease               uuid,
    -- A lease does not outlive its server, though a pooler may keep the relay's connection open.
    server_start        timestamptz,
    relay               text,
    relay_pid           integer,
    relay_backend_start timestamptz,
    reported_at         timestamptz,
    problem             text,
    cause               text,
    notice              text,
    noticed_at          timestamptz
);
SELECT pg_extension_config_dump('outbox._stream', '');

CREATE TABLE outbox._batches (
    -- The position of the last event. The first event of a stream has position 1.
    end_position   bigint PRIMARY KEY,
    -- Tells this batch from one with the same position in a history that was rewound.
    id             uuid NOT NULL DEFAULT gen_random_uuid(),
    -- The uncompressed size of the stream so far, and of this batch.
    end_bytes      bigint NOT NULL,
    bytes          integer NOT NULL,
    events         integer NOT NULL,
    -- When its first transaction committed.
    stamped_at     timestamptz NOT NULL,
    -- The coverage after this batch: whole stamps, and the first events of one more.
    covered        int8multirange NOT NULL,
    partial_stamp  bigint,
    partial_events bigint NOT NULL,
    -- NULL once delivered. The newest delivered row stays, for its coverage and its id.
    body           bytea
) WITH (
    toast_tuple_target = 8160,
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0,
    toast.autovacuum_vacuum_scale_factor = 0, toast.autovacuum_vacuum_threshold = 2000,
    toast.autovacuum_vacuum_cost_delay = 0
);
ALTER TABLE outbox._batches ALTER body SET STORAGE EXTERNAL;
SELECT pg_extension_config_dump('outbox._batches', '');

-- The last batch that ends at or before a position, or a row of NULLs.
CREATE FUNCTION outbox._batch_until(until bigint) RETURNS outbox._batches LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    batch outbox._batches;
BEGIN
    SELECT end_position, id, end_bytes, bytes, events, stamped_at, covered, partial_stamp, partial_events, NULL
    INTO batch FROM outbox._batches WHERE end_position <= until ORDER BY end_position DESC LIMIT 1;
    RETURN batch;
END $$;

CREATE FUNCTION outbox._newest_batch() RETURNS outbox._batches LANGUAGE sql STABLE
RETURN outbox._batch_until(9223372036854775807);

CREATE FUNCTION outbox._delivered_batch() RETURNS outbox._batches LANGUAGE sql STABLE
RETURN outbox._batch_until((SELECT max(acknowledged) FROM outbox._stream));

CREATE FUNCTION outbox._uncovered(covered int8multirange) RETURNS int8multirange LANGUAGE sql IMMUTABLE
RETURN '{[1,)}'::int8multirange - coalesce(covered, '{}');

CREATE FUNCTION outbox.pause() RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'UPDATE outbox._stream SET paused = true';

CREATE FUNCTION outbox.resume() RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'UPDATE outbox._stream SET paused = false, advanced_at = now()';

GRANT EXECUTE ON FUNCTION outbox.pause, outbox.resume TO outbox_admin;
