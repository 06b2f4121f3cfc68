\echo Use "CREATE EXTENSION outbox" to load this file. \quit

-- The schema may exist already. Its owner could replace what the workers run as a superuser.
DO $$
BEGIN
    IF NOT (SELECT rolsuper FROM pg_namespace JOIN pg_roles ON pg_roles.oid = nspowner WHERE nspname = 'outbox') THEN
        RAISE 'the schema "outbox" belongs to a role that is not a superuser' USING
            ERRCODE = 'insufficient_privilege',
            HINT = 'Rename that schema, or give it to a superuser with ALTER SCHEMA outbox OWNER TO.';
    END IF;
END $$;

-- Roles belong to the cluster, so another database may have made them, even at this moment.
DO $$
DECLARE
    role text;
BEGIN
    FOREACH role IN ARRAY '{outbox_emitter, outbox_relay, outbox_monitor, outbox_admin}'::text[] LOOP
        BEGIN
            EXECUTE format('CREATE ROLE %I', role);
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;
        END;
    END LOOP;
END $$;

GRANT USAGE ON SCHEMA outbox TO outbox_emitter, outbox_relay, outbox_monitor, outbox_admin;
