-- What became of stored events.

-- The time of the replay that made a copy, or NULL. extension/batch/src/replay.rs has the format.
CREATE FUNCTION outbox._replay_of(headers json) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN starts_with(headers::text, '{"replay":') THEN split_part(headers::text, '"', 6) END;

CREATE FUNCTION outbox._flow_state(stamp bigint, ordinal bigint, delivered outbox._batches) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN stamp <@ delivered.covered OR (stamp = delivered.partial_stamp AND ordinal < delivered.partial_events)
    THEN 'delivered' ELSE 'pending'
END;

-- The events that the acknowledgement has passed although they are not in Kafka.
CREATE VIEW outbox._undelivered AS
SELECT aggregate, id, created_at, coalesce(outbox._replay_of(headers), '') AS replay, error,
    CASE WHEN error IS NULL THEN 'held' ELSE 'dead' END AS state
FROM outbox._dead_letters
UNION ALL
SELECT aggregate, id, created_at, coalesce(outbox._replay_of(headers), ''), error, 'discarded' FROM outbox._discarded;

CREATE FUNCTION outbox.trace(aggregate_type text, aggregate_id outbox.anytext)
RETURNS TABLE (
    id text, event_type text, state text, error text, created_at timestamptz, committed_at timestamptz,
    replayed_at timestamptz
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
-- Partitions have no statistics, so the planner cannot be left to choose.
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_nestloop = off SET jit = off
AS $$
#variable_conflict use_variable
DECLARE
    delivered outbox._batches := outbox._delivered_batch();
    segments bigint[];
    places tid[];
    txns bigint[];
BEGIN
    PERFORM outbox._require_aggregate(aggregate_type, aggregate_id);
    SELECT array_agg(DISTINCT e.segment), array_agg(e.ctid), array_agg(DISTINCT e.txn) INTO segments, places, txns
    FROM outbox.events AS e
    WHERE hashtext(e.aggregate_id) = hashtext(aggregate_id::text)
        AND e.aggregate_id = aggregate_id::text AND e.aggregate_type = aggregate_type;
    RETURN QUERY
    SELECT e.id, e.event_type, coalesce(u.state, outbox._flow_state(run.stamp, e.ordinal, delivered)), u.error,
        e.created_at, run.stamped_at, outbox._replay_of(e.headers)::timestamptz
    FROM outbox.events AS e
        LEFT JOIN outbox._stamps AS run
            ON (run.segment, run.txn) = (e.segment, e.txn)
                AND run.is_last AND run.segment = ANY (segments) AND run.txn = ANY (txns)
        LEFT JOIN outbox._undelivered AS u
            ON (u.id, u.created_at, u.replay) = (e.id, e.created_at, coalesce(outbox._replay_of(e.headers), ''))
                AND u.aggregate = outbox._aggregate_key(aggregate_type, aggregate_id::text)
    WHERE e.segment = ANY (segments) AND e.ctid = ANY (places)
        AND e.aggregate_id = aggregate_id::text AND e.aggregate_type = aggregate_type
    ORDER BY run.stamp, e.ordinal;
END $$;
COMMENT ON FUNCTION outbox.trace IS 'One aggregate''s stored events in commit order, each with its state. It shows no payload.';

-- Indexes one closed segment for trace(), erase() and replay(), if there is one. The relay calls
-- this, since the keeper would hold up delivery meanwhile. The delay lets a burst of events end first.
CREATE FUNCTION outbox._index_segment() RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' SET max_parallel_maintenance_workers = 0
AS $$
DECLARE
    closed bigint := (
        SELECT max(number) FROM outbox._segments
        WHERE sealed_at < now() - interval '1 minute' AND to_regclass(format('outbox.events_%s_aggregate', number)) IS NULL);
BEGIN
    IF closed IS NULL OR EXISTS (SELECT FROM outbox._foreign_markers()) THEN
        RETURN false;
    END IF;
    -- A hash, because an index entry has a size limit and an id has none.
    EXECUTE format($sql$
        LOCK outbox.events_%1$s IN SHARE ROW EXCLUSIVE MODE NOWAIT;
        CREATE INDEX events_%1$s_aggregate ON outbox.events_%1$s (hashtext(aggregate_id));
        CREATE INDEX ON outbox._stamps_%1$s (txn) WHERE is_last;
        UPDATE outbox._segments SET bytes = outbox._segment_bytes(number) WHERE number = %1$s;
    $sql$, closed);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- `outbox tail` keeps the set of stamps that it has seen, and begins with all but the last few.
CREATE FUNCTION outbox._stamps_but_last(transactions bigint) RETURNS int8multirange
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN int8multirange(int8range(0, greatest(outbox._last_stamp() - transactions + 1, 1)));

CREATE FUNCTION outbox._next_stamps(seen int8multirange) RETURNS int8multirange
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT range_agg(int8range(stamp, stamp + 1)) FROM outbox._runs(outbox._uncovered(seen), 0, 1000));

-- Only for recent stamps, whose rows are still where emit() put them.
CREATE FUNCTION outbox._events_of(stamps int8multirange) RETURNS SETOF outbox.events
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    run outbox._stamps;
    first_place tid;
    end_place tid;
BEGIN
    FOR run IN SELECT * FROM outbox._runs(stamps, 0, 2147483647) LOOP
        first_place := format('(%s,0)', run.first_block);
        end_place := format('(%s,0)', run.first_block + run.blocks);
        RETURN QUERY
        SELECT * FROM outbox.events
        WHERE segment = run.segment AND ctid >= first_place AND ctid < end_place AND txn = run.txn
            AND ordinal >= run.first_ordinal AND ordinal < run.first_ordinal + run.events
        ORDER BY ordinal;
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION outbox.trace, outbox._stamps_but_last, outbox._next_stamps, outbox._events_of TO outbox_admin;
GRANT EXECUTE ON FUNCTION outbox._index_segment TO outbox_relay;
