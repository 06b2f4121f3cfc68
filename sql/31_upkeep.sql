-- The keeper calls these between batches, each in a transaction of its own. None waits for a
-- lock: what is busy now is done in a later round.

-- Numbers come from the clock, so that a restored segment does not collide with a new one.
CREATE FUNCTION outbox._add_segment() RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    added bigint := greatest(
        (SELECT max(number) + 1 FROM outbox._segments), (extract(epoch FROM clock_timestamp()) * 1000)::bigint);
BEGIN
    -- CREATE TABLE ... PARTITION OF would lock the parent exclusively; ATTACH does not.
    -- Rows are never updated, and a segment is dropped whole, so vacuum has nothing to gain.
    EXECUTE format($sql$
        CREATE TABLE outbox.events_%1$s (LIKE outbox.events INCLUDING STORAGE INCLUDING COMPRESSION INCLUDING CONSTRAINTS)
            USING heap WITH (autovacuum_enabled = false, vacuum_truncate = false, toast_tuple_target = 8160);
        ALTER TABLE outbox.events_%1$s REPLICA IDENTITY FULL;
        ALTER TABLE outbox.events ATTACH PARTITION outbox.events_%1$s FOR VALUES IN (%1$s);
        CREATE TABLE outbox._stamps_%1$s (LIKE outbox._stamps, PRIMARY KEY (stamp, first_ordinal))
            USING heap WITH (autovacuum_enabled = false, vacuum_truncate = false);
        ALTER TABLE outbox._stamps ATTACH PARTITION outbox._stamps_%1$s FOR VALUES IN (%1$s);
    $sql$, added);
    PERFORM outbox._revoke_default_grants('pg_class', format('outbox.%s_%s', name, added)::regclass)
    FROM unnest('{events, _stamps}'::text[]) AS name;
    INSERT INTO outbox._segments (number, stamp_floor) VALUES (added, outbox._last_stamp());
    RETURN added;
END $$;

CREATE FUNCTION outbox._roll_over(max_bytes bigint, retention_seconds bigint) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms'
AS $$
DECLARE
    max_age interval := least(greatest(retention_seconds / 8, 5), 86400) * interval '1 second';
    newest outbox._segments;
    events regclass;
BEGIN
    SELECT * INTO newest FROM outbox._segments ORDER BY number DESC LIMIT 1;
    events := format('outbox.events_%s', newest.number);
    -- Age counts only while delivery keeps up, or an outage would leave a trail of tiny segments.
    IF pg_table_size(events) >= max_bytes OR (
        newest.opened_at <= now() - max_age AND pg_relation_size(events) > 0
        AND (SELECT count(*) FROM outbox._segments WHERE NOT delivered) <= 2
    ) THEN
        PERFORM outbox._add_segment();
    END IF;
EXCEPTION WHEN lock_not_available THEN
    NULL;
END $$;

CREATE FUNCTION outbox._segment_bytes(number bigint) RETURNS bigint LANGUAGE sql
RETURN pg_total_relation_size(to_regclass('outbox.events_' || number::text))
    + pg_total_relation_size(to_regclass('outbox._stamps_' || number::text));

-- emit() looks for a newer segment after it has locked one. So an older segment that nobody has
-- locked for writing will never be written again.
CREATE FUNCTION outbox._seal_segments() RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms'
AS $$
DECLARE
    older bigint;
BEGIN
    FOR older IN
        SELECT number FROM outbox._segments
        WHERE sealed_at IS NULL AND number < (SELECT max(number) FROM outbox._segments)
    LOOP
        BEGIN
            EXECUTE format($sql$
                LOCK outbox.events_%1$s IN SHARE MODE NOWAIT;
                UPDATE outbox._segments
                SET sealed_at = now(), bytes = outbox._segment_bytes(number),
                    last_stamp = (SELECT coalesce(max(stamp), 0) FROM outbox._stamps_%1$s)
                WHERE number = %1$s;
            $sql$, older);
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
    END LOOP;
END $$;

