-- What a relay calls to take the lease, fetch batches and acknowledge them. Each call names the
-- relay's lease and fails once that is stale. The relay's sessions run under READ COMMITTED.

CREATE FUNCTION outbox._protocol() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 1;

-- The relay's messages may quote anything, and must be storable in any database encoding.
CREATE FUNCTION outbox._message(utf8 bytea) RETURNS text LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN convert_from(utf8, 'UTF8');
EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
    RETURN encode(utf8, 'escape');
END $$;

-- A killed relay's connection ends at once; a frozen one only stops reporting.
CREATE FUNCTION outbox._lease_is_live(stream outbox._stream) RETURNS boolean LANGUAGE sql
RETURN stream.lease IS NOT NULL AND stream.reported_at > clock_timestamp() - interval '10 seconds'
    AND EXISTS (SELECT FROM pg_stat_get_activity(stream.relay_pid) WHERE backend_start = stream.relay_backend_start);

CREATE FUNCTION outbox._leased_stream(held uuid) RETURNS outbox._stream LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    stream outbox._stream;
BEGIN
    SELECT * INTO stream FROM outbox._stream WHERE lease = held AND server_start = pg_postmaster_start_time();
    IF NOT FOUND OR EXISTS (SELECT FROM outbox._foreign_markers()) THEN
        RAISE 'this relay no longer holds the lease' USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    RETURN stream;
END $$;

-- Also keeps the lease from changing hands until the caller's writes are committed.
CREATE FUNCTION outbox._lock_lease(held uuid) RETURNS outbox._stream LANGUAGE sql
BEGIN ATOMIC
    SELECT FROM outbox._stream FOR KEY SHARE;
    SELECT outbox._leased_stream(held);
END;

