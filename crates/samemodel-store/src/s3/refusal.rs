//! Why a request failed, in words of our own: a store's error page may quote the key and the session token.

use std::error::Error as _;
use std::iter::successors;
use std::sync::LazyLock;

use fancy_regex::Regex;
use object_store::Error;
use samemodel_base::fault::{Code, Fault};

/// The library tells the status and the store's code for it only in its text.
static ANSWER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)status code: (\d{3})(?:.*?<Code>([A-Za-z]{1,40})</Code>)?").expect("the pattern is valid")
});

pub fn changed(name: &str) -> Fault {
    Fault::error(
        Code::Changed,
        format!("{name} changed while it was read. Wait until it is fully written, then run again."),
    )
}

pub fn refusal(subject: &str, error: &Error) -> Fault {
    let text = error.to_string();
    let answer = ANSWER.captures(&text).ok().flatten();
    let part = |index| answer.as_ref().and_then(|answer| answer.get(index)).map_or("", |part| part.as_str());
    let (status, code) = (part(1), part(2));
    let unread = |kind, why: &str| Fault::error(kind, format!("{subject} could not be read: {why}."));
    let answered = |kind, advice: &str| {
        unread(kind, &format!("its store answered {}. {advice}", format!("{status} {code}").trim_end()))
    };
    match (status, code) {
        _ if matches!(error, Error::InvalidPath { .. }) => super::odd_key(subject),
        ("404", _) => super::absent(subject),
        ("412" | "416", _) => changed(subject),
        (_, "AuthorizationHeaderMalformed") => answered(Code::Denied, "Set AWS_REGION to the bucket's region"),
        ("400" | "401" | "403", _) => answered(
            Code::Denied,
            "Check that the credentials are current, and allow s3:GetObject and s3:ListBucket in this region",
        ),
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
        _ => answered(Code::Network, "Run again later, or allow more tries in AWS_MAX_ATTEMPTS"),
    }
}
