//! Reads the driver's errors, and tells a refusal from an outage.

use std::error::Error;
use std::io::ErrorKind;

use openssl::error::ErrorStack;
use tokio_postgres::error::SqlState;

fn causes<'a>(error: &'a tokio_postgres::Error) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source())
}

/// What OpenSSL found wrong, unless it was only that the connection ended.
pub fn tls_fault(error: &tokio_postgres::Error) -> Option<&'static str> {
    let stack = causes(error).find_map(|cause| cause.downcast_ref::<ErrorStack>())?;
    stack.errors().last()?.reason().filter(|reason| !reason.contains("unexpected eof"))
}

fn is_reset(error: &tokio_postgres::Error) -> bool {
    let mut kinds = causes(error).filter_map(|cause| cause.downcast_ref()).map(std::io::Error::kind);
    kinds.any(|kind| matches!(kind, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
}

pub fn is_refusal(error: &tokio_postgres::Error) -> bool {
    if let Some(state) = error.code() {
        return state.code().starts_with("28")
            || [SqlState::INVALID_CATALOG_NAME, SqlState::INSUFFICIENT_PRIVILEGE].contains(state);
    }
    let is_transport =
        |cause: &(dyn Error + 'static)| cause.is::<std::io::Error>() || cause.is::<openssl::ssl::Error>();
    tls_fault(error).is_some() || !(error.is_closed() || causes(error).any(is_transport))
}

pub fn describe(error: &tokio_postgres::Error) -> String {
    let cause = error.source().map(ToString::to_string);
    match (error.as_db_error(), tls_fault(error), cause) {
        (Some(error), ..) => error.message().into(),
        // After OpenSSL's codes and source lines comes what is wrong with the certificate.
        (_, Some(fault @ "certificate verify failed"), Some(cause)) => {
            format!("TLS: {fault}: {}", cause.rsplit(": ").next().unwrap_or_default())
        }
        (_, Some(fault), _) if fault.contains("unknown ca") => {
            format!("TLS: {fault}: the server is refusing the client certificate")
        }
        (_, Some(fault), _) => format!("TLS: {fault}"),
        // Under TLS 1.3, a server objects to a certificate after the handshake, and its reset can overtake the alert.
        (_, _, Some(cause)) if is_reset(error) => {
            format!("{error}: {cause}; if this repeats, the server may be refusing the client certificate")
        }
        (_, _, Some(cause)) => format!("{error}: {cause}"),
        _ => error.to_string(),
    }
}
