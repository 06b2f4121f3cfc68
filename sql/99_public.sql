REVOKE ALL ON ALL ROUTINES IN SCHEMA outbox FROM PUBLIC;
REVOKE ALL ON ALL TABLES IN SCHEMA outbox FROM PUBLIC;
REVOKE ALL ON ALL SEQUENCES IN SCHEMA outbox FROM PUBLIC;

SELECT outbox._revoke_default_grants(classid, objid) FROM pg_depend
WHERE deptype = 'e' AND refclassid = 'pg_extension'::regclass
    AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'outbox');
SELECT outbox._revoke_default_grants('pg_namespace', 'outbox'::regnamespace),
    outbox._revoke_default_grants('pg_class', format('outbox._installed_%s', number)::regclass)
FROM outbox._installation;
