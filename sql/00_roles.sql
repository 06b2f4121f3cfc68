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

-- A schema that existed may be open to all, and who can create in it can overload emit().
REVOKE ALL ON SCHEMA outbox FROM PUBLIC;

-- ALTER DEFAULT PRIVILEGES may give others rights on all that a superuser creates. Here they would let an
-- application read every event, or change the modules.
CREATE FUNCTION outbox._revoke_default_grants(catalog regclass, object oid) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', name, coalesce(quote_ident(rolname), 'PUBLIC'))
        FROM (
            SELECT 'TABLE ' || oid::regclass, relacl, relowner FROM pg_class WHERE (tableoid, oid) = (catalog, object)
            UNION ALL
            SELECT 'ROUTINE ' || oid::regprocedure, proacl, proowner FROM pg_proc WHERE (tableoid, oid) = (catalog, object)
            UNION ALL
            -- A schema that existed keeps the grants that were made on purpose.
            SELECT 'SCHEMA ' || oid::regnamespace, nspacl, nspowner FROM pg_namespace
            WHERE (tableoid, oid) = (catalog, object) AND EXISTS (SELECT FROM pg_default_acl WHERE defaclobjtype = 'n')
        ) AS created (name, acl, owner), aclexplode(acl) LEFT JOIN pg_roles ON pg_roles.oid = grantee
        WHERE grantee <> owner AND grantee IN (SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl)
            AND (rolname IN ('outbox_emitter', 'outbox_relay', 'outbox_monitor', 'outbox_admin')) IS NOT TRUE
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
