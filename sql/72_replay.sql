-- A replay appends copies of stored events to the stream, so they are delivered as any event is:
-- once, in order, and through the current modules. A copy is never copied again.

-- Where a chosen event is, and its number among those chosen. The row is read only when it is
-- copied, so that an event erased in between stays erased.
CREATE TYPE outbox._place AS (number bigint, segment bigint, tuple tid, txn bigint, ordinal bigint);

-- The events that were emitted in a time, numbered in commit order. A NULL filter matches all.
CREATE FUNCTION outbox._choose_events(
    since timestamptz, until timestamptz, aggregate_type text, aggregate_id text, event_type text
) RETURNS TABLE (place outbox._place, state text) LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan SET enable_nestloop = off SET jit = off
AS $$
#variable_conflict use_variable
DECLARE
    delivered outbox._batches := outbox._delivered_batch();
    segments bigint[] := array(SELECT s.number FROM outbox._segments AS s WHERE s.sealed_at IS NULL OR s.sealed_at >= since);
BEGIN
    IF (since <= until) IS NOT TRUE THEN
        RAISE 'since and until are not a range of time' USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = format('They are %L and %L.', since, until),
            HINT = 'Pass the earlier time first. ''-infinity'' is the oldest stored event.';
    END IF;
    RETURN QUERY
    SELECT (row_number() OVER (ORDER BY run.stamp, e.ordinal), e.segment, e.ctid, e.txn, e.ordinal)::outbox._place,
        coalesce(u.state, outbox._flow_state(run.stamp, e.ordinal, delivered))
    FROM outbox.events AS e
        JOIN outbox._stamps AS run ON (run.segment, run.txn) = (e.segment, e.txn)
        LEFT JOIN outbox._undelivered AS u
            ON (u.id, u.created_at, u.aggregate, u.replay)
                = (e.id, e.created_at, outbox._aggregate_key(e.aggregate_type, e.aggregate_id), '')
    WHERE e.segment = ANY (segments) AND run.segment = ANY (segments) AND run.is_last
        AND e.created_at >= since AND e.created_at < until AND outbox._replay_of(e.headers) IS NULL
        AND (aggregate_type IS NULL OR e.aggregate_type = aggregate_type)
        AND (aggregate_id IS NULL OR (hashtext(e.aggregate_id), e.aggregate_id) = (hashtext(aggregate_id), aggregate_id))
        AND (event_type IS NULL OR e.event_type = event_type)
    ORDER BY run.stamp, e.ordinal;
END $$;

-- Those that are still there, in order.
CREATE FUNCTION outbox._events_at(places outbox._place[]) RETURNS TABLE (number bigint, event outbox.events)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_nestloop = off SET jit = off
AS $$
DECLARE
    segments bigint[] := array(SELECT DISTINCT segment FROM unnest(places));
    tuples tid[] := array(SELECT tuple FROM unnest(places));
BEGIN
    RETURN QUERY
    SELECT place.number, e FROM unnest(places) AS place JOIN outbox.events AS e USING (segment, txn, ordinal)
    WHERE e.segment = ANY (segments) AND e.ctid = ANY (tuples) ORDER BY place.number;
END $$;

-- Pending and held events are included, or their aggregate would end on a copy of an older event.
CREATE FUNCTION outbox._is_replayable(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN state NOT IN ('dead', 'discarded');

CREATE FUNCTION outbox._append_copy(
    id text, aggregate_type text, aggregate_id text, event_type text, payload json, payload_bytes bytea, headers text,
    schema_version bigint, created_at timestamptz
) RETURNS void LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'append_copy_wrapper';

CREATE FUNCTION outbox._illegal_topic(utf8 bytea) RETURNS text LANGUAGE c IMMUTABLE STRICT
AS 'MODULE_PATHNAME', 'illegal_topic_wrapper';

-- A topic that Kafka refuses would make dead letters, and those would hold up the live events.
CREATE FUNCTION outbox._check_replay_topic(topic text) RETURNS void LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    reason text := outbox._illegal_topic(convert_to(topic, 'UTF8'));
BEGIN
    IF reason IS NOT NULL THEN
        RAISE 'events cannot be replayed to the topic %', quote_literal(left(topic, 300)) USING
            ERRCODE = 'invalid_parameter_value', HINT = format('Choose another: %s.', reason);
    END IF;
END $$;

CREATE FUNCTION outbox._copy_events(places outbox._place[], replayed_at timestamptz, topic text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    mark text := format('{"replay":{"at":"%s","topic":%s}',
        to_char(replayed_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), coalesce(to_json(topic), 'null'));
    e record;
    copies bigint := 0;
BEGIN
    PERFORM outbox._require_read_committed('a replay'), outbox._check_replay_topic(topic);
    -- erase() waits for this lock, since it cannot see copies that are not committed.
    LOCK outbox._discarded IN ROW SHARE MODE;
    FOR e IN SELECT (event).* FROM outbox._events_at(places) LOOP
        PERFORM outbox._append_copy(
            e.id, e.aggregate_type, e.aggregate_id, e.event_type, e.payload, e.payload_bytes,
            mark || CASE WHEN strpos(e.headers::text, '"') > 0
                THEN ',' || substr(e.headers::text, strpos(e.headers::text, '{') + 1) ELSE '}' END,
            e.schema_version, e.created_at);
        copies := copies + 1;
    END LOOP;
    RETURN copies;
END $$;

CREATE FUNCTION outbox.replay(
    since timestamptz, until timestamptz DEFAULT now(), aggregate_type text DEFAULT NULL,
    aggregate_id outbox.anytext DEFAULT NULL, event_type text DEFAULT NULL, topic text DEFAULT NULL,
    dry_run boolean DEFAULT false
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    replayed_at timestamptz := clock_timestamp();
    places outbox._place[];
    total bigint := 0;
BEGIN
    PERFORM outbox._check_replay_topic(topic);
    FOR places IN
        SELECT array_agg(place) FROM outbox._choose_events(since, until, aggregate_type, aggregate_id::text, event_type)
        WHERE outbox._is_replayable(state) GROUP BY (place).number / 1000 ORDER BY (place).number / 1000
    LOOP
        total := total + CASE WHEN dry_run IS NOT FALSE THEN cardinality(places)
            ELSE outbox._copy_events(places, replayed_at, topic) END;
    END LOOP;
    RETURN total;
END $$;
COMMENT ON FUNCTION outbox.replay IS 'Sends stored events again, with their ids and a replay header, and returns how many.';

GRANT EXECUTE ON FUNCTION
    outbox.replay, outbox._choose_events, outbox._events_at, outbox._is_replayable, outbox._check_replay_topic,
    outbox._illegal_topic, outbox._copy_events
TO outbox_admin;
-- `outbox verify` counts copies, and runs the chain.
GRANT EXECUTE ON FUNCTION outbox._replay_of TO outbox_admin;
GRANT SELECT ON outbox._chain TO outbox_admin;
