//! What a refusal means, and what the user can do about it.

use crate::bytes::http::{Client, Reply};
use crate::fault::Fault;

const SIGN_IN: &str = "set HF_TOKEN or run `hf auth login`";

/// Explains an answer that is no success. `subject` names what was asked for.
pub fn refusal(client: &Client, reply: &Reply, subject: &str) -> Fault {
    let settings = &client.settings;
    let (is_hub, has_token) = (settings.is_hub(&reply.url), settings.token_for(&reply.url).is_some());
    let said = settings.redact(reply.header("x-error-message").unwrap_or_default());
    let (code, problem) = match (reply.status(), reply.header("x-error-code").filter(|_| is_hub)) {
        (_, Some("GatedRepo")) if has_token => (
            "gated",
            "the repository is gated, and your token's account has no access. Ask for it on the model's page".into(),
        ),
        (_, Some("GatedRepo")) => {
            ("gated", format!("the repository is gated. Accept its terms on the model's page, then {SIGN_IN}"))
        }
        (_, Some("RevisionNotFound")) => {
            ("no-revision", "there is no such branch, tag or commit. Check its name".into())
        }
        (401, _) if has_token && said.starts_with("Invalid credentials") => {
            ("bad-token", format!("the Hub rejects your token, which may have expired. Make a new one, then {SIGN_IN}"))
        }
        (401, _) | (_, Some("RepoNotFound")) if has_token => {
            ("no-repository", "there is no such repository, or none that your token may read. Check its name".into())
        }
        (401, _) | (_, Some("RepoNotFound")) if is_hub => {
            ("no-repository", format!("the repository is private or does not exist. Check its name, or {SIGN_IN}"))
        }
        (404 | 410, _) => ("not-found", "it does not exist. Check the address".into()),
        (status, _) => {
            let (origin, said) = (reply.url.origin().ascii_serialization(), format!("{status} {said:.200}"));
            ("refused", format!("{origin} answered {}. Check that you may read it", said.trim_end_matches([' ', '.'])))
        }
    };
    Fault::error(code, format!("{subject}: {problem}."))
}
