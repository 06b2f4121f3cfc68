-- Has the launcher look at this database when the transaction commits.
CREATE FUNCTION outbox._wake_launcher() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'wake_launcher_wrapper';

-- Returns when the keeper has stored a batch past the position, or after the time.
CREATE FUNCTION outbox._await_batch(after bigint, milliseconds integer) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'await_batch_wrapper';

-- Whether all that is flushed now gets to the synchronous standbys in time. True if none is configured.
CREATE FUNCTION outbox._await_standbys(milliseconds integer, flush_first boolean DEFAULT false) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'await_standbys_wrapper';

-- What shared memory says of this database's workers, as JSON.
CREATE FUNCTION outbox._workers() RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'workers_wrapper';
