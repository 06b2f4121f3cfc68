-- A saga's state machine. Whoever changes a saga holds the lock on its row, so its events are stamped in order.
--
--   running ──▶ completed
--      └──▶ compensating ◀──▶ compensated    (a late success opens it again)
--                 └──◀──▶ stuck              (a reply or a retry goes on)

CREATE FUNCTION outbox._max_saga_data_bytes() RETURNS integer LANGUAGE c STABLE
AS 'MODULE_PATHNAME', 'max_saga_data_bytes_wrapper';

CREATE TABLE outbox._sagas (
    name        text COLLATE "C",
    saga_id     text COLLATE "C",
    version     integer NOT NULL,
    state       text NOT NULL CHECK (state IN ('running', 'completed', 'compensating', 'compensated', 'stuck')),
    -- Why it compensates.
    reason      text CHECK (reason IN ('failed', 'timed_out', 'deadline', 'aborted')),
    data        jsonb NOT NULL,
    started_at  timestamptz NOT NULL,
    deadline_at timestamptz,
    finished_at timestamptz,
    -- What kept a time-out from firing, and when that is tried again.
    error       text,
    retry_at    timestamptz,
    PRIMARY KEY (name, saga_id)
);
CREATE INDEX ON outbox._sagas (deadline_at) WHERE state = 'running' AND deadline_at IS NOT NULL;
CREATE INDEX ON outbox._sagas (finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX ON outbox._sagas (name) WHERE state = 'stuck' OR error IS NOT NULL;
SELECT pg_extension_config_dump('outbox._sagas', '');

-- The commands and compensations that were sent, by the ids of their events.
CREATE TABLE outbox._saga_commands (
    id               text COLLATE "C" PRIMARY KEY,
    name             text COLLATE "C" NOT NULL,
    saga_id          text COLLATE "C" NOT NULL,
    -- From 0.
    step             integer NOT NULL,
    action           text NOT NULL CHECK (action IN ('command', 'compensation')),
    aggregate        bytea NOT NULL,
    -- Chosen when the step's command is sent, since replies may change the data that it comes from.
    compensation_key text,
    state            text NOT NULL CHECK (state IN ('awaited', 'exhausted', 'closed')),
    -- What the participant said, if it has.
    succeeded        boolean,
    attempt          integer NOT NULL,
    timeout          interval NOT NULL,
    -- The rest is the timer; see 84_saga_timers.sql.
    sent_by          xid8 NOT NULL,
    stamp_bound      bigint,
    delivered        boolean NOT NULL DEFAULT false,
    due              interval
);
CREATE INDEX ON outbox._saga_commands (name, saga_id, step);
CREATE INDEX ON outbox._saga_commands (stamp_bound) WHERE state = 'awaited' AND due IS NULL;
CREATE INDEX ON outbox._saga_commands (due) WHERE state = 'awaited' AND due IS NOT NULL;
SELECT pg_extension_config_dump('outbox._saga_commands', '');

CREATE TABLE outbox._saga_history (
    name    text COLLATE "C",
    saga_id text COLLATE "C",
    number  integer,
    at      timestamptz NOT NULL,
    what    text NOT NULL,
    step    integer,
    detail  text,
    PRIMARY KEY (name, saga_id, number)
);
SELECT pg_extension_config_dump('outbox._saga_history', '');

CREATE FUNCTION outbox._saga_definition(saga outbox._sagas) RETURNS outbox._saga_definitions
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN (SELECT defined FROM outbox._saga_definitions AS defined WHERE name = saga.name AND version = saga.version);
END $$;

CREATE FUNCTION outbox._commands_of(saga outbox._sagas) RETURNS SETOF outbox._saga_commands LANGUAGE sql STABLE
AS 'SELECT * FROM outbox._saga_commands WHERE name = saga.name AND saga_id = saga.saga_id';

CREATE FUNCTION outbox._note(saga outbox._sagas, what text, step integer DEFAULT NULL, detail text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    INSERT INTO outbox._saga_history
    SELECT saga.name, saga.saga_id, coalesce(max(number), 0) + 1, clock_timestamp(), _note.what, _note.step, _note.detail
    FROM outbox._saga_history WHERE name = saga.name AND saga_id = saga.saga_id;
END $$;

CREATE FUNCTION outbox._merged_data(old jsonb, given text) RETURNS jsonb LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    merged jsonb;
    bytes integer := octet_length(given);
BEGIN
    IF given IS NULL THEN
        RETURN old;
    ELSIF bytes <= outbox._max_saga_data_bytes() THEN
        merged := old || coalesce(nullif(given::jsonb, 'null'), '{}');
        bytes := octet_length(merged::text);
    END IF;
    IF bytes > outbox._max_saga_data_bytes() THEN
        RAISE 'the saga''s data is too large' USING
            ERRCODE = 'program_limit_exceeded',
            DETAIL = format('It takes %s bytes, and may take half of outbox.max_event_bytes, %s.',
                bytes, outbox._max_saga_data_bytes()),
            HINT = 'Pass a reference to the data.';
    ELSIF jsonb_typeof(merged) <> 'object' THEN
        RAISE 'data must be a JSON object' USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = format('This is a JSON %s.', jsonb_typeof(given::jsonb)),
            HINT = 'Put the value in a field, so that replies can add theirs.';
    END IF;
    RETURN merged;
END $$;

CREATE FUNCTION outbox._message_key(saga outbox._sagas, step jsonb, action text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    field text := step -> action ->> 'key';
BEGIN
    IF field IS NULL THEN
        RETURN saga.saga_id;
    ELSIF jsonb_typeof(saga.data -> field) IN ('string', 'number') AND octet_length(saga.data ->> field) BETWEEN 1 AND 1000
    THEN
        RETURN saga.data ->> field;
    END IF;
    RAISE 'the saga''s data has no key for the step %', step -> 'name' USING
        ERRCODE = 'invalid_parameter_value',
        DETAIL = format('Its %s takes its key from the field %s.', action, to_json(field)),
        HINT = 'Give that field a number, or a string of 1 to 1000 bytes, at the start or in an earlier reply.';
END $$;

-- Emits a step's command or compensation, which replaces any that the step still awaits.
CREATE FUNCTION outbox._send(
    saga outbox._sagas, step_index integer, action text, attempt integer DEFAULT 1, same_id text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
#variable_conflict use_variable
DECLARE
    defined jsonb := (outbox._saga_definition(saga)).steps -> step_index;
    message jsonb := defined -> action;
    seconds numeric := message -> 'timeout';
    key text;
    compensation_key text;
    sent text;
BEGIN
    IF action = 'command' THEN
        key := outbox._message_key(saga, defined, 'command');
        compensation_key := CASE WHEN defined ? 'compensation' THEN outbox._message_key(saga, defined, 'compensation') END;
    ELSE
        SELECT command.compensation_key INTO STRICT key FROM outbox._commands_of(saga) AS command
        WHERE command.step = step_index AND command.action = 'command';
        DELETE FROM outbox._saga_commands WHERE id = same_id;
        UPDATE outbox._saga_commands SET state = 'closed'
        WHERE name = saga.name AND saga_id = saga.saga_id AND step = step_index AND state <> 'closed';
    END IF;
    sent := outbox.emit(
        message ->> 'aggregate_type', key, message ->> 'event_type', saga.data,
        headers => json_build_object(
            'sagaName', saga.name, 'sagaId', saga.saga_id, 'sagaStep', defined -> 'name', 'sagaAction', action),
        schema_version => (message ->> 'schema_version')::bigint, id => same_id);
    INSERT INTO outbox._saga_commands VALUES (
        sent, saga.name, saga.saga_id, step_index, action, outbox._aggregate_key(message ->> 'aggregate_type', key),
        compensation_key, 'awaited', NULL, attempt,
        least(seconds * 2 ^ (attempt - 1), greatest(seconds, 3600)) * interval '1 second', pg_current_xact_id());
    PERFORM outbox._note(saga, action || '_sent', step_index, sent);
END $$;

-- Sends what comes next, if anything does, stores the saga, and tells of its end. Returns its state.
CREATE FUNCTION outbox._advance(saga outbox._sagas) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    defined outbox._saga_definitions := outbox._saga_definition(saga);
    before text := saga.state;
    sent record;
    next_step integer;
BEGIN
    SELECT max(step) AS last_step, bool_or(state = 'awaited') AS awaited, bool_or(state = 'exhausted') AS exhausted
    INTO sent FROM outbox._commands_of(saga);
    IF saga.reason IS NULL THEN
        next_step := nullif(coalesce(sent.last_step + 1, 0), jsonb_array_length(defined.steps));
        saga.state := CASE WHEN next_step IS NULL THEN 'completed' ELSE 'running' END;
    ELSIF sent.exhausted THEN
        saga.state := 'stuck';
    ELSIF sent.awaited THEN
        saga.state := 'compensating';
    ELSE
        -- Only a step that said it failed is known to have done nothing.
        SELECT step INTO next_step FROM outbox._commands_of(saga) GROUP BY step
        HAVING every(action = 'command' AND compensation_key IS NOT NULL AND succeeded IS NOT FALSE)
        ORDER BY step DESC LIMIT 1;
        saga.state := CASE WHEN next_step IS NULL THEN 'compensated' ELSE 'compensating' END;
    END IF;

    IF next_step IS NOT NULL THEN
        PERFORM outbox._send(saga, next_step, CASE WHEN saga.reason IS NULL THEN 'command' ELSE 'compensation' END);
    ELSIF saga.state <> before AND saga.state <> 'compensating' THEN
        PERFORM outbox._note(saga, saga.state), outbox.emit(
            defined.aggregate_type, saga.saga_id, 'Saga' || initcap(saga.state),
            json_build_object(
                'name', saga.name, 'saga_id', saga.saga_id, 'state', saga.state, 'reason', saga.reason,
                'step', defined.steps -> sent.last_step -> 'name', 'data', saga.data),
            headers => json_build_object('sagaName', saga.name, 'sagaId', saga.saga_id), schema_version => 1);
    END IF;
    UPDATE outbox._sagas
    SET state = saga.state, reason = saga.reason, data = saga.data, error = NULL, retry_at = NULL,
        finished_at = CASE WHEN saga.state IN ('completed', 'compensated') THEN coalesce(finished_at, clock_timestamp()) END
    WHERE name = saga.name AND saga_id = saga.saga_id;
    RETURN saga.state;
END $$;

-- Stops waiting for a running saga's step, and begins to compensate.
CREATE FUNCTION outbox._give_up(saga outbox._sagas, reason text, detail text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    in_doubt integer;
BEGIN
    UPDATE outbox._saga_commands SET state = 'closed' WHERE name = saga.name AND saga_id = saga.saga_id AND state = 'awaited'
    RETURNING step INTO STRICT in_doubt;
    PERFORM outbox._note(saga, reason, in_doubt, detail);
    saga.reason := reason;
    RETURN outbox._advance(saga);
END $$;
