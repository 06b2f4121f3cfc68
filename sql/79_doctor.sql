-- What "outbox doctor" needs and its user may not read.
CREATE FUNCTION outbox._doctor_facts(OUT stream_id uuid, OUT topics text[], OUT busy_workers integer)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT (SELECT id FROM outbox._stream ORDER BY acknowledged DESC LIMIT 1),
        array(SELECT name FROM outbox._topics),
        -- A background worker names its own type, so they are what is left.
        (SELECT count(*)::integer FROM pg_stat_get_activity(NULL) WHERE backend_type <> ALL ('{
            archiver, autovacuum launcher, autovacuum worker, background writer, checkpointer, client backend, io worker,
            slotsync worker, startup, walreceiver, walsender, walsummarizer, walwriter}'));
END;

GRANT EXECUTE ON FUNCTION outbox._doctor_facts TO outbox_relay, outbox_admin;
