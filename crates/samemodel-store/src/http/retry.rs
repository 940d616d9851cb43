//! Which failures are tried again, and when. The schedule is that of the `huggingface_hub` client.

use std::io::ErrorKind;
use std::time::Duration;

use ureq::Error;
use url::Url;

use super::Reply;

const WAIT_SECONDS: [u64; 5] = [1, 2, 4, 8, 8];
/// The Hub counts requests over five minutes.
const LONGEST_WAIT_SECONDS: u64 = 310;

/// A request that came to nothing.
pub struct Setback {
    /// Names the origin alone, since the rest of an address may be a secret.
    pub what: String,
    pub advice: &'static str,
    may_pass: bool,
    asked_wait: Option<u64>,
}

impl Setback {
    pub fn passing(url: &Url, what: &str) -> Self {
        let what = format!("{} {what}", url.origin().ascii_serialization());
        Self { what, advice: "Check the network and any proxy, then run again.", may_pass: true, asked_wait: None }
    }

    pub fn lasting(url: &Url, what: &str) -> Self {
        Self { may_pass: false, ..Self::passing(url, what) }
    }

    pub fn of_error(error: Error, url: &Url) -> Self {
        let untrusted = |error: &dyn std::fmt::Display| Self {
            advice: "Add its authority to the system's certificates, or name it in SSL_CERT_FILE.",
            ..Self::lasting(url, &format!("gave no secure connection ({error})"))
        };
        match error {
            Error::Timeout(_) => Self {
                advice: "Run again, or allow more seconds in HF_HUB_DOWNLOAD_TIMEOUT.",
                ..Self::passing(url, "stalled and timed out")
            },
            Error::Rustls(error) => untrusted(&error),
            Error::Io(error) if error.kind() == ErrorKind::InvalidData => untrusted(&error),
            Error::BadUri(_) | Error::Http(_) => Self::lasting(url, "cannot be asked for this address"),
            error => Self::passing(url, &format!("could not be reached, or hung up ({error})")),
        }
    }

    pub fn of_reply(reply: &Reply, may_sign_in: bool) -> Option<Self> {
        let advice = match reply.status() {
            429 if !may_sign_in => "That is its limit on requests. Run again in some minutes.",
            429 => "That is its limit on requests: wait, or set HF_TOKEN for a higher one.",
            408 | 500 | 502..=504 => "Run again later.",
            _ => return None,
        };
        let asked_wait = reply.header("ratelimit").and_then(wait_for_quota);
        let asked_wait = asked_wait.or_else(|| reply.header("retry-after")?.trim().parse().ok());
        Some(Self { advice, asked_wait, ..Self::passing(&reply.url, &format!("answered {}", reply.response.status())) })
    }
}

/// `"api";r=0;t=55` means that no requests remain for 55 seconds.
fn wait_for_quota(header: &str) -> Option<u64> {
    let field = |name| header.split([';', ',']).find_map(|part| part.trim().strip_prefix(name)?.parse::<u64>().ok());
    (field("r=")? == 0).then_some(field("t=")?.saturating_add(1))
}

#[derive(Default)]
pub struct Backoff {
    retries: usize,
}

impl Backoff {
    /// A network that has never answered gets one retry, so that a wrong address is reported soon.
    pub fn next(&mut self, setback: &Setback, has_been_answered: bool) -> Option<Duration> {
        let usual = WAIT_SECONDS.get(self.retries).filter(|_| has_been_answered || self.retries == 0)?;
        let seconds = setback.asked_wait.unwrap_or(*usual);
        self.retries += 1;
        (setback.may_pass && seconds <= LONGEST_WAIT_SECONDS).then(|| Duration::from_secs(seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(setback: &Setback, has_been_answered: bool) -> Vec<u64> {
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next(setback, has_been_answered)).map(|wait| wait.as_secs()).collect()
    }

    #[test]
    fn waits_double_unless_the_server_names_one() {
        let url = Url::parse("https://example.com/secret").unwrap();
        let setback = |asked_wait| Setback { asked_wait, ..Setback::passing(&url, "failed") };
        assert_eq!(setback(None).what, "https://example.com failed");
        assert_eq!(waits(&setback(None), true), [1, 2, 4, 8, 8]);
        assert_eq!(waits(&setback(None), false), [1]);
        assert_eq!(waits(&setback(wait_for_quota("\"api\";r=0;t=55")), true), [56; 5]);
        assert_eq!(wait_for_quota("\"api\";r=3;t=55"), None);
        assert!(waits(&setback(Some(86_400)), true).is_empty());
        assert!(waits(&Setback::lasting(&url, "failed"), true).is_empty());
    }
}
