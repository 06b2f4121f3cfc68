-- What is committed and in no batch yet. Past 10,000 runs the rest is estimated from their average.
CREATE FUNCTION outbox._unbatched(
    newest outbox._batches, OUT events bigint, OUT bytes bigint, OUT stamped_at timestamptz
) LANGUAGE sql
BEGIN ATOMIC
    SELECT coalesce(events * scale, 0)::bigint, coalesce(bytes * scale, 0)::bigint, stamped_at
    FROM (
        SELECT sum(events) FILTER (WHERE pending) AS events, sum(bytes) FILTER (WHERE pending) AS bytes,
            min(stamped_at) AS stamped_at,
            CASE WHEN count(*) < 10000 THEN 1
                ELSE 1 + (outbox._last_stamp() - max(stamp))::numeric / count(DISTINCT stamp) END AS scale
        FROM outbox._runs(outbox._uncovered(newest.covered), 0, 10000),
            LATERAL (SELECT stamp IS DISTINCT FROM newest.partial_stamp OR first_ordinal >= newest.partial_events)
                AS run (pending)
    ) AS counted;
END;

CREATE FUNCTION outbox._status(
    OUT state text, OUT cause text, OUT problem text,
    OUT pending_events bigint, OUT oldest_pending_age interval, OUT backlog_bytes bigint, OUT retained_wal_bytes bigint,
    OUT table_bytes bigint, OUT dead_letters bigint, OUT held_events bigint, OUT delivered_events bigint,
    OUT reader text, OUT reader_reason text, OUT relay text, OUT notice text, OUT noticed_at timestamptz,
    OUT stuck_sagas bigint
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    workers json := outbox._workers();
    newest outbox._batches := outbox._newest_batch();
    stream outbox._stream;
    unbatched record;
    next record;
    blockers integer[];
BEGIN
    SELECT * INTO stream FROM outbox._stream ORDER BY acknowledged DESC LIMIT 1;
    SELECT * INTO unbatched FROM outbox._unbatched(newest);
    SELECT end_bytes - bytes AS start_bytes, stamped_at INTO next FROM outbox._batches
    WHERE end_position > stream.acknowledged ORDER BY end_position LIMIT 1;

    delivered_events := stream.acknowledged;
    pending_events := coalesce(newest.end_position - stream.acknowledged, 0) + unbatched.events;
    backlog_bytes := coalesce(newest.end_bytes - next.start_bytes, 0) + unbatched.bytes;
    oldest_pending_age := clock_timestamp() - least(next.stamped_at, unbatched.stamped_at);
    retained_wal_bytes := workers ->> 'retained_wal_bytes';
    SELECT sum(coalesce(bytes, outbox._segment_bytes(number))) INTO table_bytes FROM outbox._segments;
    SELECT dead, held INTO dead_letters, held_events FROM outbox._dead_letter_totals(stream.acknowledged);
    stuck_sagas := outbox._stuck_sagas();
    reader := workers ->> 'reader';
    reader_reason := workers ->> 'reader_reason';
    notice := stream.notice;
    noticed_at := stream.noticed_at;
    PERFORM pg_stat_clear_snapshot();
    relay := CASE WHEN outbox._lease_is_live(stream) THEN stream.relay END;
    IF unbatched.stamped_at < clock_timestamp() - interval '3 seconds' THEN
        SELECT pg_blocking_pids(pid) INTO blockers FROM pg_stat_activity
        WHERE backend_type = 'outbox keeper' AND datname = current_database() AND wait_event_type = 'Lock';
    END IF;

    IF pg_is_in_recovery() THEN
        cause := 'standby';
        problem := 'this server is a standby; events are delivered from its primary';
    ELSIF workers ->> 'off' IS NOT NULL THEN
        cause := 'workers_off';
        problem := workers ->> 'off';
    ELSIF EXISTS (SELECT FROM outbox._foreign_markers()) THEN
        cause := 'restoring';
        problem := 'delivery waits for a restore to end, or after a schema-only restore for the first event';
    ELSIF workers ->> 'problem' IS NOT NULL THEN
        cause := 'keeper';
        problem := workers ->> 'problem';
    ELSIF reader IS NULL THEN
        cause := 'workers_off';
        problem := 'the keeper is about to start, or this database is a template';
    ELSIF stream.paused THEN
        cause := 'paused';
        problem := 'delivery is paused; call outbox.resume()';
    ELSIF NOT (workers ->> 'has_standbys')::boolean THEN
        cause := 'synchronous_standby';
        problem := format('too few synchronous standbys are connected (synchronous_standby_names = %L)',
            current_setting('synchronous_standby_names'));
    ELSIF stream.problem IS NOT NULL AND stream.reported_at > clock_timestamp() - interval '10 seconds' THEN
        cause := coalesce(stream.cause, 'other');
        problem := stream.problem;
    ELSIF relay IS NULL THEN
        cause := 'no_relay';
        problem := concat('no relay is connected; start "outbox relay"', '. The last one said: ' || stream.problem);
    ELSIF NOT outbox._await_standbys(1000) THEN
        cause := 'synchronous_standby';
        problem := 'a synchronous standby is connected but does not confirm WAL';
    ELSIF blockers <> '{}' THEN
        cause := 'keeper';
        problem := format('the keeper waits for a lock; end the transaction of process %s', array_to_string(blockers, ', '));
    -- Whatever else may hang, with no error to show for it.
    ELSIF least(oldest_pending_age, clock_timestamp() - greatest(stream.advanced_at, stream.relay_backend_start))
        > interval '1 minute' AND pending_events > 0
    THEN
        cause := 'other';
        problem := format('events are pending, and the relay %s has delivered none for over a minute', relay);
    END IF;
    state := CASE
        WHEN cause IS NULL THEN 'ok'
        WHEN cause IN ('standby', 'workers_off', 'restoring', 'paused', 'no_relay') THEN cause
        ELSE 'stalled'
    END;
END $$;

CREATE VIEW outbox.status AS SELECT * FROM outbox._status();
COMMENT ON VIEW outbox.status IS 'Whether events flow, what is pending, and why. It shows no payload.';

GRANT EXECUTE ON FUNCTION outbox._status TO outbox_monitor, outbox_admin, outbox_relay;
GRANT SELECT ON outbox.status TO outbox_monitor, outbox_admin, outbox_relay;
