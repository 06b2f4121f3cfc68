-- Text that drivers can pass as any of the types below with no cast. An overload for each
-- combination of argument types would be ambiguous for untyped parameters.
CREATE TYPE outbox.anytext;
CREATE FUNCTION outbox._anytext_in(cstring) RETURNS outbox.anytext LANGUAGE internal IMMUTABLE STRICT AS 'textin';
CREATE FUNCTION outbox._anytext_out(outbox.anytext) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'textout';
CREATE FUNCTION outbox._anytext_receive(internal) RETURNS outbox.anytext LANGUAGE internal STABLE STRICT AS 'textrecv';
CREATE FUNCTION outbox._anytext_send(outbox.anytext) RETURNS bytea LANGUAGE internal STABLE STRICT AS 'textsend';
CREATE TYPE outbox.anytext (
    LIKE = text,
    INPUT = outbox._anytext_in,
    OUTPUT = outbox._anytext_out,
    RECEIVE = outbox._anytext_receive,
    SEND = outbox._anytext_send
);

CREATE CAST (text AS outbox.anytext) WITHOUT FUNCTION AS IMPLICIT;
CREATE CAST (varchar AS outbox.anytext) WITHOUT FUNCTION AS IMPLICIT;
CREATE CAST (json AS outbox.anytext) WITHOUT FUNCTION AS IMPLICIT;
CREATE CAST (jsonb AS outbox.anytext) WITH INOUT AS IMPLICIT;
CREATE CAST (uuid AS outbox.anytext) WITH INOUT AS IMPLICIT;
CREATE CAST (smallint AS outbox.anytext) WITH INOUT AS IMPLICIT;
CREATE CAST (integer AS outbox.anytext) WITH INOUT AS IMPLICIT;
CREATE CAST (bigint AS outbox.anytext) WITH INOUT AS IMPLICIT;
CREATE CAST (outbox.anytext AS text) WITHOUT FUNCTION AS ASSIGNMENT;

-- A cast WITH INOUT checks the caller's right to run the input function.
GRANT EXECUTE ON FUNCTION outbox._anytext_in TO outbox_emitter, outbox_relay, outbox_monitor, outbox_admin;