-- A segment is delivered when its every stamp is in an acknowledged batch.
CREATE FUNCTION outbox._mark_delivered() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    undelivered int8multirange := outbox._uncovered((outbox._delivered_batch()).covered);
BEGIN
    IF EXISTS (SELECT FROM outbox._segments WHERE sealed_at IS NOT NULL AND NOT delivered) THEN
        UPDATE outbox._segments SET delivered = true
        WHERE NOT delivered
            AND last_stamp < (SELECT coalesce(min(stamp), 9223372036854775807) FROM outbox._runs(undelivered, 0, 1));
    END IF;
END $$;

CREATE FUNCTION outbox._remove_segment(number bigint, archive boolean) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    EXECUTE format('LOCK ONLY outbox.events, ONLY outbox._stamps, outbox.events_%1$s, outbox._stamps_%1$s NOWAIT', number);
    EXECUTE format(CASE WHEN archive THEN $sql$
        ALTER TABLE outbox.events DETACH PARTITION outbox.events_%1$s;
        ALTER TABLE outbox.events_%1$s RENAME TO archived_events_%1$s;
        ALTER TABLE outbox.archived_events_%1$s RESET (autovacuum_enabled, vacuum_truncate);
        GRANT SELECT ON outbox.archived_events_%1$s TO outbox_admin;
    $sql$ ELSE 'DROP TABLE outbox.events_%1$s' END, number);
    EXECUTE format('DROP TABLE outbox._stamps_%1$s; DELETE FROM outbox._segments WHERE number = %1$s', number);
    DELETE FROM outbox._discarded WHERE discarded_at < (SELECT min(opened_at) FROM outbox._segments);
END $$;

-- Removes at most one delivered segment: the oldest that is past the retention or over the cap.
CREATE FUNCTION outbox._drop_segment(retention_seconds bigint) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms'
AS $$
DECLARE
    cap bigint := nullif(pg_size_bytes(current_setting('outbox.max_retained_size')), -1);
    oldest record;
BEGIN
    PERFORM outbox._mark_delivered();
    SELECT number, sealed_at <= now() - retention_seconds * interval '1 second' AS expired, sum(bytes) OVER () AS retained
    INTO oldest FROM outbox._segments WHERE delivered ORDER BY sealed_at, number LIMIT 1;
    IF (oldest.expired OR oldest.retained > cap) IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM outbox._remove_segment(oldest.number, current_setting('outbox.archive')::boolean);
    IF NOT oldest.expired THEN
        RAISE LOG 'removed outbox.events_% early, to keep within outbox.max_retained_size', oldest.number;
    END IF;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Returns where to begin next time, so that rows that vacuum cannot remove yet are passed only once.
CREATE FUNCTION outbox._prune_batches(from_position bigint) RETURNS bigint LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    delivered bigint := (outbox._delivered_batch()).end_position;
BEGIN
    IF delivered IS NULL OR delivered = from_position THEN
        RETURN from_position;
    END IF;
    DELETE FROM outbox._batches WHERE end_position >= from_position AND end_position < delivered;
    UPDATE outbox._batches SET body = NULL WHERE end_position = delivered AND body IS NOT NULL;
    RETURN delivered;
EXCEPTION WHEN lock_not_available THEN
    RETURN from_position;
END $$;

-- A script that resets every sequence would make new transactions look batched already. They
-- fail at commit instead, on the segment's floor or its primary key, until this has run.
CREATE FUNCTION outbox._repair_sequence() RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms'
AS $$
DECLARE
    used bigint := greatest(
        upper((outbox._newest_batch()).covered) - 1, (SELECT max(stamp_floor) FROM outbox._segments));
BEGIN
    IF outbox._last_stamp() < used THEN
        RAISE WARNING 'the sequence outbox._stamp was reset; moving it forward again';
        PERFORM setval('outbox._stamp', greatest(used, (SELECT max(stamp) FROM outbox._stamps)));
    END IF;
EXCEPTION WHEN lock_not_available THEN
    NULL;
END $$;
