-- Removing events before their time: one aggregate's, or all that are delivered.

-- The batch with the aggregate's entries blanked, or NULL if it has none. The names are in UTF-8.
CREATE FUNCTION outbox._erase_from_batch(body bytea, aggregate_type bytea, aggregate_id bytea) RETURNS bytea
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'erase_from_batch_wrapper';

-- Keeps the keeper between two of its transactions until this one ends.
CREATE FUNCTION outbox._exclude_keeper() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'exclude_keeper_wrapper';

-- Has the excluded keeper give up its decoder and read the table, which blanks the rows that are gone.
CREATE FUNCTION outbox._distrust_decoder() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'distrust_decoder_wrapper';

CREATE FUNCTION outbox.erase(aggregate_type text, aggregate_id outbox.anytext) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan
SET jit = off
AS $$
#variable_conflict use_variable
DECLARE
    aggregate bytea := outbox._aggregate_key(aggregate_type, aggregate_id::text);
    of_aggregate text := 'hashtext(aggregate_id) = hashtext($2) AND aggregate_id = $2 AND aggregate_type = $1';
    erased bigint;
    txns bigint[];
    relay_has_copies boolean := false;
    batch record;
    blanked bytea;
    archive regclass;
    archived bigint;
BEGIN
    PERFORM outbox._require_read_committed('outbox.erase()'), outbox._require_aggregate(aggregate_type, aggregate_id);
    -- Waits for replays, and only then stops the keeper.
    LOCK outbox._discarded IN EXCLUSIVE MODE;
    PERFORM outbox._exclude_keeper();

    EXECUTE format(
        'WITH gone AS (DELETE FROM outbox.events WHERE %s RETURNING txn) SELECT count(*), array_agg(DISTINCT txn) FROM gone',
        of_aggregate) INTO erased, txns USING aggregate_type, aggregate_id::text;
    -- The decoder reads the WAL, which still has the rows. This transaction's own have no stamp yet.
    IF EXISTS (
        SELECT FROM unnest(txns) AS txn
        WHERE (txn >> 32) & 4294967295 = pg_current_xact_id()::xid::text::bigint
        UNION ALL
        SELECT FROM outbox._runs(outbox._uncovered((outbox._newest_batch()).covered), 0, 2147483647) AS run
        WHERE erased > 0 AND run.txn = ANY (txns)
    ) THEN
        PERFORM outbox._distrust_decoder();
    END IF;

    FOR archive IN
        SELECT oid FROM pg_class
        WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'r' AND relname ~ '^archived_events_\d+$'
    LOOP
        EXECUTE format('DELETE FROM %s WHERE %s', archive, of_aggregate) USING aggregate_type, aggregate_id::text;
        GET DIAGNOSTICS archived = ROW_COUNT;
        erased := erased + archived;
    END LOOP;

    FOR batch IN SELECT b.end_position, b.body FROM outbox._batches AS b WHERE b.body IS NOT NULL LOOP
        blanked := outbox._erase_from_batch(
            batch.body, convert_to(aggregate_type, 'UTF8'), convert_to(aggregate_id::text, 'UTF8'));
        CONTINUE WHEN blanked IS NULL;
        UPDATE outbox._batches AS b SET body = blanked WHERE b.end_position = batch.end_position;
        relay_has_copies := relay_has_copies OR batch.end_position > (SELECT max(s.acknowledged) FROM outbox._stream AS s);
    END LOOP;

    -- Without its lease the relay can park nothing, and starts over with nothing fetched and no holds.
    IF relay_has_copies OR EXISTS (SELECT FROM outbox._holds AS hold WHERE hold.aggregate = aggregate) THEN
        PERFORM FROM outbox._stream FOR UPDATE;
        UPDATE outbox._stream SET lease = NULL;
        DELETE FROM outbox._dead_letters AS letter WHERE letter.aggregate = aggregate;
        DELETE FROM outbox._holds AS hold WHERE hold.aggregate = aggregate;
    END IF;
    DELETE FROM outbox._discarded AS letter WHERE letter.aggregate = aggregate;
    RETURN erased;
END $$;
COMMENT ON FUNCTION outbox.erase IS 'Removes an aggregate''s events, delivered or not, and returns how many.';

CREATE FUNCTION outbox.purge() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '5s'
AS $$
DECLARE
    newest bigint;
    segment outbox._segments;
    freed bigint := 0;
BEGIN
    PERFORM outbox._require_read_committed('outbox.purge()'), outbox._exclude_keeper();
    LOCK ONLY outbox.events, ONLY outbox._stamps;
    SELECT max(number) INTO newest FROM outbox._segments;
    IF pg_relation_size(format('outbox.events_%s', newest)) > 0 AND NOT EXISTS (SELECT FROM outbox._foreign_markers()) THEN
        BEGIN
            PERFORM outbox._add_segment();
        EXCEPTION WHEN disk_full THEN
            RAISE WARNING 'the disk has no room for a new partition, so the newest stays; call outbox.purge() again';
        END;
    END IF;
    PERFORM outbox._seal_segments();
    PERFORM outbox._mark_delivered();
    FOR segment IN SELECT * FROM outbox._segments WHERE delivered LOOP
        PERFORM outbox._remove_segment(segment.number, archive => false);
        freed := freed + segment.bytes;
    END LOOP;
    RETURN freed;
EXCEPTION WHEN lock_not_available THEN
    RAISE 'outbox.events is in use, so nothing was purged' USING
        ERRCODE = 'lock_not_available',
        HINT = 'End the pg_dump or the open transaction that has read it; pg_locks names the process.';
END $$;
COMMENT ON FUNCTION outbox.purge IS 'Drops every partition whose events are all delivered, and returns the bytes freed.';

GRANT EXECUTE ON FUNCTION outbox.erase, outbox.purge TO outbox_admin;
