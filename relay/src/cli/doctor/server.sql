-- What any user can see of the server, with or without the extension. A row without a remedy is good news.
WITH slots AS (
    SELECT slot_name, active, plugin = 'outbox' AS is_ours, database,
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - restart_lsn AS bytes
    FROM pg_replication_slots
), pinning AS (
    SELECT * FROM slots WHERE is_ours IS NOT TRUE AND (bytes >= 2 ^ 30 OR NOT active AND bytes IS NOT NULL)
), facts AS (
    SELECT
        -- Only a preloaded library has defined its settings when a session begins.
        EXISTS (SELECT FROM pg_settings WHERE name = 'outbox.workers') AS is_preloaded,
        current_setting('wal_level') AS wal_level,
        current_setting('max_replication_slots')::integer AS max_slots,
        (SELECT count(*) FROM slots WHERE (is_ours AND database = current_database()) IS NOT TRUE) AS other_slots,
        current_setting('is_superuser')::boolean AS is_superuser,
        (SELECT pg_has_role(oid, 'USAGE') FROM pg_roles WHERE rolname = 'outbox_relay') AS is_relay,
        (SELECT extversion FROM pg_extension WHERE extname = 'outbox') AS installed,
        (SELECT default_version FROM pg_available_extensions WHERE name = 'outbox') AS available
)
SELECT subject, is_fatal, CASE WHEN is_good THEN good ELSE bad END AS finding, CASE WHEN NOT is_good THEN remedy END AS remedy
FROM facts, LATERAL (VALUES
    ('database', true, NOT pg_is_in_recovery(),
        format('%s as %s on PostgreSQL %s, %s TLS', current_database(), current_user, current_setting('server_version'),
            (SELECT CASE WHEN bool_or(ssl) THEN 'with' ELSE 'without' END FROM pg_stat_ssl WHERE pid = pg_backend_pid())),
        'this server is a standby',
        'name the primary in --database-url, or list all hosts there'),
    ('preload', true, is_preloaded,
        'the library is preloaded',
        'the library is not preloaded, so nothing is delivered',
        'add outbox to shared_preload_libraries in postgresql.conf, then restart PostgreSQL'),
    ('wal_level', false, wal_level = 'logical',
        'logical',
        format('it is %s, so events are read from the table, which is slower', wal_level),
        'ALTER SYSTEM SET wal_level = logical; then restart PostgreSQL'),
    ('slots', false, other_slots < max_slots,
        format('others use %s of %s replication slots', other_slots, max_slots),
        'no replication slot is free, so events are read from the table, which is slower',
        format('ALTER SYSTEM SET max_replication_slots = %s; then restart PostgreSQL', max_slots + 4)),
    ('extension', installed IS NULL, coalesce(installed = available, false),
        format('version %s', installed),
        CASE WHEN available IS NULL THEN 'its files are not on the server'
            WHEN installed IS NULL THEN 'this database does not have it'
            ELSE format('the database has version %s, and the server''s files are %s', installed, available) END,
        CASE WHEN available IS NULL THEN 'run "make install PG_CONFIG=..." on the server'
            WHEN installed IS NULL THEN 'CREATE EXTENSION outbox;'
            ELSE 'ALTER EXTENSION outbox UPDATE;' END),
    ('grants', NOT is_superuser, coalesce(is_relay, false) AND NOT is_superuser,
        format('%s has outbox_relay', current_user),
        format(CASE WHEN is_superuser THEN '%s is a superuser, which a relay need not be'
            ELSE '%s lacks outbox_relay, so a relay cannot run as this user' END, current_user),
        CASE WHEN is_superuser THEN 'CREATE ROLE relay LOGIN IN ROLE outbox_relay; then connect as relay'
            ELSE format('GRANT outbox_relay TO %I;', current_user) END)
) AS checks (subject, is_fatal, is_good, good, bad, remedy)
UNION ALL
SELECT 'grants', true, format('%s has lost its right to call %s', grantee::regrole, objoid::regprocedure),
    format('GRANT EXECUTE ON FUNCTION %s TO %s;', objoid::regprocedure, grantee::regrole)
FROM pg_init_privs JOIN pg_proc ON pg_proc.oid = objoid, aclexplode(initprivs)
WHERE classoid = 'pg_proc'::regclass AND pronamespace = to_regnamespace('outbox')
    AND grantee IN (SELECT oid FROM pg_roles) AND NOT has_function_privilege(grantee, objoid, 'EXECUTE')
UNION ALL
SELECT 'triggers', false, format('writes to %s emit no events, since its trigger is disabled', tgrelid::regclass),
    format('ALTER TABLE %s ENABLE TRIGGER %I;', tgrelid::regclass, tgname)
FROM pg_trigger WHERE tgname IN ('_outbox_capture', '_outbox_adopt') AND tgenabled = 'D'
UNION ALL
SELECT 'other slots', false,
    format('the %s slot %s pins %s of WAL', CASE WHEN active THEN 'lagging' ELSE 'unused' END, slot_name, pg_size_pretty(bytes)),
    format('mend its consumer, or if it has none: SELECT pg_drop_replication_slot(%L);', slot_name)
FROM pinning
UNION ALL
SELECT 'other slots', false, 'none pins WAL', NULL WHERE NOT EXISTS (SELECT FROM pinning)
