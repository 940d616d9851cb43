//! Why a request failed, in words of our own: a store's error page may quote the key and the session token.

use std::error::Error as _;
use std::iter::successors;

use object_store::Error;
use samemodel_base::fault::{Code, Fault};

use super::client::Access;

/// The status and the store's code for it, which the library tells only in its text.
fn answer_in(text: &str) -> Option<(&str, &str)> {
    let (status, rest) = text.split_once("status code: ")?.1.split_at_checked(3)?;
    let code = rest.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
    let is_a_word = |code: &&str| code.len() <= 40 && code.bytes().all(|it| it.is_ascii_alphabetic());
    Some((status, code.filter(is_a_word).unwrap_or_default()))
}

pub fn changed(name: &str) -> Fault {
    Fault::error(
        Code::Changed,
        format!("{name} changed while it was read. Wait until it is fully written, then run again."),
    )
}

pub fn refusal(subject: &str, error: &Error, access: &Access) -> Fault {
    let text = error.to_string();
    let (status, code) = answer_in(&text).unwrap_or_default();
    let unread = |kind, why: &str| Fault::error(kind, format!("{subject} could not be read: {why}."));
    let answered = |kind, advice: &str| {
        unread(kind, &format!("its store answered {}. {advice}", format!("{status} {code}").trim_end()))
    };
    match (status, code) {
        _ if matches!(error, Error::InvalidPath { .. }) => super::odd_key(subject),
        // Azure does not tell a stranger that a container exists.
        ("404", "ResourceNotFound") if access.is_anonymous => answered(Code::NoCredentials, access.advice),
        ("404", _) => super::absent(subject),
        ("412" | "416", _) => changed(subject),
        (_, "AuthorizationHeaderMalformed") => answered(Code::Denied, "Set AWS_REGION to the bucket's region"),
        ("400" | "401" | "403", _) if access.is_anonymous => answered(Code::NoCredentials, access.advice),
        ("400" | "401" | "403", _) => answered(Code::Denied, access.advice),
        ("", _) if text.contains("redirect without LOCATION") => {
            unread(Code::Network, "its bucket is in another region. Set AWS_REGION")
        }
        ("", _) => {
            let cause = successors(error.source(), |cause| (*cause).source()).last();
            let cause = cause.map(|cause| format!(" ({:.200})", cause.to_string())).unwrap_or_default();
            unread(
                Code::Network,
                &format!("its store gave no usable answer{cause}. Check the network and the endpoint"),
            )
        }
        _ => answered(Code::Network, "Run again later"),
    }
}
