-- What applications and operators call. Plans are kept, and one made while the tables were small must stay good.

CREATE FUNCTION outbox.start_saga(name text, saga_id outbox.anytext, data outbox.anytext DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    defined outbox._saga_definitions;
    saga outbox._sagas;
BEGIN
    PERFORM outbox._require_text('name', name, 200), outbox._require_text('saga_id', saga_id::text, 1000);
    SELECT * INTO defined FROM outbox._saga_definitions AS known
    WHERE known.name = start_saga.name ORDER BY version DESC LIMIT 1;
    IF NOT FOUND THEN
        RAISE 'the saga % is not defined', to_json(name) USING
            ERRCODE = 'undefined_object', HINT = 'Call outbox.define_saga() first.';
    END IF;
    INSERT INTO outbox._sagas VALUES (
        name, saga_id::text, defined.version, 'running', NULL, outbox._merged_data('{}', data::text),
        clock_timestamp(), clock_timestamp() + defined.deadline_seconds * interval '1 second')
    ON CONFLICT DO NOTHING RETURNING * INTO saga;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM outbox._advance(saga);
    RETURN true;
END $$;

CREATE FUNCTION outbox._lock_saga(name text, saga_id text) RETURNS outbox._sagas
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    saga outbox._sagas;
BEGIN
    PERFORM outbox._require_text('name', name, 200), outbox._require_text('saga_id', saga_id, 1000);
    SELECT * INTO saga FROM outbox._sagas AS known
    WHERE known.name = _lock_saga.name AND known.saga_id = _lock_saga.saga_id FOR UPDATE;
    IF NOT FOUND THEN
        RAISE 'there is no saga % with the id %', to_json(name), to_json(saga_id) USING
            ERRCODE = 'no_data_found',
            DETAIL = 'It was never started, or it finished more than outbox.saga_retention ago.',
            HINT = 'outbox.sagas lists the sagas.';
    END IF;
    RETURN saga;
END $$;

CREATE FUNCTION outbox.saga_reply(
    command_id outbox.anytext, succeeded boolean, data outbox.anytext DEFAULT NULL,
    OUT result text, OUT state text, OUT name text, OUT saga_id text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
#variable_conflict use_variable
DECLARE
    command outbox._saga_commands;
    saga outbox._sagas;
    late_success boolean;
BEGIN
    PERFORM outbox._require_text('command_id', command_id::text, 200), outbox._require_text('succeeded', succeeded::text, NULL);
    SELECT sent.name, sent.saga_id INTO name, saga_id FROM outbox._saga_commands AS sent WHERE id = command_id::text;
    IF NOT FOUND THEN
        RAISE 'no saga sent a command with the id %', to_json(command_id::text) USING
            ERRCODE = 'no_data_found',
            DETAIL = 'The id is wrong, or the saga finished more than outbox.saga_retention ago.',
            HINT = 'Pass the "id" header of the command or compensation that this answers.';
    END IF;
    saga := outbox._lock_saga(name, saga_id);
    SELECT * INTO STRICT command FROM outbox._saga_commands WHERE id = command_id::text;
    state := saga.state;
    result := CASE
        WHEN command.succeeded = succeeded THEN 'duplicate'
        WHEN command.state = 'closed' THEN 'late'
        ELSE 'applied'
    END;
    -- A success is final. A failure is not: the participant may have tried again.
    IF result = 'duplicate' OR command.succeeded THEN
        RETURN;
    END IF;

    -- A compensation that failed stays awaited, so that its timer sends it again.
    UPDATE outbox._saga_commands AS sent
    SET succeeded = succeeded, state = CASE WHEN succeeded OR action = 'command' THEN 'closed' ELSE sent.state END
    WHERE id = command.id;
    PERFORM outbox._note(saga,
        concat_ws('_', command.action, CASE WHEN succeeded THEN 'succeeded' ELSE 'failed' END, nullif(result, 'applied')),
        command.step, command.id);
    late_success := result = 'late' AND succeeded AND command.action = 'command';
    IF result = 'applied' OR late_success THEN
        saga.data := outbox._merged_data(saga.data, data::text);
        -- Any compensation so far may have come before the work, and found nothing to undo.
        IF late_success AND command.compensation_key IS NOT NULL THEN
            PERFORM outbox._send(saga, command.step, 'compensation');
        ELSIF NOT succeeded AND command.action = 'command' THEN
            saga.reason := 'failed';
        END IF;
        state := outbox._advance(saga);
    END IF;
END $$;

CREATE FUNCTION outbox.abort_saga(name text, saga_id outbox.anytext, note text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    saga outbox._sagas := outbox._lock_saga(name, saga_id::text);
BEGIN
    RETURN CASE WHEN saga.state = 'running' THEN outbox._give_up(saga, 'aborted', note) ELSE saga.state END;
END $$;

CREATE FUNCTION outbox.retry_saga(name text, saga_id outbox.anytext) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    saga outbox._sagas := outbox._lock_saga(name, saga_id::text);
    step_index integer;
BEGIN
    FOR step_index IN SELECT step FROM outbox._commands_of(saga) WHERE state = 'exhausted' ORDER BY step DESC LOOP
        PERFORM outbox._send(saga, step_index, 'compensation');
    END LOOP;
    RETURN CASE WHEN FOUND THEN outbox._advance(saga) ELSE saga.state END;
END $$;

CREATE FUNCTION outbox._saga_retention_seconds() RETURNS integer LANGUAGE c STABLE
AS 'MODULE_PATHNAME', 'saga_retention_seconds_wrapper';

-- One step. It waits for no lock: what is busy now goes in a later one.
CREATE FUNCTION outbox.expire_sagas(max_sagas integer DEFAULT 1000, OUT expired bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET lock_timeout = '1ms' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    cutoff timestamptz := statement_timestamp() - outbox._saga_retention_seconds() * interval '1 second';
    old record;
BEGIN
    expired := 0;
    FOR old IN
        SELECT name, saga_id FROM outbox._sagas WHERE finished_at < cutoff
        ORDER BY finished_at LIMIT max_sagas FOR UPDATE SKIP LOCKED
    LOOP
        DELETE FROM outbox._saga_history WHERE name = old.name AND saga_id = old.saga_id;
        DELETE FROM outbox._saga_commands WHERE name = old.name AND saga_id = old.saga_id;
        DELETE FROM outbox._sagas WHERE name = old.name AND saga_id = old.saga_id;
        expired := expired + 1;
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
    expired := 0;
END $$;

GRANT EXECUTE ON FUNCTION outbox.start_saga, outbox.saga_reply, outbox.abort_saga, outbox.expire_sagas
TO outbox_emitter, outbox_admin;
GRANT EXECUTE ON FUNCTION outbox.retry_saga TO outbox_admin;