-- Gives the lease and the stream's id, or else the reason to stand by.
CREATE FUNCTION outbox._acquire(
    wanted uuid, name bytea, OUT stream_id uuid, OUT server text, OUT standby_reason text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    stream outbox._stream;
BEGIN
    -- A deadlock, as with DROP EXTENSION, fails whoever looks for it first. Let that be the relay.
    PERFORM set_config('deadlock_timeout', '100ms', false);
    PERFORM outbox._wake_launcher();
    IF EXISTS (SELECT FROM outbox._foreign_markers()) THEN
        standby_reason := 'the database is being restored';
        RETURN;
    END IF;
    SELECT * INTO STRICT stream FROM outbox._stream;
    IF NOT outbox._lease_is_live(stream) THEN
        SELECT * INTO STRICT stream FROM outbox._stream FOR UPDATE;
        PERFORM pg_stat_clear_snapshot();
    END IF;
    IF outbox._lease_is_live(stream) THEN
        standby_reason := format('the relay %s holds the lease', stream.relay);
        RETURN;
    END IF;
    -- A copy of a stream that no relay has served, as from a template, is a stream of its own.
    stream_id := CASE WHEN stream.relay IS NULL AND stream.created_in <> outbox._database_identity()
        THEN gen_random_uuid() ELSE stream.id END;
    UPDATE outbox._stream
    SET id = stream_id, lease = wanted, server_start = pg_postmaster_start_time(), reported_at = clock_timestamp(),
        relay = outbox._message(name), relay_pid = pg_backend_pid(),
        relay_backend_start = (SELECT backend_start FROM pg_stat_get_activity(pg_backend_pid()));
    -- A physical clone has the same identity, but not the same start time.
    server := format('%s/%s', outbox._database_identity(), extract(epoch FROM pg_postmaster_start_time()));
END $$;

-- Decides where delivery goes on, given the cursor that Kafka has, or NULLs.
CREATE FUNCTION outbox._resume(
    held uuid, cursor_position bigint, cursor_batch uuid, cursor_round uuid, cursor_parked bigint,
    OUT resume_position bigint, OUT resume_batch uuid, OUT warning text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    stream outbox._stream := outbox._lock_lease(held);
BEGIN
    resume_position := stream.acknowledged;
    IF cursor_position IS NULL AND resume_position > 0 THEN
        warning := format('Kafka has no cursor for this stream, so delivery resumed from the database''s '
            'acknowledgement at position %s', resume_position);
    ELSIF cursor_position > resume_position THEN
        IF cursor_batch = (SELECT id FROM outbox._batches WHERE end_position >= cursor_position ORDER BY end_position LIMIT 1)
            -- A backup can have the batch and lack the dead letters that were parked from it.
            AND cursor_parked <= greatest(stream.acknowledged, stream.parked)
        THEN
            resume_position := cursor_position;
        ELSE
            warning := format('history was rewound: this database lacks what led to Kafka''s cursor at position %s, so '
                'delivery resumed from position %s and some events may repeat', cursor_position, resume_position);
        END IF;
    END IF;
    SELECT id INTO resume_batch FROM outbox._batches WHERE end_position >= resume_position ORDER BY end_position LIMIT 1;
    UPDATE outbox._stream SET acknowledged = resume_position, parked = least(parked, resume_position),
        notice = coalesce(warning, notice), noticed_at = CASE WHEN warning IS NULL THEN noticed_at ELSE now() END;

    DELETE FROM outbox._dead_letters WHERE position > resume_position OR round = cursor_round;
    UPDATE outbox._dead_letters SET round = NULL WHERE round IS NOT NULL;
    DELETE FROM outbox._holds AS hold WHERE NOT EXISTS (SELECT FROM outbox._dead_letters WHERE aggregate = hold.aggregate);
END $$;

-- Acknowledges, renews the lease or gives it up, and says what the relay should know.
CREATE FUNCTION outbox._report(
    held uuid, delivered bigint, relay_problem bytea, releasing boolean, relay_cause text DEFAULT NULL,
    OUT chain_version bigint, OUT has_retries boolean
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    stream outbox._stream := outbox._leased_stream(held);
BEGIN
    UPDATE outbox._stream
    SET acknowledged = greatest(acknowledged, delivered), problem = outbox._message(relay_problem), cause = relay_cause,
        advanced_at = CASE WHEN delivered > acknowledged THEN clock_timestamp() ELSE advanced_at END,
        reported_at = clock_timestamp(), lease = CASE WHEN NOT releasing THEN held END
    WHERE lease = held;
    IF NOT FOUND THEN
        PERFORM outbox._leased_stream(held);
    END IF;
    chain_version := outbox._chain_version();
    has_retries := NOT stream.paused AND EXISTS (SELECT FROM outbox._holds WHERE state <> 'held');
END $$;

-- The batches after a position, waiting briefly for the first. A NULL position asks for the newest batch.
CREATE FUNCTION outbox._fetch(held uuid, after bigint, max_bytes integer, wait_milliseconds integer, durable boolean)
RETURNS TABLE (end_position bigint, id uuid, body bytea, chain_version bigint, age_seconds float8)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET deadlock_timeout = '100ms'
AS $$
DECLARE
    batch record;
    bytes bigint := 0;
    last_position bigint;
BEGIN
    -- The long wait comes before any lock is taken.
    IF after IS NULL THEN
        after := (outbox._newest_batch()).end_position - 1;
    ELSE
        PERFORM outbox._await_batch(after, wait_milliseconds);
    END IF;
    FOR batch IN
        SELECT b.end_position, b.bytes FROM outbox._batches AS b WHERE b.end_position > after ORDER BY 1 LIMIT 1000
    LOOP
        last_position := batch.end_position;
        bytes := bytes + batch.bytes;
        EXIT WHEN bytes >= max_bytes;
    END LOOP;
    -- All that follows has a later snapshot than the choice of batches: it sees any pause() or
    -- enable_module() that committed before their events did.
    IF (outbox._leased_stream(held)).paused OR last_position IS NULL THEN
        RETURN;
    END IF;
    -- The events are flushed, but their batch may not be. One that a crash or a failover lost would
    -- be made again under another id, and sent twice.
    IF outbox._await_standbys(least(wait_milliseconds, 400), flush_first => durable) THEN
        RETURN QUERY
        SELECT b.end_position, b.id, b.body, (SELECT outbox._chain_version()),
            date_part('epoch', clock_timestamp() - b.stamped_at)
        FROM outbox._batches AS b
        WHERE b.end_position > after AND b.end_position <= last_position AND b.body IS NOT NULL ORDER BY 1;
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION
    outbox._protocol, outbox._acquire, outbox._resume, outbox._report, outbox._fetch, outbox._await_standbys
TO outbox_relay;
